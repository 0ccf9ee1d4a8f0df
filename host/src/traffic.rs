//! Checked traffic: each message has its own pattern, and the receiver checks its size and every byte.
//!
//! [`send`], [`receive`] and [`exchange`] run a [`Plan`] to its end. To act in mid-run, or to drive several
//! connections from one thread, step a [`Sender`] and a [`Receiver`].

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::{Buffer, Comm, Error, RecvComm, Region, Request, Result, SendComm, wait};

/// Bytes after each message that must arrive unchanged.
const GUARD: usize = 64;

/// What both ends agree to move.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// Message sizes, used in turn. Every receive offers more than the largest.
    pub sizes: Vec<usize>,
    /// The number of messages.
    pub count: usize,
    /// The most messages in flight.
    pub window: usize,
    /// Picks the patterns. Give each connection its own, so that crossed data shows.
    pub seed: u64,
}

impl Plan {
    /// `count` messages with 8 in flight, as NCCL keeps.
    pub fn new(sizes: &[usize], count: usize) -> Self {
        Self { sizes: sizes.to_vec(), count, window: 8, seed: 0 }
    }

    /// The size of a buffer for one end.
    pub fn buffer_len(&self) -> usize {
        self.window * self.slot_len()
    }

    /// The payload of all the messages.
    pub fn bytes(&self) -> usize {
        (0..self.count).map(|message| self.size(message)).sum()
    }

    fn slot_len(&self) -> usize {
        (self.sizes.iter().max().unwrap_or(&0) + GUARD).next_multiple_of(128)
    }

    fn offset(&self, message: usize) -> usize {
        message % self.window * self.slot_len()
    }

    fn size(&self, message: usize) -> usize {
        self.sizes[message % self.sizes.len()]
    }

    fn pattern(&self, message: usize) -> u64 {
        (self.seed << 32).wrapping_add(message as u64)
    }
}

/// One end of a plan in progress.
pub trait Flow {
    /// Posts and tests what it can without blocking, and says whether anything moved.
    fn step(&mut self) -> Result<bool>;
    /// Whether every message is done.
    fn is_done(&self) -> bool;
}

/// Steps `flows` until all are done. It fails if none moves for [`PATIENCE`](crate::PATIENCE).
pub fn run(flows: &mut [&mut dyn Flow]) -> Result<()> {
    while !flows.iter().all(|flow| flow.is_done()) {
        advance(flows)?;
    }
    Ok(())
}

/// Steps `flows` until one of them moves.
pub fn advance(flows: &mut [&mut dyn Flow]) -> Result<()> {
    wait("traffic", || {
        flows.iter_mut().try_fold(None, |moved, flow| Ok(if flow.step()? { Some(()) } else { moved }))
    })
}

/// Sends `plan` from host memory.
pub fn send(comm: &mut SendComm, plan: &Plan) -> Result<()> {
    run(&mut [&mut Sender::new(comm, plan)?])
}

/// Receives `plan` into host memory.
pub fn receive(comm: &mut RecvComm, plan: &Plan) -> Result<()> {
    run(&mut [&mut Receiver::new(comm, plan)?])
}

/// Drives both ends of `plan` on this thread.
pub fn exchange(send: &mut SendComm, recv: &mut RecvComm, plan: &Plan) -> Result<()> {
    run(&mut [&mut Receiver::new(recv, plan)?, &mut Sender::new(send, plan)?])
}

/// A [`Sender`] or a [`Receiver`].
pub struct End<'a, Kind> {
    comm: &'a mut Comm<Kind>,
    plan: &'a Plan,
    region: Region,
    in_flight: VecDeque<Request>,
    done: usize,
    count: usize,
    /// Whether the next message's slot is written: a refused call is repeated many times.
    prepared: bool,
    flush: Option<Request>,
}

/// The sending end of a plan.
pub type Sender<'a> = End<'a, crate::Sending>;
/// The receiving end of a plan. It flushes what arrives in device memory.
pub type Receiver<'a> = End<'a, crate::Receiving>;

impl<'a, Kind> End<'a, Kind> {
    /// Uses new host memory.
    pub fn new(comm: &'a mut Comm<Kind>, plan: &'a Plan) -> Result<Self> {
        let region = comm.register(&Buffer::host(plan.buffer_len())?)?;
        Ok(Self::with_region(comm, plan, region))
    }

