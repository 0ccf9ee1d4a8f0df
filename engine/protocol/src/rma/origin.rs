//! The origin's end: hands batches to strands, and after a fence hands out again what did not arrive.

use std::collections::VecDeque;

use super::batch::{Batch, Cursor, Order, Queue};
use super::{Operation, OriginWire};
use crate::link::{Config, Failure, Flow, Link, Traffic};
use crate::net::LONGEST_PIECE;
use crate::schedule::Scheduler;
use crate::{Cause, StrandId};

/// Batches that may pass the oldest one in flight. It bounds what the target must hold back.
pub(super) const LEAD: usize = 1024;
/// A caller with work in flight polls this many times between two rounds of the slow path.
const POLLS_PER_TENDING: u32 = 64;

/// The end of a link that starts operations, and its leader.
pub struct Origin {
    pub link: Link,
    outbox: Outbox,
    polls: u32,
}

struct Outbox {
    queue: Queue,
    /// Where the next batch starts.
    next: Cursor,
    /// Bytes that no strand has.
    backlog: u64,
    /// From the oldest that has not landed, which has the id `retired`.
    batches: VecDeque<Batch>,
    retired: u64,
    /// Ids of those that a fence returned, in order.
    returned: VecDeque<u64>,
    next_number: u64,
    after_head: u64,
    strands: Vec<Flights>,
    scheduler: Scheduler,
}

/// What one strand carries in its present life.
#[derive(Default)]
struct Flights {
    /// Each batch's position and id.
    flying: VecDeque<(u64, u64)>,
    manifests_acked: u64,
}

impl Origin {
    pub fn new(config: Config) -> Self {
        let outbox = Outbox {
            queue: Queue::default(),
            next: Cursor::default(),
            backlog: 0,
            batches: VecDeque::new(),
            retired: 0,
            returned: VecDeque::new(),
            next_number: config.first_number,
            after_head: config.first_number,
            strands: config.plan.iter().map(|_| Flights::default()).collect(),
            scheduler: Scheduler::new(&config.plan),
        };
        Self { link: Link::new(config, true), outbox, polls: 0 }
    }

    /// Queues every operation of `more`, which have so many bytes, for the next [`progress`](Self::progress).
    #[inline(always)]
    pub fn start(&mut self, more: &mut Vec<Operation>, bytes: u64) {
        self.outbox.backlog += bytes;
        self.outbox.queue.append(more);
    }

    /// How many operations are done. They end in order.
    #[inline]
    pub fn done(&self) -> u64 {
        self.outbox.queue.done
    }

    pub fn flow(&self, strand: StrandId) -> Flow {
        self.outbox.scheduler.flow(strand, self.outbox.backlog)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Operation> {
        self.outbox.queue.unfinished().iter()
    }

    /// Takes in acknowledgements, and sends what is queued with one doorbell for each strand.
    #[inline(always)]
    pub fn progress(&mut self, wire: &mut impl OriginWire) {
        self.polls += 1;
        if self.polls >= POLLS_PER_TENDING || self.link.is_urgent() {
            return self.tend(wire);
        }
        let mut index = 0;
        while let Some(&strand) = self.link.live().get(index) {
            if !self.outbox.strands[usize::from(strand)].flying.is_empty() {
                self.link.poll(strand, &mut self.outbox, wire);
            }
            index += 1;
        }
        self.outbox.pump(&mut self.link, wire);
    }

    /// Polls every strand and does the link's housekeeping. Call it when nobody else polls.
    #[inline(never)]
    pub fn tend(&mut self, wire: &mut impl OriginWire) {
        self.polls = 0;
        self.outbox.scheduler.follow(&self.link);
        if let Some(strand) = self.outbox.scheduler.take_redraw() {
            // Batches with no bytes may still be on it, and the fence accounts for those.
            self.link.count(strand).redraws += 1;
            self.link.shut(strand, Cause::Retired, &mut self.outbox, wire);
        }
        self.link.tend(&mut self.outbox, wire);
        self.outbox.pump(&mut self.link, wire);
    }

    /// Hears that the target closed, with every manifest below `first_missing`. Its NIC may no longer acknowledge them.
    pub fn target_closed(&mut self, first_missing: u64) {
        for batch in self.outbox.batches.iter_mut().filter(|it| !it.is_get && it.order.number < first_missing)
        {
            batch.landed = true;
        }
        self.outbox.retire();
        self.link.peer_has_ended();
    }
}

impl Outbox {
    #[inline(always)]
    fn pump(&mut self, link: &mut Link, wire: &mut impl OriginWire) {
        if self.next.operations < self.queue.accepted() || !self.returned.is_empty() {
            self.hand_out(link, wire);
        }
    }

