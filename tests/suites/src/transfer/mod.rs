//! Checked messages from one process to another in the lab guest, for as long as the caller works on the wires.
//!
//! Each process sees only its own end of each rail, as a node would, so no path can skip the wires.

mod end;

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use braid_host::traffic::Plan;
use braid_host::{Handle, PATIENCE, log};
use braid_rig::lab::network::{self, Device};
use serde::{Deserialize, Serialize};

use crate::{Child, Process};
use end::{Order, Report};

const LOOK_EVERY: Duration = Duration::from_millis(50);

/// The net table at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Table {
    Braid,
    /// NCCL's built-in `IB`.
    Stock,
}

/// What both ends agree on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub table: Table,
    /// The bytes in a message. Eight are in flight.
    pub size: usize,
    /// Whether to connect the fusion of all the devices, or only the first.
    pub fused: bool,
}

impl Setup {
    fn plan(self) -> Plan {
        Plan::new(&[self.size], usize::MAX)
    }
}

/// What an end logged.
#[derive(Debug, Serialize, Deserialize)]
pub struct Line {
    pub warning: bool,
    pub text: String,
}

impl From<log::Line> for Line {
    fn from(line: log::Line) -> Self {
        Self { warning: line.level == log::Level::Warn, text: line.text }
    }
}

/// The time on a clock that all processes share.
pub fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::from_secs(time.tv_sec.cast_unsigned()) + Duration::from_nanos(time.tv_nsec.cast_unsigned())
}

/// A transfer in progress. Wrong data is a panic. Dropping it kills both ends.
pub struct Transfer {
    pub sender: Child,
    pub receiver: Child,
    pub setup: Setup,
    /// When the connected ends were told to begin.
    pub start: Duration,
    /// When each message so far arrived.
    pub arrivals: Vec<Duration>,
    /// What both ends have logged so far.
    pub log: Vec<Line>,
    /// The first error that the table returned, and when it was heard of.
    pub error: Option<(Duration, String)>,
    sent: usize,
}

impl Transfer {
    /// Connects, and begins. The sender gets the first device of each pair, and the receiver the second.
    pub fn start(process: &Process, setup: Setup, pairs: &[&[Device; 2]]) -> Self {
        Self::start_each([process; 2], setup, pairs)
    }

    /// The same, with a process for the sender and one for the receiver.
    pub fn start_each(processes: [&Process; 2], setup: Setup, pairs: &[&[Device; 2]]) -> Self {
        let at = |side: usize| {
            let devices = network::selection(pairs.iter().map(|pair| &pair[side]));
            processes[side].clone().env("NCCL_IB_HCA", devices)
        };
        let (mut sender, mut receiver) = (at(0).spawn(setup, end::send), at(1).spawn(setup, end::receive));
        sender.send(&receiver.recv::<Handle>());
        [&mut sender, &mut receiver].into_iter().for_each(|end| end.recv::<()>());
        let start = now();
        [&mut sender, &mut receiver].into_iter().for_each(|end| end.send(&()));
        Self { sender, receiver, setup, start, arrivals: Vec::new(), log: Vec::new(), error: None, sent: 0 }
    }

    /// Brings the public fields up to date.
    pub fn refresh(&mut self) {
        self.order(&Order::Report);
    }

    /// Lets the transfer run for `time`, undisturbed.
    pub fn run_for(&mut self, time: Duration) {
        thread::sleep(time);
        self.refresh();
    }

    /// Runs until `wanted` holds, and says whether it did before an error and within `limit`.
    pub fn run_until(
        &mut self,
        limit: Duration,
        mut wanted: impl FnMut(&Self) -> Result<bool>,
    ) -> Result<bool> {
        let deadline = now() + limit;
        while self.error.is_none() && now() < deadline {
            self.run_for(LOOK_EVERY);
            if wanted(self)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Runs until `wanted` holds, and fails if it never does.
    pub fn wait_until(&mut self, what: &str, wanted: impl FnMut(&Self) -> Result<bool>) -> Result<()> {
        if !self.run_until(PATIENCE, wanted)? {
            let why = self.error.as_ref().map_or("it took too long", |(_, error)| error);
            bail!(
                "gave up waiting for {what}, after {} messages: {why}\n{}",
                self.arrivals.len(),
                self.text()
            );
        }
        Ok(())
    }

    /// Completes every message that was begun, and closes both ends. It fails if the table ever did.
    pub fn finish(&mut self) -> Result<()> {
        self.order(&Order::Conclude);
        let count = self.sent.max(self.arrivals.len()) + self.setup.plan().window;
        self.sender.send(&count);
        self.receiver.send(&count);
        self.wait_until("the last message", |it| Ok(it.sent == count && it.arrivals.len() == count))?;
        self.order(&Order::Close);
        ensure!(self.error.is_none(), "{:?}\n{}", self.error, self.text());
        Ok(())
    }

    /// The payload that has arrived.
    pub fn bytes(&self) -> u64 {
        (self.arrivals.len() * self.setup.size) as u64
    }

    /// The lines that contain `text`.
    pub fn lines_with<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        self.log.iter().map(|line| line.text.as_str()).filter(move |line| line.contains(text))
    }

    /// What Braid's closing lines count on the strands whose name contains `name`, at both ends together.
    pub fn strand_bytes(&self, name: &str) -> u64 {
        strand_bytes(self.lines_with(""), name)
    }

    /// The whole log.
    pub fn text(&self) -> String {
        self.lines_with("").collect::<Vec<_>>().join("\n")
    }

    fn order(&mut self, order: &Order) {
        self.sender.send(order);
        self.receiver.send(order);
        let (sent, received): (Report, Report) = (self.sender.recv(), self.receiver.recv());
        self.sent += sent.done.len();
        self.arrivals.extend(received.done);
        self.log.extend(sent.lines.into_iter().chain(received.lines));
        self.error = self.error.take().or(sent.error.or(received.error).map(|error| (now(), error)));
    }
}

/// The bytes that Braid's closing lines count on the strands whose name contains `name`.
pub fn strand_bytes<'a>(lines: impl Iterator<Item = &'a str>, name: &str) -> u64 {
    let bytes = |line: &str| {
        let (strand, count) = line.split_once(": strand ")?.1.split_once(" carried ")?;
        strand.contains(name).then(|| count.split_once(" bytes")?.0.parse::<u64>().ok())?
    };
    lines.filter_map(bytes).sum()
}
