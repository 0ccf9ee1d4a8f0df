//! Signalled puts from every other rank to rank 0, for as long as the caller works on the paths.
//!
//! Each message has a slot and a signal of its own. Rank 0 checks a slot as soon as it sees the signal, overwrites it,
//! and checks much later that it has stayed so. It returns credits by signals. So an early signal, a late or repeated
//! put, and a signal that came twice or never, are all panics.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_host::PATIENCE;
use braid_host::rma::{ONE_CONTEXT, Request, Signal, Transfer};
use serde::{Deserialize, Serialize};

use super::{Crew, Kind, Logs, Member, Rank, Table};
use crate::transfer::now;
use crate::{Channel, Process};

/// Messages that a sender may have unread.
pub const WINDOW: usize = 8;
const SLOTS: usize = 4 * WINDOW;
const OVERWRITTEN: u64 = u64::MAX;
/// A sender's word for its credits. At rank 0, where the slots' words start later, it is the total of all messages.
const CREDITS: usize = 0;
/// The NICs are software, and need the CPU.
const IDLE: Duration = Duration::from_micros(300);

/// What the ranks agree on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Load {
    /// The bytes in a message, a multiple of 16.
    pub size: usize,
    /// Those of the data and of the signals.
    pub kinds: [Kind; 2],
    /// Whether messages take turns at the ways to signal, and also add to one word that all senders share.
    /// Otherwise each is one put with a strong signal, as from NCCL's host API.
    pub varied: bool,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Report,
    /// Stop sending, and check the totals.
    End,
}

/// A stream in progress. Dropping it kills its ranks.
pub struct Stream {
    pub crew: Crew,
    /// When each sender's messages so far arrived.
    pub arrivals: Vec<Vec<Duration>>,
    load: Load,
}

impl Stream {
    /// Returns once the ranks are connected.
    pub fn start(processes: &[Process], table: Table, load: Load) -> Self {
        let crew = Crew::start(processes, table, load, serve);
        let mut stream = Self { crew, arrivals: vec![Vec::new(); processes.len() - 1], load };
        stream.take_reports();
        stream
    }

    fn take_reports(&mut self) {
        for (sender, when) in self.crew.reports::<Vec<(usize, Duration)>>().into_iter().flatten() {
            self.arrivals[sender - 1].push(when);
        }
    }

    /// Lets the stream run for `time`, and brings `arrivals` up to date.
    pub fn run_for(&mut self, time: Duration) {
        std::thread::sleep(time);
        self.crew.order(&Order::Report);
        self.take_reports();
    }

    /// Runs until each sender has delivered `messages` more, and says whether that took less than `limit`.
    pub fn delivers_within(&mut self, messages: usize, limit: Duration) -> bool {
        self.run_for(Duration::ZERO);
        let (before, deadline) = (Vec::from_iter(self.arrivals.iter().map(Vec::len)), now() + limit);
        while now() < deadline {
            self.run_for(Duration::from_millis(10));
            if self.arrivals.iter().zip(&before).all(|(now, before)| now.len() >= before + messages) {
                return true;
            }
        }
        false
    }

    /// Runs until each sender has delivered `messages` more.
    pub fn deliver(&mut self, messages: usize) -> Result<()> {
        ensure!(self.delivers_within(messages, PATIENCE), "the stream has stalled");
        Ok(())
    }

    /// The longest that a sender's messages stopped, from the last one before `since` to the latest.
    pub fn longest_pause(&self, since: Duration) -> Duration {
        let pairs = self.arrivals.iter().flat_map(|times| times.windows(2));
        pairs.filter(|pair| pair[1] >= since).map(|pair| pair[1] - pair[0]).max().unwrap_or_default()
    }

    /// Completes every message that was begun, and gives the logs and each sender's payload.
    pub fn finish(mut self) -> (Logs, Vec<u64>) {
        self.crew.order(&Order::End);
        let messages = self.crew.reports::<usize>();
        self.crew.order(&());
        (self.crew.finish(), messages[1..].iter().map(|count| (count * self.load.size) as u64).collect())
    }
}

struct End {
    member: Member,
    load: Load,
    /// Each sender's messages that this rank has sent or read.
    counts: Vec<usize>,
    limit: usize,
    open: VecDeque<Request>,
    arrivals: Vec<(usize, Duration)>,
}

