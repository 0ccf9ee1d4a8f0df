//! The flush: a read of GPU memory through each NIC that wrote to it, which pushes those writes home.

use std::collections::VecDeque;
use std::time::Instant;

use braid_ffi::verbs::{Operation, Remote};

use braid_protocol::net::{Buffer, GROUPS, KEYS};

use super::Messages;
use super::load::Errand;
use crate::link::{About, Job, Wires};
use crate::rdma::Loopback;

const POLLS_PER_LOOK: u32 = 256;

pub(super) struct Flusher {
    /// By the place of the port's key.
    loopbacks: [Option<Box<Loopback>>; KEYS],
    /// For each such place, a bit for each strand on that port, modulo 64.
    strands_at: [u64; KEYS],
    /// Strands that brought the groups reported since the last flush, and those that brought any before it.
    recent: u64,
    has_recent: bool,
    ever: u64,
    /// They end in order, since one may rely on the reads of the one before. The first has the number `done`.
    pending: VecDeque<Flush>,
    done: u64,
    polls: u32,
    waiting_since: Option<Instant>,
}

struct Flush {
    buffer: Buffer,
    /// For each place, the position of the read to wait for, or zero.
    reads: [u64; KEYS],
    /// Reads that the ferry is making instead.
    detours: u32,
}

impl Flusher {
    pub fn new(about: &About) -> Self {
        let mut strands_at = [0; KEYS];
        for (strand, path) in about.plan.paths.iter().enumerate() {
            strands_at[about.plan.key(path, about.end)] |= 1 << (strand % 64);
        }
        let (loopbacks, pending) = (Default::default(), VecDeque::new());
        Self {
            loopbacks,
            strands_at,
            recent: 0,
            has_recent: false,
            ever: 0,
            pending,
            done: 0,
            polls: 0,
            waiting_since: None,
        }
    }

    /// Puts a loopback in its place. Reads on the one before are made again.
    pub fn install(&mut self, place: usize, loopback: Box<Loopback>, wires: &mut Wires<Messages>) {
        self.pending.reserve(GROUPS);
        self.abandon(place, wires);
        self.loopbacks[place] = Some(loopback);
    }

    #[inline]
    pub fn note_arrival(&mut self, strands: u64) {
        (self.recent, self.has_recent) = (self.recent | strands, true);
    }

    pub fn start(&mut self, buffer: Buffer, wires: &mut Wires<Messages>) -> u64 {
        // With no arrival to go by, any port may have written the buffer.
        let recent = std::mem::take(&mut self.recent);
        self.ever |= recent;
        let arrived_by = if std::mem::take(&mut self.has_recent) { recent } else { self.ever };
        // A fenced strand may have written part of a piece. That must land before its buffer is used again.
        let strands = arrived_by | std::mem::take(&mut wires.fenced);
        let number = self.done + self.pending.len() as u64;
        let mut flush = Flush { buffer, reads: [0; KEYS], detours: 0 };
        for place in (0..KEYS).filter(|&place| self.strands_at[place] & strands != 0) {
            let keys = &wires.load.regions[buffer.region as usize];
            let remote = Remote { address: buffer.address, key: keys.remote[place] };
            match self.loopbacks[place]
                .as_mut()
                .filter(|_| keys.places & 1 << place != 0)
                .map(|loopback| loopback.queue(Operation::Read(remote), 0, 1).and_then(|()| loopback.ring()))
            {
                Some(Ok(position)) => flush.reads[place] = position,
                _ => flush.detour(number, place, wires),
            }
        }
        self.pending.push_back(flush);
        number
    }

    pub fn is_done(&mut self, number: u64, wires: &mut Wires<Messages>) -> bool {
        while number >= self.done {
            let Some(oldest) = self.pending.front() else { break };
            let Some(place) = oldest.reads.iter().position(|&read| read != 0) else {
                if oldest.detours > 0 {
                    break;
                }
                self.pending.pop_front();
                self.done += 1;
                continue;
            };
            let wanted = oldest.reads[place];
            let overdue = self.is_overdue();
            match self.loopbacks[place].as_mut().map(|loopback| loopback.poll()) {
                Some(Ok(reached)) if reached >= wanted => self.pending[0].reads[place] = 0,
                Some(Ok(_)) if !overdue => break,
                _ => self.abandon(place, wires),
            }
            (self.polls, self.waiting_since) = (0, None);
        }
        number < self.done
    }

    fn is_overdue(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.polls.is_multiple_of(POLLS_PER_LOOK)
            && self.waiting_since.get_or_insert_with(Instant::now).elapsed() >= Loopback::LIMIT
    }

    /// Gives up a loopback, and hands its reads to the ferry.
    fn abandon(&mut self, place: usize, wires: &mut Wires<Messages>) {
        self.loopbacks[place] = None;
        for (number, flush) in (self.done..).zip(&mut self.pending) {
            if std::mem::take(&mut flush.reads[place]) != 0 {
                flush.detour(number, place, wires);
            }
        }
    }

    pub fn uses(&self, region: u32) -> bool {
        self.pending.iter().any(|flush| flush.buffer.region == region)
    }

    pub fn has_loopback(&self, place: usize) -> bool {
        self.loopbacks[place].is_some()
    }

    pub fn detour_is_over(&mut self, number: u64) {
        let index = usize::try_from(number - self.done).unwrap_or(usize::MAX);
        self.pending.get_mut(index).into_iter().for_each(|flush| flush.detours -= 1);
    }
}

impl Flush {
    #[cold]
    fn detour(&mut self, number: u64, place: usize, wires: &mut Wires<Messages>) {
        self.detours += 1;
        wires.add_job(Job::Errand(Errand::Flush { number, place, buffer: self.buffer }));
    }
}
