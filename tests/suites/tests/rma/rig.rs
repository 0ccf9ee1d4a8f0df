//! Where the ranks run: each on a host of its own, named `h0`, `h1`, ...

use std::time::Duration;

use braid_fake_verbs::{Device, Fabric, Host, QueuePair, Steering};
use braid_suites::rma::stream::{Load, Stream};
use braid_suites::rma::{ANY, Crew, Logs, TCP, Table};
use braid_suites::{Body, Process};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Hosts with `rails` RoCE devices each. Their acknowledged writes stay invisible, and their NICs' atomics race.
pub fn hosts(ranks: usize, rails: usize) -> Vec<Host> {
    let nic = |rank: usize, rail| Device::roce(&format!("mlx5_{rail}"), &format!("10.0.{rail}.{}", rank + 1));
    let host = |rank| Host::new(&format!("h{rank}"), (0..rails).map(|rail| nic(rank, rail)));
    let harsh = |host: &mut Host| (host.hides_writes, host.atomic_gap) = (true, Duration::from_micros(100));
    (0..ranks).map(|rank| host(rank).with(harsh)).collect()
}

pub fn changed(mut hosts: Vec<Host>, change: impl Fn(usize, &mut Host)) -> Vec<Host> {
    hosts.iter_mut().enumerate().for_each(|(rank, host)| change(rank, host));
    hosts
}

/// Two hosts, each with a bond of two.
pub fn bonded(steering: Steering) -> Vec<Host> {
    changed(hosts(2, 1), |rank, host| {
        host.devices = vec![Device::bond("mlx5_0", &format!("10.0.0.{}", rank + 1), 2, steering)];
    })
}

/// A test that ends well also shows that verbs were never misused.
pub struct Rig {
    fabric: Option<Fabric>,
    pub processes: Vec<Process>,
    /// Braid's, if none.
    table: Option<Table>,
}

impl Rig {
    pub fn tcp(ranks: usize) -> Self {
        let process = |rank| Process::new().env("NCCL_HOSTID", format!("node-{rank}"));
        Self { fabric: None, processes: (0..ranks).map(process).collect(), table: None }
            .env("BRAID_TRANSPORT", "tcp")
    }

    /// Braid may not fall back to TCP, unless a later setting allows it.
    pub fn fake(hosts: Vec<Host>) -> Self {
        let mut rig = Self::tcp(hosts.len()).env("BRAID_TRANSPORT", "rdma");
        let fabric = Fabric::new(hosts);
        for (rank, process) in rig.processes.iter_mut().enumerate() {
            *process = process.clone().envs(fabric.env(&format!("h{rank}")));
        }
        rig.fabric = Some(fabric);
        rig
    }

    /// NCCL's own transport. Its set-up polls for plain writes to host memory, so only device memory hides them.
    pub fn stock(hosts: Vec<Host>) -> Self {
        let hosts = changed(hosts, |_, host| (host.hides_writes, host.needs_flush) = (false, true));
        Self::fake(hosts).table(Table::stock())
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.processes.iter_mut().for_each(|process| *process = process.clone().env(name, value));
        self
    }

    pub fn deadline(mut self, limit: Duration) -> Self {
        self.processes.iter_mut().for_each(|process| *process = process.clone().deadline(limit));
        self
    }

    pub fn table(mut self, table: Table) -> Self {
        self.table = Some(table);
        self
    }

    pub fn fabric(&self) -> &Fabric {
        self.fabric.as_ref().expect("the rig is a fake fabric")
    }

    pub fn start<A: Clone + Serialize + DeserializeOwned>(&self, argument: A, body: Body<A>) -> Crew {
        Crew::start(&self.processes, self.table.clone().unwrap_or_else(Table::braid), argument, body)
    }

    #[track_caller]
    pub fn run<A: Clone + Serialize + DeserializeOwned>(&self, argument: A, body: Body<A>) -> Logs {
        self.start(argument, body).finish()
    }

    pub fn stream(&self, load: Load) -> Stream {
        Stream::start(&self.processes, self.table.clone().unwrap_or_else(Table::braid), load)
    }

    /// Every queue pair of a place that was ever connected. There is at least one.
    #[track_caller]
    pub fn queue_pairs(&self, place: &str) -> Vec<QueuePair> {
        let mut pairs = self.fabric().report(place).queue_pairs;
        pairs.retain(|pair| pair.connected);
        assert!(!pairs.is_empty(), "{place} connected no queue pair");
        pairs
    }

    /// The rig's own transport carried `payload` from each rank, and no other carried any.
    #[track_caller]
    pub fn assert_carried(&self, logs: &Logs, payload: usize) {
        for rank in 0..self.processes.len() {
            let (all, on_tcp) = (logs.carried(rank, ANY), logs.carried(rank, TCP));
            let (used, other) = match &self.fabric {
                Some(fabric) => (fabric.report(&format!("h{rank}")).bytes_sent, on_tcp),
                None => (on_tcp, all - on_tcp),
            };
            assert!(
                used >= payload as u64 && other == 0,
                "rank {rank} moved {used} and {other} of {payload} bytes"
            );
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.fabric.iter().filter(|_| !std::thread::panicking()).for_each(|it| it.assert_no_violations());
    }
}

/// The error is the plugin's own, and its warning holds every part.
#[track_caller]
pub fn assert_refused<T>(result: braid_host::Result<T>, parts: &[&str]) {
    let Err(error) = result else { panic!("the call succeeded, where {parts:?} was expected") };
    assert!(error.status().is_some(), "the plugin reported nothing: {error}");
    let text = error.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in: {text}");
}
