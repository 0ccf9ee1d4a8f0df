//! A job whose traffic runs while the test breaks and mends its paths.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use braid_fake_verbs::Host;

use crate::job::{Job, changed, hosts, rails};
use crate::rank::{Order, Rank};
use crate::stream::Load;

pub const RAILS: [&str; 3] = ["b/mlx5_0", "b/mlx5_1", "b/mlx5_2"];
pub const TCP: &str = "TCP";
pub const AUTO: (&str, &str) = ("BRAID_TRANSPORT", "auto");
pub const RETRY_EXCEEDED: u32 = 12;
/// Slow enough that the wire, and not a busy CPU, sets the pace.
pub const RATE: u64 = 200_000_000;

/// Polls with a deadline that no loaded machine should miss. The last objection is the failure's message.
#[track_caller]
pub fn until<T>(mut poll: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match poll() {
            Ok(value) => return value,
            Err(why) => assert!(start.elapsed() < Duration::from_secs(40), "still, after 40 s: {why}"),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Two hosts with `count` rails, whose device memory needs the flush.
pub fn flushing(count: usize) -> [Host; 2] {
    changed(hosts(rails(count, 10), rails(count, 11)), |host| host.needs_flush = true)
}

/// The number that comes before `word`.
#[track_caller]
pub fn number_before(line: &str, word: &str) -> f64 {
    let before = line.split_once(word).and_then(|(before, _)| before.split_whitespace().next_back());
    before.and_then(|it| it.parse().ok()).unwrap_or_else(|| panic!("no number before `{word}` in: {line}"))
}

impl Rank {
    pub fn lines_with(&mut self, text: &str) -> Vec<String> {
        self.log().into_iter().filter(|line| line.contains(text)).collect()
    }

    /// Waits for a line that holds `text`.
    #[track_caller]
    pub fn logs(&mut self, text: &str) -> String {
        until(|| self.lines_with(text).pop().ok_or(format!("no line holds `{text}`")))
    }

    /// One figure of the closing lines, summed over the strands whose names start with `path`.
    pub fn counted(&mut self, path: &str, word: &str) -> f64 {
        self.lines_with(&format!(": strand {path}")).iter().map(|line| number_before(line, word)).sum()
    }

    #[track_caller]
    pub fn obey(&mut self, order: Order) {
        self.ask::<()>(order).unwrap();
    }
}

/// Where traffic goes when `mlx5_0` is lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refuge {
    Sibling,
    Standby,
    /// `mlx5_1` works, but does not reach the peer.
    Tcp,
}

impl Refuge {
    pub const ALL: [Self; 3] = [Self::Sibling, Self::Standby, Self::Tcp];

    /// On two rails, with TCP allowed and traffic on the link's own device.
    #[track_caller]
    pub fn start(self, hosts: [Host; 2], load: Load) -> Run {
        let job = Job::new(hosts, &[AUTO]);
        if self == Self::Tcp {
            job.fabric.cut(RAILS[1]);
        }
        let mut run = Run::new(job, if self == Self::Sibling { &[0, 1] } else { &[0] }, load);
        run.settles_on(self.home());
        run
    }

    pub fn home(self) -> &'static [&'static str] {
        &RAILS[..if self == Self::Sibling { 2 } else { 1 }]
    }

    pub fn place(self) -> &'static [&'static str] {
        if self == Self::Tcp { &[TCP] } else { &RAILS[1..2] }
    }
}

/// It derefs to its [`Job`].
pub struct Run {
    job: Job,
    load: Load,
    /// The payload of streams that have ended.
    delivered: u64,
}

impl Run {
    /// Links the device made of `members` at both ends, and starts traffic.
    #[track_caller]
    pub fn new(mut job: Job, members: &[usize], load: Load) -> Self {
        match *members {
            [device] => job.link(device, device),
            _ => job.link_fused(members),
        }
        let mut run = Self::linked(job, load);
        run.start();
        run
    }

    /// With no traffic yet.
    pub fn linked(job: Job, load: Load) -> Self {
        job.fabric.limit_rate("*", Some(RATE));
        Self { job, load, delivered: 0 }
    }

