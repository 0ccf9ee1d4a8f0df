//! One thread's queues: taking descriptors out, and telling kernels what has finished.
//!
//! A kernel rings no doorbell, so every queue must be looked at. Those in use are *hot*, and drained on each
//! pass. The rest cost one read each, and a pass reads only a stretch of them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use nccl_plugin_api::{Error, Result};

use crate::descriptor::{Add, Descriptor, SLOT_WORDS, Slot, Spot, is_started};
use crate::shape::Shape;

mod queue;
#[cfg(test)]
mod tests;

use queue::{Queue, Ticket, invalid};

/// The most descriptors that a pass takes from one queue.
const BATCH: u32 = 256;
/// With so many operations unfinished for a peer, more stay in their queues. They then leave in long runs, whose
/// signals merge, and a context's first operation never waits behind all that the others have posted.
const BACKLOG: u32 = 2048;
/// The idle queues that a pass looks at.
const STRETCH: usize = 512;
/// The empty passes after which a queue is no longer hot.
const COOLING: u8 = 64;
/// Queues to ranks that the stride rules out can only bring an error, so only every nth sweep reads them.
const STRAY_SWEEPS: u32 = 64;

/// The network. Each operation gets a ticket, and a peer's operations finish in order.
pub(crate) trait Carrier {
    fn put(
        &mut self,
        peer: usize,
        from: Spot,
        to: Spot,
        len: usize,
        signal: Option<(Spot, Add)>,
    ) -> Result<u64>;
    fn get(&mut self, peer: usize, from: Spot, to: Spot, len: usize) -> Result<u64>;
    /// Its peer is this rank.
    fn flush(&mut self) -> Result<u64>;
    fn is_done(&self, peer: usize, ticket: u64) -> bool;
}

/// The host memory of a set of contexts, laid out as its [`Shape`] says.
#[derive(Clone, Copy)]
pub(crate) struct Board<'a> {
    pub slots: &'a [Slot],
    pub consumed: &'a [AtomicU32],
    pub counters: &'a [AtomicU64],
    /// A word for each slot, from which the NIC reads an inline value.
    pub values: &'a [AtomicU64],
    pub values_handle: u64,
    pub signals_handle: u64,
}

/// Descriptors in a row from one queue, which are reported together.
struct Flight {
    queue: usize,
    /// The queue's consumer index once they have finished.
    end: u32,
    ticket: Ticket,
    counter: Option<usize>,
}

/// Queues, each with the consumer index that it is to reach.
pub(crate) type Marks = Vec<(usize, u32)>;

pub(crate) struct Queues {
    shape: Shape,
    /// The first `reachable` go to ranks that the stride allows.
    queues: Vec<Queue>,
    reachable: usize,
    /// Each queue's next slot, kept apart so that a sweep reads little else.
    heads: Vec<usize>,
    hot: Vec<usize>,
    /// Scratch space for a drain.
    served: Vec<usize>,
    cursor: usize,
    sweeps: u32,
    /// By peer, oldest first.
    flights: Vec<VecDeque<Flight>>,
    unfinished: Vec<u32>,
    awaited_peers: Vec<usize>,
    /// How many descriptors have been taken.
    pub taken: u64,
}

impl Queues {
    pub fn new(shape: Shape, contexts: impl Iterator<Item = usize>) -> Self {
        let queue = |context, peer| {
            let (first_slot, consumer_index) =
                (shape.first_slot(context, peer), shape.consumer_index(context, peer));
            Queue { context, peer, first_slot, consumer_index, taken: 0, finished: 0, heat: 0 }
        };
        let mut queues: Vec<_> =
            contexts.flat_map(|context| (0..shape.ranks).map(move |peer| queue(context, peer))).collect();
        queues.sort_by_key(|queue| !shape.reaches(queue.peer));
        Self {
            shape,
            reachable: queues.partition_point(|queue| shape.reaches(queue.peer)),
            heads: queues.iter().map(|queue| queue.head(shape.depth)).collect(),
            hot: Vec::with_capacity(queues.len()),
            served: Vec::with_capacity(queues.len()),
            queues,
            cursor: 0,
            sweeps: 0,
            flights: (0..shape.ranks).map(|_| VecDeque::new()).collect(),
            unfinished: vec![0; shape.ranks],
            awaited_peers: Vec::with_capacity(shape.ranks),
            taken: 0,
        }
    }

    /// Looks for new work in the next stretch of queues, or in all of them.
    pub fn sweep(&mut self, board: &Board<'_>, whole: bool) {
        let end = if self.sweeps.is_multiple_of(STRAY_SWEEPS) { self.queues.len() } else { self.reachable };
        let stretch = if whole { 0..end } else { self.cursor..end.min(self.cursor + STRETCH) };
        for (index, &head) in stretch.clone().zip(&self.heads[stretch.clone()]) {
            if is_started(&board.slots[head][0]) && self.queues[index].heat == 0 {
                self.queues[index].heat = COOLING;
                self.hot.push(index);
            }
        }
        self.cursor = stretch.end;
        if self.cursor == end {
            (self.cursor, self.sweeps) = (0, self.sweeps.wrapping_add(1));
        }
    }