    /// Uses `region`, which covers the first [`Plan::buffer_len`] bytes of its buffer.
    pub fn with_region(comm: &'a mut Comm<Kind>, plan: &'a Plan, region: Region) -> Self {
        let in_flight = VecDeque::with_capacity(plan.window);
        Self { comm, plan, region, in_flight, done: 0, count: plan.count, prepared: false, flush: None }
    }

    /// The number of messages that are done.
    pub fn done(&self) -> usize {
        self.done
    }

    /// Ends after `count` messages instead of the plan's. Both ends must agree, on no fewer than they have posted.
    pub fn end_after(&mut self, count: usize) {
        assert!(count >= self.done + self.in_flight.len(), "message {count} is already posted");
        self.count = count;
    }

    /// Posts while the window has room, and says whether anything was taken.
    fn post(
        &mut self,
        prepare: impl Fn(&Buffer, usize),
        call: impl Fn(&mut Comm<Kind>, &Region, usize) -> Result<Option<Request>>,
    ) -> Result<bool> {
        let first = self.done + self.in_flight.len();
        for message in first..self.count.min(self.done + self.plan.window) {
            if !std::mem::replace(&mut self.prepared, true) {
                prepare(self.region.buffer(), message);
            }
            let Some(request) = call(self.comm, &self.region, message)? else { break };
            self.in_flight.push_back(request);
            self.prepared = false;
        }
        Ok(self.done + self.in_flight.len() > first)
    }

    /// Tests the oldest request, and checks the size that it reports.
    fn oldest_is_done(&mut self) -> Result<bool> {
        let Some(request) = self.in_flight.front_mut() else { return Ok(false) };
        let Some(sizes) = self.comm.test(request)? else { return Ok(false) };
        let wanted = self.plan.size(self.done);
        if usize::try_from(sizes[0]) != Ok(wanted) {
            return Err(Error::Contract(format!(
                "message {} has size {}, not {wanted}",
                self.done, sizes[0]
            )));
        }
        Ok(true)
    }

    fn retire(&mut self) {
        self.in_flight.pop_front();
        self.done += 1;
    }
}

impl Flow for Sender<'_> {
    fn step(&mut self) -> Result<bool> {
        let plan = self.plan;
        let mut moved = self.post(
            |buffer, message| buffer.fill(plan.offset(message), plan.size(message), plan.pattern(message)),
            |comm, region, message| comm.isend(region.slice(plan.offset(message), plan.size(message)), 0),
        )?;
        while self.oldest_is_done()? {
            self.retire();
            moved = true;
        }
        Ok(moved)
    }

    fn is_done(&self) -> bool {
        self.done == self.count
    }
}

impl Receiver<'_> {
    /// Whether the oldest message has arrived and, if it needs one, has had its flush.
    fn oldest_is_visible(&mut self) -> Result<bool> {
        if self.flush.is_none() {
            if !self.oldest_is_done()? {
                return Ok(false);
            }
            let size = self.plan.size(self.done);
            if size > 0 && self.region.buffer().is_device() {
                self.flush = self.comm.iflush(&[self.region.slice(self.plan.offset(self.done), size)])?;
            }
        }
        if let Some(flush) = &mut self.flush
            && self.comm.test(flush)?.is_some()
        {
            self.flush = None;
        }
        Ok(self.flush.is_none())
    }
}

impl Flow for Receiver<'_> {
    fn step(&mut self) -> Result<bool> {
        let plan = self.plan;
        let guard = |message| (plan.offset(message) + plan.size(message), !plan.pattern(message));
        let mut moved = self.post(
            |buffer, message| buffer.fill(guard(message).0, GUARD, guard(message).1),
            |comm, region, message| comm.irecv(&[(region.slice(plan.offset(message), plan.slot_len()), 0)]),
        )?;
        while self.oldest_is_visible()? {
            let (buffer, message) = (self.region.buffer(), self.done);
            buffer.check(plan.offset(message), plan.size(message), plan.pattern(message))?;
            buffer
                .check(guard(message).0, GUARD, guard(message).1)
                .map_err(|_| Error::Contract(format!("bytes after message {message} were overwritten")))?;
            self.retire();
            moved = true;
        }
        Ok(moved)
    }

    fn is_done(&self) -> bool {
        self.done == self.count
    }
}
