//! The receiving end: offers buffers, and reports them full.
//!
//! Each call has a `quick` form for the commonest case, which gives `None` to have the full form called.

use std::task::Poll;

use super::inbox::{Group, Inbox, Past};
use super::{
    Buffer, BufferId, FIRST, GROUP_SIZE, GROUPS, POLLS_PER_TENDING, ReceiveLane, ReceiveWire, slot_of,
};
use crate::link::{Config, Failure, Link};

/// How many polls go by between two rounds of the slow path, while nothing is in flight.
const POLLS_AT_REST: u32 = 16 * POLLS_PER_TENDING;

/// The receiving end of a link.
pub struct Receiver {
    pub link: Link,
    inbox: Inbox,
    polls: u32,
    polls_allowed: u32,
}

/// A group that is full.
pub struct Filled {
    /// The length of its first message.
    pub len: u32,
    /// A bit for each strand that brought a piece, modulo 64.
    pub strands: u64,
}

impl Receiver {
    pub fn new(config: Config) -> Self {
        let inbox = Inbox::new(config.first_number);
        Self { link: Link::new(config, false), inbox, polls: 0, polls_allowed: POLLS_PER_TENDING }
    }

    #[inline(always)]
    pub fn quick_receive(&mut self, buffer: Buffer, wire: &mut impl ReceiveWire) -> Option<usize> {
        self.link.is_led_by_first().then_some(())?;
        let (mut lane, number) = (wire.receive_lane(FIRST)?, self.inbox.next);
        let group = &mut self.inbox.groups[slot_of(number)];
        if group.held || group.past != Past::Plain || !self.inbox.copies.is_empty() {
            return None;
        }
        if self.inbox.unfinished == 0 && !lane.is_quiet() {
            return None;
        }
        // The post comes last, so that nothing must be kept across it.
        lane.has_room().then_some(())?;
        group.post(number, &[buffer]);
        let slot = self.advance(true);
        lane.write_offers(number, &[buffer], false);
        Some(slot)
    }

    /// Offers 1 to 8 buffers, and gives the slot to test. `None` means that the ring is full.
    pub fn receive(
        &mut self,
        buffers: &[Buffer],
        wire: &mut impl ReceiveWire,
    ) -> Result<Option<usize>, Failure> {
        // Only a receiver that has fallen behind can have copies waiting.
        if self.inbox.unfinished == 0 {
            self.poll_live(wire);
        }
        let number = self.inbox.next;
        if self.link.failure().is_some() || self.inbox.groups[slot_of(number)].held {
            return self.link.failure().map_or(Ok(None), Err);
        }
        let strand = self.link.lead().filter(|_| self.inbox.slot_is_safe());
        self.inbox.groups[slot_of(number)].post(number, buffers);
        let is_full = self.inbox.fill_from_copy(&mut self.link, wire);
        let lane = strand.and_then(|strand| wire.receive_lane(strand)).filter(|lane| lane.has_room());
        if lane.map(|mut lane| lane.write_offers(number, buffers, is_full)).is_none() {
            self.tell(wire);
        }
        Ok(Some(self.advance(!is_full)))
    }

    #[cold]
    #[inline(never)]
    fn tell(&mut self, wire: &mut impl ReceiveWire) {
        self.inbox.groups[slot_of(self.inbox.next)].tell(&mut self.link, wire);
        self.link.flush(wire);
    }

    /// Gives the slot of the group that was just posted.
    #[inline(always)]
    fn advance(&mut self, is_unfinished: bool) -> usize {
        let number = self.inbox.next;
        (self.inbox.next, self.polls_allowed) = (number.wrapping_add(1), POLLS_PER_TENDING);
        self.inbox.unfinished += usize::from(is_unfinished);
        slot_of(number)
    }

