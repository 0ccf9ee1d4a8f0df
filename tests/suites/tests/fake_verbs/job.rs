//! Two ranks, `a` sending to `b`, and the checks that most tests share.

use braid_fake_verbs::{Device, Fabric, Host, QueuePair};
use braid_host::traffic::Plan;

use crate::rank::{Kind, Order, Outcome, Rank, Settings, Table};

/// RoCE devices `mlx5_0`, `mlx5_1`, ..., each on a rail of its own. `node` ends their addresses.
pub fn rails(count: usize, node: u8) -> Vec<Device> {
    let rails = ["192.0.2", "198.51.100", "203.0.113"][..count].iter().enumerate();
    rails.map(|(index, rail)| Device::roce(&format!("mlx5_{index}"), &format!("{rail}.{node}"))).collect()
}

pub fn hosts(a: impl IntoIterator<Item = Device>, b: impl IntoIterator<Item = Device>) -> [Host; 2] {
    [Host::new("a", a), Host::new("b", b)]
}

pub fn roce() -> [Host; 2] {
    hosts(rails(1, 10), rails(1, 11))
}

pub fn infiniband() -> [Host; 2] {
    hosts([Device::infiniband("mlx5_0", 1)], [Device::infiniband("mlx5_0", 2)])
}

pub fn changed(hosts: [Host; 2], change: impl Fn(&mut Host)) -> [Host; 2] {
    hosts.map(|host| host.with(&change))
}

/// Empty, short, odd and long messages.
pub fn mixed() -> Plan {
    Plan::new(&[0, 1, 64, 4099, 70_000, 1 << 20], 18)
}

#[track_caller]
pub fn assert_names(text: &str, parts: &[&str]) {
    let missing: Vec<_> = parts.iter().filter(|part| !text.contains(**part)).collect();
    assert!(missing.is_empty(), "{missing:?} missing from: {text}");
}

/// The only line that holds `key`.
#[track_caller]
pub fn only_line(lines: &[String], key: &str) -> String {
    let found: Vec<_> = lines.iter().filter(|line| line.contains(key)).collect();
    assert!(found.len() == 1, "{} lines hold `{key}`: {lines:#?}", found.len());
    found[0].clone()
}

/// A test that ends well also shows that verbs were never misused.
pub struct Job {
    pub a: Rank,
    pub b: Rank,
    pub fabric: Fabric,
}

impl Job {
    pub fn new(hosts: [Host; 2], settings: Settings) -> Self {
        Self::of(Table::Braid, hosts, [settings; 2])
    }

    pub fn of(table: Table, hosts: [Host; 2], settings: [Settings; 2]) -> Self {
        let fabric = Fabric::new(hosts);
        Self { a: table.start(&fabric, "a", settings[0]), b: table.start(&fabric, "b", settings[1]), fabric }
    }

    /// Device 0 to device 0, with traffic checked.
    #[track_caller]
    pub fn working(hosts: [Host; 2], settings: Settings) -> Self {
        let mut job = Self::new(hosts, settings);
        job.link(0, 0);
        job.carry(0, Kind::Host);
        job
    }

    /// What `connect` and `accept` gave.
    pub fn try_link(&mut self, from: usize, to: usize) -> [Outcome; 2] {
        let handle = self.b.ask(Order::Listen(to)).unwrap();
        self.b.order(Order::Accept);
        [self.a.ask(Order::Connect(from, handle)), self.b.outcome()]
    }

    #[track_caller]
    pub fn link(&mut self, from: usize, to: usize) {
        assert_eq!(self.try_link(from, to), [Ok(()), Ok(())]);
    }

    /// The errors of both ends, which are the plugin's own and no time-out of the test's.
    #[track_caller]
    pub fn refused_link(&mut self, from: usize, to: usize) -> [String; 2] {
        self.try_link(from, to).map(plugin_error)
    }

    pub fn try_carry(&mut self, link: usize, plan: &Plan, kind: Kind) -> [Outcome; 2] {
        self.b.order(Order::Receive(link, plan.clone(), kind));
        [self.a.ask(Order::Send(link, plan.clone(), kind)), self.b.outcome()]
    }

    /// Checks every byte of [`mixed`], and that the fake's wire carried it.
    #[track_caller]
    pub fn carry(&mut self, link: usize, kind: Kind) {
        let before = self.fabric.report("b").bytes_received;
        assert_eq!(self.try_carry(link, &mixed(), kind), [Ok(()), Ok(())]);
        assert!(self.fabric.report("b").bytes_received - before >= mixed().bytes() as u64);
    }

    /// Fuses the same members at both ends, and links the results.
    #[track_caller]
    pub fn link_fused(&mut self, members: &[usize]) {
        let (from, to) = (self.a.fuse(members).unwrap(), self.b.fuse(members).unwrap());
        self.link(from, to);
    }

    /// The live queue pairs of a place that lead to another port. There is at least one.
    #[track_caller]
    pub fn strands(&self, place: &str) -> Vec<QueuePair> {
        let mut pairs = self.fabric.report(place).queue_pairs;
        pairs.retain(|pair| pair.alive && pair.connected && !pair.loopback);
        assert!(!pairs.is_empty(), "{place} has no connected queue pair");
        pairs
    }

    /// The distinct values of one attribute over [`Job::strands`].
    #[track_caller]
    pub fn seen<T: Ord>(&self, place: &str, attribute: impl Fn(&QueuePair) -> T) -> Vec<T> {
        let values: std::collections::BTreeSet<T> = self.strands(place).iter().map(attribute).collect();
        values.into_iter().collect()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.fabric.assert_no_violations();
        }
    }
}

#[track_caller]
pub fn plugin_error<T: std::fmt::Debug>(outcome: Outcome<T>) -> String {
    let error = outcome.unwrap_err();
    assert!(error.contains(" returned nccl"), "the plugin reported nothing: {error}");
    error
}
