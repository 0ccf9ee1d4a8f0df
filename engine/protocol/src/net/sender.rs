//! The sending end: matches messages to offers, and reports them done.

use super::outbox::{Message, Outbox};
use super::{Buffer, BufferId, GROUP_SIZE, Offer, POLLS_PER_TENDING, SendWire, slot_of};
use crate::StrandId;
use crate::link::{Config, Failure, Flow, Link};
use crate::schedule::pace::WORTH_TIMING;

/// The sending end of a link, and its leader.
pub struct Sender {
    pub link: Link,
    outbox: Box<Outbox>,
    /// The oldest group with a buffer that no message has taken.
    group: u64,
    /// A bit for each of its buffers that is taken.
    taken: u8,
    polls: u32,
}

struct Match {
    id: BufferId,
    capacity: u32,
    ends_group: bool,
}

impl Sender {
    /// Under adaptive routing, `longest_tail` is the longest write that may carry its own mark.
    pub fn new(config: Config, longest_tail: Option<u32>) -> Self {
        let (outbox, group) = (Outbox::new(&config, longest_tail).into(), config.first_number);
        Self { link: Link::new(config, true), outbox, group, taken: 0, polls: 0 }
    }

    /// Starts a send, and gives the id to test. `None` means that no buffer is on offer for it yet.
    #[inline(always)]
    pub fn send(&mut self, source: Buffer, wire: &mut impl SendWire) -> Result<Option<BufferId>, Failure> {
        let Some(Match { id, capacity, ends_group }) = self.find_offer(source.tag, wire) else {
            self.outbox.refused = true;
            self.count_poll(wire);
            return self.link.failure().map_or(Ok(None), Err);
        };
        if source.len > capacity {
            self.link.fail(Failure::TooLong { len: source.len, capacity, tag: source.tag }, wire);
        }
        if let Some(failure) = self.link.failure() {
            return Err(failure);
        }
        let others_in_flight = self.outbox.held > 0;
        self.outbox.accept(
            id,
            Message { source, group: self.group, unacked: 1, held: true },
            &self.link,
            wire,
        );
        if ends_group {
            (self.group, self.taken) = (self.group.wrapping_add(1), 0);
        } else {
            self.taken |= 1 << (usize::from(id) % GROUP_SIZE);
        }
        // A caller with other sends in flight is about to test them, and small sends can share that doorbell.
        if !others_in_flight || source.len >= WORTH_TIMING {
            self.outbox.pump(&mut self.link, wire);
        }
        Ok(Some(id))
    }

    #[inline(always)]
    fn find_offer(&mut self, tag: i32, wire: &mut impl SendWire) -> Option<Match> {
        let (group, slot) = (self.group, slot_of(self.group));
        let offers = &mut self.outbox.offers[slot];
        if self.outbox.whole[slot] != group {
            match *self.link.live() {
                [only] => wire.read_offers(only, group, offers).then_some(())?,
                ref several => read_any(several, group, offers, wire)?,
            }
            self.outbox.whole[slot] = group;
        }
        let (index, ends_group) = match offers[0].count {
            1 => (offers[0].tag == tag).then_some((0, true))?,
            _ => find_in_group(offers, self.taken, tag)?,
        };
        #[allow(clippy::cast_possible_truncation, reason = "32 slots of 8 buffers")]
        let id = (slot * GROUP_SIZE + index) as BufferId;
        let capacity = offers[index % GROUP_SIZE].len;
        (!self.outbox.messages[usize::from(id)].held).then_some(Match { id, capacity, ends_group })
    }

    /// Makes progress, and tells whether the message's source is free. If so, the id is free too.
    #[inline(always)]
    pub fn test(&mut self, id: BufferId, wire: &mut impl SendWire) -> Result<bool, Failure> {
        let id = usize::from(id);
        if self.outbox.messages[id].unacked != 0 {
            self.progress(id, wire);
            if self.outbox.messages[id].unacked != 0 {
                return self.link.failure().map_or(Ok(false), Err);
            }
        }
        self.outbox.messages[id].held = false;
        self.outbox.held -= 1;
        Ok(true)
    }

    #[inline(never)]
    fn progress(&mut self, id: usize, wire: &mut impl SendWire) {
        let mut index = 0;
        while let Some(&strand) = self.link.live().get(index) {
            if self.outbox.is_flying(strand) {
                self.link.poll(strand, &mut *self.outbox, wire);
            }
            index += 1;
        }
        if self.outbox.messages[id].unacked != 0 || self.outbox.backlog >= WORTH_TIMING.into() {
            self.outbox.pump(&mut self.link, wire);
        }
        self.count_poll(wire);
    }

    #[inline(always)]
    fn count_poll(&mut self, wire: &mut impl SendWire) {
        self.polls += 1;
        if self.polls >= POLLS_PER_TENDING || self.link.is_urgent() {
            self.tend(wire);
        }
    }

    /// Polls every strand and does the link's housekeeping. Call it when nobody else polls.
    #[inline(never)]
    pub fn tend(&mut self, wire: &mut impl SendWire) {
        self.polls = 0;
        self.outbox.redraw(&mut self.link, wire);
        self.link.tend(&mut *self.outbox, wire);
        self.outbox.pump(&mut self.link, wire);
    }

    /// Hears that the receiver closed, having filled every group before `first_unfinished`. Its NIC may no longer
    /// acknowledge them.
    pub fn receiver_closed(&mut self, first_unfinished: u64) {
        for message in self.outbox.messages.iter_mut() {
            if first_unfinished.wrapping_sub(message.group).cast_signed() > 0 {
                message.unacked = 0;
            }
        }
        self.link.peer_has_ended();
    }

    pub fn flow(&self, strand: StrandId) -> Flow {
        self.outbox.scheduler.flow(strand, self.outbox.backlog)
    }

    /// Whether an unfinished send lies in the region.
    pub fn uses(&self, region: u32) -> bool {
        self.outbox.held > 0
            && self.outbox.messages.iter().any(|it| it.unacked != 0 && it.source.region == region)
    }
}

#[inline(never)]
fn read_any(
    strands: &[StrandId],
    group: u64,
    into: &mut [Offer; GROUP_SIZE],
    wire: &mut impl SendWire,
) -> Option<()> {
    strands.iter().any(|&strand| wire.read_offers(strand, group, into)).then_some(())
}

/// The free buffer with this tag, and whether it is the last free one.
#[inline(never)]
fn find_in_group(offers: &[Offer; GROUP_SIZE], taken: u8, tag: i32) -> Option<(usize, bool)> {
    let free = || (0..GROUP_SIZE.min(offers[0].count.into())).filter(|index| taken & 1 << index == 0);
    Some((free().find(|&index| offers[index].tag == tag)?, free().count() == 1))
}