    /// Starts up to a batch from each hot queue whose peer has room. The others come first in the next pass.
    pub fn drain(&mut self, board: &Board<'_>, carrier: &mut impl Carrier) -> Result<()> {
        let mut waiting = 0;
        for position in 0..self.hot.len() {
            let (index, before) = (self.hot[position], self.taken);
            let peer = self.queues[index].peer;
            if self.unfinished[peer] >= BACKLOG {
                self.hot[waiting] = index;
                waiting += 1;
                continue;
            }
            self.drain_queue(index, board, carrier).map_err(|error| self.blame(index, &error))?;
            let queue = &mut self.queues[index];
            queue.heat = if self.taken == before { queue.heat - 1 } else { COOLING };
            if queue.heat > 0 {
                self.served.push(index);
            }
        }
        self.hot.truncate(waiting);
        self.hot.append(&mut self.served);
        Ok(())
    }

    #[inline(always)]
    fn drain_queue(&mut self, index: usize, board: &Board<'_>, carrier: &mut impl Carrier) -> Result<()> {
        let (shape, queue) = (&self.shape, &mut self.queues[index]);
        for count in 0..BATCH {
            let head = queue.head(shape.depth);
            self.heads[index] = head;
            // A slot's inline value is in use until its operation finishes.
            if !is_started(&board.slots[head][0])
                || queue.taken.wrapping_sub(queue.finished) as usize == shape.depth
            {
                return Ok(());
            }
            let Some(descriptor) = Descriptor::take(&board.slots[head]) else { return Ok(()) };
            queue.taken = queue.taken.wrapping_add(1);
            let operation = descriptor.decode(shape.layout).map_err(invalid)?;
            let (ticket, counter) = queue.start(operation, head, shape, board, carrier)?;
            self.taken += 1;
            self.unfinished[queue.peer] += 1;
            let (flight, flights) =
                (Flight { queue: index, end: queue.taken, ticket, counter }, &mut self.flights[queue.peer]);
            match flights.back_mut() {
                Some(last) if count > 0 && last.can_take_in(&flight) => *last = flight,
                Some(_) => flights.push_back(flight),
                None => {
                    flights.push_back(flight);
                    self.awaited_peers.push(queue.peer);
                }
            }
        }
        self.heads[index] = queue.head(shape.depth);
        Ok(())
    }

    #[cold]
    fn blame(&self, index: usize, error: &Error) -> Error {
        let (Queue { context, peer, .. }, rank) = (&self.queues[index], self.shape.rank);
        let what =
            format_args!("a kernel's GIN operation on context {context}, from rank {rank} to rank {peer}");
        Error::new(error.kind(), format_args!("{what}, was refused: {error}"))
    }

    /// Bumps counters and consumer indices, in order, for what has finished. Tells whether anything had.
    pub fn retire(&mut self, board: &Board<'_>, carrier: &impl Carrier) -> bool {
        let mut any = false;
        self.awaited_peers.retain(|&peer| {
            let flights = &mut self.flights[peer];
            while let Some(flight) =
                flights.pop_front_if(|it| carrier.is_done(it.ticket.peer, it.ticket.number))
            {
                if let Some(counter) = flight.counter {
                    board.counters[counter].fetch_add(1, Ordering::Release);
                }
                let queue = &mut self.queues[flight.queue];
                self.unfinished[peer] -= flight.end.wrapping_sub(queue.finished);
                queue.finished = flight.end;
                board.consumed[queue.consumer_index].store(flight.end, Ordering::Release);
                any = true;
            }
            !flights.is_empty()
        });
        any
    }

    pub fn in_flight(&self) -> bool {
        !self.awaited_peers.is_empty()
    }

    /// Marks the descriptors that have been posted so far, for [`Queues::has_finished`].
    pub fn mark(&self, board: &Board<'_>) -> Marks {
        let posted = |(index, queue): (usize, &Queue)| {
            let waiting = (0..self.shape.depth).take_while(|ahead| {
                let slot = queue.first_slot + (queue.taken as usize + ahead) % self.shape.depth;
                is_started(&board.slots[slot][SLOT_WORDS - 1])
            });
            let end = waiting.fold(queue.taken, |end, _| end.wrapping_add(1));
            (end != queue.finished).then_some((index, end))
        };
        self.queues.iter().enumerate().filter_map(posted).collect()
    }

    pub fn has_finished(&self, marks: &Marks) -> bool {
        marks.iter().all(|&(index, end)| self.queues[index].finished.wrapping_sub(end).cast_signed() >= 0)
    }

    /// Throws away what is posted, and frees its slots. A kernel that waits for a slot heeds no abort flag.
    /// Tells whether any queue moved.
    pub fn discard(&mut self, board: &Board<'_>) -> bool {
        self.flights.iter_mut().for_each(VecDeque::clear);
        self.awaited_peers.clear();
        self.unfinished.fill(0);
        let mut any = false;
        for queue in &mut self.queues {
            while Descriptor::take(&board.slots[queue.head(self.shape.depth)]).is_some() {
                queue.taken = queue.taken.wrapping_add(1);
            }
            any |= queue.finished != queue.taken;
            queue.finished = queue.taken;
            board.consumed[queue.consumer_index].store(queue.taken, Ordering::Release);
        }
        any
    }
}

impl Flight {
    /// Whether one look at the later ticket can stand for both.
    #[inline(always)]
    fn can_take_in(&self, later: &Self) -> bool {
        self.counter.is_none() && self.ticket.peer == later.ticket.peer
    }
}