    #[inline(never)]
    fn hand_out(&mut self, link: &mut Link, wire: &mut impl OriginWire) {
        self.scheduler.follow(link);
        if self.returned.is_empty() || self.send_again(wire) {
            while self.next.operations < self.queue.accepted() && self.batches.len() < LEAD {
                let len = self.backlog.try_into().unwrap_or(u32::MAX).min(2 * LONGEST_PIECE);
                let Some((strand, budget)) = self.scheduler.pick(len, self.backlog, wire) else { break };
                let (number, after_head) = (self.next_number, self.after_head);
                let order =
                    Order { start: self.next, horizon: self.queue.accepted(), budget, number, after_head };
                let batch = self.launch(self.retired + self.batches.len() as u64, order, strand, wire);
                self.next = batch.end;
                self.next_number += u64::from(!batch.is_get);
                if batch.has_head {
                    self.after_head = self.next_number;
                }
                self.batches.push_back(batch);
            }
        }
        link.live().iter().for_each(|&strand| wire.ring(strand));
    }

    /// Tells whether nothing that a fence returned is left.
    #[cold]
    fn send_again(&mut self, wire: &mut impl OriginWire) -> bool {
        while let Some(&id) = self.returned.front() {
            if let Some(&mut Batch { order, bytes, landed: false, .. }) = self.batch(id) {
                let Some((strand, _)) = self.scheduler.pick(bytes, self.backlog, wire) else { return false };
                self.launch(id, order, strand, wire);
            }
            self.returned.pop_front();
        }
        true
    }

    #[inline(always)]
    fn launch(&mut self, id: u64, order: Order, strand: StrandId, wire: &mut impl OriginWire) -> Batch {
        let (batch, position) = self.queue.launch(order, strand, wire);
        self.strands[usize::from(strand)].flying.push_back((position, id));
        self.backlog -= u64::from(batch.bytes);
        self.scheduler.posted(strand, batch.bytes, wire);
        batch
    }

    /// `None` if the target's goodbye has retired it.
    #[inline]
    fn batch(&mut self, id: u64) -> Option<&mut Batch> {
        self.batches.get_mut(id.checked_sub(self.retired)?.try_into().ok()?)
    }

    /// Counts a batch as delivered, and gives its length.
    #[inline]
    fn land(&mut self, link: &mut Link, strand: StrandId, id: u64) -> u64 {
        let Some(batch) = self.batch(id) else { return 0 };
        batch.landed = true;
        let (bytes, is_get) = (batch.bytes.into(), batch.is_get);
        self.strands[usize::from(strand)].manifests_acked += u64::from(!is_get);
        link.count_deliveries(strand, 1, bytes);
        bytes
    }

    /// Ends the operations that have no part in a batch that is still out.
    #[inline]
    fn retire(&mut self) {
        let mut done = self.queue.done;
        while let Some(batch) = self.batches.pop_front_if(|batch| batch.landed) {
            self.retired += 1;
            done = batch.end.operations;
        }
        self.queue.finish_up_to(done);
    }
}

impl<W: OriginWire> Traffic<W> for Outbox {
    fn is_waiting(&mut self) -> bool {
        !self.queue.unfinished().is_empty()
    }

    #[inline]
    fn acked(&mut self, link: &mut Link, strand: StrandId, position: u64, wire: &mut W) {
        let mut bytes = 0;
        while let Some((_, id)) = self.strands[usize::from(strand)].flying.pop_front_if(|it| it.0 <= position)
        {
            bytes += self.land(link, strand, id);
        }
        self.scheduler.acked(strand, bytes, self.backlog, wire);
        self.retire();
    }

    fn fenced(&mut self, link: &mut Link, strand: StrandId, arrivals: u64) -> Result<(), Failure> {
        let index = usize::from(strand);
        if arrivals < self.strands[index].manifests_acked {
            return Err(Failure::Vanished(strand));
        }
        while let Some((_, id)) = self.strands[index].flying.pop_front() {
            let Some(&mut Batch { is_get, bytes, .. }) = self.batch(id) else {
                self.strands[index].manifests_acked += 1;
                continue;
            };
            // A get is repeated even if a later manifest arrived, since its answer may have been lost.
            if !is_get && self.strands[index].manifests_acked < arrivals {
                self.land(link, strand, id);
            } else {
                link.count(strand).resent_bytes += u64::from(bytes);
                self.backlog += u64::from(bytes);
                self.returned.push_back(id);
            }
        }
        if std::mem::take(&mut self.strands[index].manifests_acked) < arrivals {
            return Err(Failure::Protocol("a fence counts more manifests than were sent"));
        }
        self.returned.make_contiguous().sort_unstable();
        self.scheduler.emptied(strand);
        self.retire();
        Ok(())
    }
}