    /// For a group of one buffer.
    #[inline(always)]
    pub fn quick_test(&mut self, slot: usize, wire: &mut impl ReceiveWire) -> Option<Poll<Filled>> {
        let slot = slot % GROUPS;
        if self.inbox.groups[slot].unfilled != 0 {
            self.polls += 1;
            (self.polls < self.polls_allowed && self.link.is_simple()).then_some(())?;
            if wire.receive_lane(FIRST)?.is_quiet() {
                return Some(Poll::Pending);
            }
            self.land_messages(wire)?;
        }
        let group = &mut self.inbox.groups[slot];
        if group.unfilled != 0 {
            return Some(Poll::Pending);
        }
        group.held = false;
        Some(Poll::Ready(Filled { len: group.fills[0].arrived, strands: group.strands }))
    }

    #[inline(never)]
    fn land_messages(&mut self, wire: &mut impl ReceiveWire) -> Option<()> {
        let (groups, mut pieces, mut bytes) = (&mut self.inbox.groups, 0, 0);
        let is_all = wire.receive_lane(FIRST)?.take_messages(
            #[inline(always)]
            |id, len| {
                let (group, index) =
                    (&mut groups[usize::from(id) / GROUP_SIZE], usize::from(id) % GROUP_SIZE);
                let fills_it = index == 0
                    && group.unfilled == 1
                    && group.fills[0].arrived == 0
                    && len <= group.buffers[0].len;
                if fills_it {
                    (group.fills[0].arrived, group.unfilled) = (len, 0);
                    group.strands |= 1 << FIRST;
                    (pieces, bytes) = (pieces + 1, bytes + u64::from(len));
                }
                fills_it
            },
        );
        if pieces > 0 {
            self.inbox.unfinished -= pieces;
            self.link.count_arrivals(FIRST, pieces as u64, bytes);
        }
        is_all.then_some(())
    }

    /// Makes progress. Once every byte of the group is in place, frees its slot and fills `sizes`.
    #[inline(always)]
    pub fn test(
        &mut self,
        slot: usize,
        sizes: &mut [usize],
        wire: &mut impl ReceiveWire,
    ) -> Result<Poll<Filled>, Failure> {
        if self.inbox.groups[slot].unfilled != 0 {
            self.progress(wire);
        }
        let group = &mut self.inbox.groups[slot];
        if group.unfilled != 0 {
            return self.link.failure().map_or(Ok(Poll::Pending), Err);
        }
        sizes.iter_mut().zip(&group.fills).for_each(|(size, fill)| *size = fill.arrived as usize);
        group.held = false;
        Ok(Poll::Ready(Filled { len: group.fills[0].arrived, strands: group.strands }))
    }

    #[inline(always)]
    fn progress(&mut self, wire: &mut impl ReceiveWire) {
        self.polls += 1;
        if self.polls >= POLLS_PER_TENDING || self.link.is_urgent() {
            return self.tend(wire);
        }
        self.polls_allowed = POLLS_PER_TENDING;
        self.poll_live(wire);
    }

    #[inline(never)]
    fn poll_live(&mut self, wire: &mut impl ReceiveWire) {
        let mut index = 0;
        while let Some(&strand) = self.link.live().get(index) {
            self.link.poll(strand, &mut self.inbox, wire);
            index += 1;
        }
    }

    /// Polls every strand and does the link's housekeeping. Call it when nobody else polls.
    #[inline(never)]
    pub fn tend(&mut self, wire: &mut impl ReceiveWire) {
        self.link.tend(&mut self.inbox, wire);
        self.polls = 0;
        self.polls_allowed = if self.link.is_at_rest(wire) { POLLS_AT_REST } else { POLLS_PER_TENDING };
    }

    /// Whether an unfinished receive lies in the region.
    pub fn uses(&self, region: u32) -> bool {
        self.inbox.unfinished > 0
            && (0..=BufferId::MAX).any(|id| self.inbox.unfilled(id).is_some_and(|it| it.region == region))
    }

    /// The number of the oldest group that is not full.
    pub fn first_unfinished(&self) -> u64 {
        let age = |group: &Group| self.inbox.next.wrapping_sub(group.number);
        let oldest = self.inbox.groups.iter().filter(|group| group.unfilled != 0).map(age).max();
        self.inbox.next.wrapping_sub(oldest.unwrap_or(0))
    }
}