fn serve(load: Load, parent: &mut Channel) {
    braid_host::log::echo(load.varied);
    let mut rank = Rank::join(parent);
    let len = (rank.size - 1) * SLOTS * load.size;
    let member = Member::new(&rank.team(), ONE_CONTEXT, len, load.kinds).unwrap();
    (0..len)
        .step_by(load.size)
        .for_each(|offset| member.target.buffer().fill(offset, load.size, OVERWRITTEN));
    let counts = vec![0; rank.size];
    let mut end =
        End { member, load, counts, limit: usize::MAX, open: VecDeque::new(), arrivals: Vec::new() };
    rank.meet();
    while let Order::Report = rank.report(std::mem::take(&mut end.arrivals), || end.step()) {}

    end.limit = end.counts[rank.index];
    let totals = rank.gather(end.limit);
    end.conclude(&totals);
    rank.meet();
    // Anything that still comes is one too many.
    std::thread::sleep(Duration::from_millis(20));
    assert!(end.is_settled(&totals), "a signal came after the last");
    if rank.index == 0 {
        (0..len).step_by(load.size).for_each(|offset| end.assert_overwritten(offset));
    }
    rank.report::<()>(end.limit, || std::thread::sleep(IDLE));
}

fn seed(sender: usize, number: usize) -> u64 {
    (sender << 32 | number) as u64
}

impl End {
    /// A message's offset and signal.
    fn slot(&self, sender: usize, number: usize) -> (usize, usize) {
        let slot = (sender - 1) * SLOTS + number % SLOTS;
        (slot * self.load.size, 1 + slot)
    }

    fn step(&mut self) {
        match self.member.team.rank() {
            0 => (1..self.counts.len()).for_each(|sender| self.read(sender)),
            sender => self.send(sender),
        }
        self.member.context.progress().unwrap();
        while self.open.pop_front_if(|request| self.member.context.test(request).unwrap()).is_some() {}
        std::thread::sleep(IDLE);
    }

    fn send(&mut self, sender: usize) {
        let credits = usize::try_from(self.member.count(CREDITS)).unwrap();
        assert!(credits <= self.counts[sender], "{credits} credits for {} messages", self.counts[sender]);
        // A source is reused only once its put is done, and the oldest requests are the first to go.
        while self.counts[sender] < self.limit.min(credits + WINDOW) && self.open.len() < SLOTS - 1 {
            self.put(sender, self.counts[sender]);
            self.counts[sender] += 1;
        }
    }

    fn put(&mut self, sender: usize, number: usize) {
        let ((offset, word), Load { size, varied, .. }) = (self.slot(sender, number), self.load);
        let member = &mut self.member;
        member.source.buffer().fill(offset, size, seed(sender, number));
        let (plain, strong) =
            if varied { [(0, false), (size / 2, true), (size, true)][number % 3] } else { (0, true) };
        if plain > 0 {
            self.open.push_back(member.context.put(0, member.bytes(offset, plain)).unwrap());
        }
        let rest = if plain < size { member.bytes(offset + plain, size - plain) } else { Transfer::NOTHING };
        self.open
            .push_back(member.context.put_signal(0, rest, Signal { strong, ..member.tick(word) }).unwrap());
        if varied {
            self.open
                .push_back(member.context.put_signal(0, Transfer::NOTHING, member.tick(CREDITS)).unwrap());
        }
    }

    fn read(&mut self, sender: usize) {
        loop {
            let (number, size) = (self.counts[sender], self.load.size);
            let (offset, word) = self.slot(sender, number);
            let (count, laps) = (self.member.count(word), (number / SLOTS) as u64);
            if count == laps {
                return;
            }
            assert_eq!(count, laps + 1, "the signal of message {number} from rank {sender}");
            let buffer = self.member.target.buffer();
            if let Err(error) = buffer.check(offset, size, seed(sender, number)) {
                panic!("message {number} from rank {sender} was signalled with {error}");
            }
            buffer.fill(offset, size, OVERWRITTEN);
            self.assert_overwritten(self.slot(sender, number + WINDOW).0);
            let credit = self.member.context.put_signal(sender, Transfer::NOTHING, self.member.tick(CREDITS));
            self.open.push_back(credit.unwrap());
            self.arrivals.push((sender, now()));
            self.counts[sender] += 1;
        }
    }

    fn assert_overwritten(&self, offset: usize) {
        if let Err(error) = self.member.target.buffer().check(offset, self.load.size, OVERWRITTEN) {
            panic!("a put landed after its signal, at {offset}: {error}");
        }
    }

    fn conclude(&mut self, totals: &[usize]) {
        let deadline = now() + PATIENCE;
        while !self.is_settled(totals) {
            let (counts, word) = (&self.counts, self.member.count(CREDITS));
            assert!(
                now() < deadline,
                "of {totals:?} messages this rank has {counts:?}, and a total of {word}"
            );
            self.step();
        }
    }

    fn is_settled(&self, totals: &[usize]) -> bool {
        let (rank, word) = (self.member.team.rank(), self.member.count(CREDITS));
        let all = totals.iter().sum::<usize>() as u64;
        let counted = match rank {
            0 => {
                let slots: u64 = (1..=(totals.len() - 1) * SLOTS).map(|word| self.member.count(word)).sum();
                self.counts == totals && slots == all && word == if self.load.varied { all } else { 0 }
            }
            _ => word == totals[rank] as u64,
        };
        counted && self.open.is_empty()
    }
}