    /// Starts traffic, in new memory, on each link that has none.
    #[track_caller]
    pub fn start(&mut self) {
        for rank in [&mut self.job.b, &mut self.job.a] {
            rank.obey(Order::Start(self.load.clone()));
        }
    }

    /// The checked payload of each link so far.
    #[track_caller]
    fn progress(&mut self) -> Vec<u64> {
        let [sent, received] =
            [&mut self.job.a, &mut self.job.b].map(|it| it.ask::<Vec<usize>>(Order::Progress));
        assert!(sent.is_ok() && received.is_ok(), "sender: {sent:?}\nreceiver: {received:?}");
        received.unwrap().into_iter().map(|groups| self.load.bytes(groups)).collect()
    }

    /// Payload that the fake's wire carried to or from a place of `b` or `a`, or all that the kernel's TCP carried.
    pub fn carried(&mut self, place: &str) -> u64 {
        match place {
            TCP => self.b.ask(Order::TcpBytes).unwrap(),
            _ if place.starts_with('a') => self.fabric.report(place).bytes_sent,
            _ => self.fabric.report(place).bytes_received,
        }
    }

    /// Waits until each link has delivered `bytes` more. Gives each place's percentage of all that was carried.
    #[track_caller]
    pub fn shares(&mut self, places: &[&str], bytes: u64) -> Vec<u64> {
        let counts =
            |run: &mut Self| Vec::from_iter(["b", TCP].iter().chain(places).map(|it| run.carried(it)));
        let (before, start) = (counts(self), self.progress());
        until(|| {
            let now = self.progress();
            let far_enough = now.iter().zip(&start).all(|(now, start)| now - start >= bytes);
            far_enough.then_some(()).ok_or(format!("the links went only from {start:?} to {now:?} bytes"))
        });
        let moved: Vec<_> = counts(self).iter().zip(before).map(|(after, before)| after - before).collect();
        moved[2..].iter().map(|part| (100 * part).checked_div(moved[0] + moved[1]).unwrap_or(0)).collect()
    }

    /// Waits until these places, and no others, carry the traffic.
    #[track_caller]
    pub fn settles_on(&mut self, places: &[&str]) {
        until(|| {
            let shares = self.shares(places, 2 << 20);
            let settled = shares.iter().sum::<u64>() >= 97 && shares.iter().all(|&share| share >= 15);
            settled.then_some(()).ok_or(format!("{places:?} carry {shares:?} percent"))
        });
    }

    /// Lets all that the receiver has posted arrive, and deregisters the memory.
    #[track_caller]
    pub fn drain(&mut self) {
        self.progress();
        // A small send may be ahead of its receive.
        let [sent, posted] =
            [&mut self.job.a, &mut self.job.b].map(|it| it.ask::<Vec<usize>>(Order::Last).unwrap());
        let groups: Vec<_> = sent.into_iter().zip(posted).map(|(sent, posted)| sent.max(posted)).collect();
        self.delivered += groups.iter().map(|&groups| self.load.bytes(groups)).sum::<u64>();
        self.b.order(Order::Drain(groups.clone()));
        assert_eq!([self.a.ask(Order::Drain(groups)), self.b.outcome()], [Ok(()), Ok(())]);
    }

    /// Drains and closes. At each end the strands' counts must add up to the payload, so none came twice.
    #[track_caller]
    pub fn finish(mut self) -> Job {
        self.drain();
        for rank in [&mut self.job.a, &mut self.job.b] {
            rank.obey(Order::Finish);
            assert_eq!(rank.counted("", "bytes in"), self.delivered as f64);
        }
        self.job
    }

    /// The same, and no payload went over TCP.
    #[track_caller]
    pub fn finish_without_tcp(self) -> Job {
        let mut job = self.finish();
        assert_eq!(job.b.counted(TCP, "pieces"), 0.0);
        job
    }
}

impl Deref for Run {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl DerefMut for Run {
    fn deref_mut(&mut self) -> &mut Job {
        &mut self.job
    }
}
