//! The sending end: matches messages to offers, and reports them done.

use std::task::Poll;

use super::early::Early;
use super::outbox::{MATCHED, Message, Outbox};
use super::{Buffer, BufferId, GROUP_SIZE, LARGE, POLLS_PER_TENDING, SendWire, buffer_id, slot_of};
use crate::StrandId;
use crate::link::{Config, Failure, Flow, Link};

/// The sending end of a link, and its leader.
pub struct Sender {
    pub link: Link,
    pub(super) outbox: Outbox,
    pub(super) early: Early,
    /// The oldest group with a buffer that no message has taken.
    pub(super) group: u64,
    /// A bit for each of its buffers that is taken.
    taken: u8,
    /// Whether the last buffer could have taken a copy.
    pub(super) copies_are_taken: bool,
    pub(super) polls: u32,
}

/// Names a send in flight.
#[derive(Clone, Copy, Debug)]
pub enum SendId {
    Matched(BufferId),
    Early(u8),
    InRun(u64),
}

pub(super) struct Match {
    id: BufferId,
    capacity: u32,
    ends_group: bool,
}

impl Sender {
    /// Under adaptive routing, `longest_tail` is the longest write that may carry its own mark.
    pub fn new(config: Config, longest_tail: Option<u32>) -> Self {
        let (outbox, group) = (Outbox::new(&config, longest_tail), config.first_number);
        Self {
            link: Link::new(config, true),
            outbox,
            early: Early::new(),
            group,
            taken: 0,
            copies_are_taken: true,
            polls: 0,
        }
    }

    /// Starts a send, and gives the id to test. `None` means that it must wait for an offer.
    pub fn send(&mut self, source: Buffer, wire: &mut impl SendWire) -> Result<Option<SendId>, Failure> {
        self.invite_run(wire);
        let in_run = if source.len < LARGE {
            self.quick_send(source, wire)
        } else {
            self.quick_send_large(source, wire)
        };
        if let Some(id) = in_run {
            return Ok(Some(id));
        }
        let others_in_flight = self.outbox.held > 0 || !self.outbox.run.groups.is_empty();
        if !self.early.waiting.is_empty() {
            self.match_early(wire);
        }
        // Messages with one tag keep their order.
        let found =
            if self.waiting_tag() == Some(source.tag) { None } else { self.find_offer(source.tag, wire) };
        let id = match found {
            _ if self.has_stale_copy() => None,
            Some(found) => self.take(found, source, wire).map(SendId::Matched),
            None => self.send_early(source, wire),
        };
        if id.is_none() {
            self.outbox.refused = true;
            self.count_poll(wire);
            return self.link.failure().map_or(Ok(None), Err);
        }
        // A caller with other sends in flight is about to test them, and small sends can share that doorbell.
        if !others_in_flight || source.len >= LARGE {
            self.outbox.pump(&mut self.link, wire);
        }
        Ok(id)
    }

    /// The group whose offers a refused send waits for, if it will most likely come by this strand and no other way.
    pub fn awaited(&self) -> Option<(StrandId, u64)> {
        let is_unread = self.outbox.whole[slot_of(self.group)] != self.group;
        Some((self.link.lead().filter(|_| is_unread && !self.link.is_urgent())?, self.group))
    }

    /// Tells whether the oldest group's offers are here. If a later one has its slot, it needs none.
    #[inline(always)]
    pub(super) fn read_group(&mut self, wire: &mut impl SendWire) -> bool {
        let (group, slot) = (self.group, slot_of(self.group));
        let (offers, whole) = (&mut self.outbox.offers[slot], &mut self.outbox.whole[slot]);
        let mut live = self.link.live().iter();
        if group.wrapping_sub(*whole).cast_signed() > 0 && live.any(|&it| wire.read_offers(it, group, offers))
        {
            *whole = group;
        }
        *whole == group
    }

    /// The oldest group's free buffer with this tag.
    pub(super) fn find_offer(&mut self, tag: i32, wire: &mut impl SendWire) -> Option<Match> {
        self.read_group(wire).then_some(())?;
        let (slot, taken) = (slot_of(self.group), self.taken);
        let offers = &self.outbox.offers[slot];
        if offers[0].count == 0 && self.early.waiting.is_empty() {
            self.link.fail(Failure::Protocol("a receipt came for no copy"), wire);
        }
        let free = || (0..GROUP_SIZE.min(offers[0].count.into())).filter(|index| taken & 1 << index == 0);
        let index = free().find(|&index| offers[index].tag == tag)?;
        let (id, capacity, ends_group) = (buffer_id(slot, index), offers[index].len, free().count() == 1);
        self.copies_are_taken = offers[0].takes_copies;
        self.outbox.fold_run();
        let earlier = &self.outbox.messages[usize::from(id)];
        (!earlier.held && earlier.unacked == 0).then_some(Match { id, capacity, ends_group })
    }

    /// Sends a message to its buffer, unless the link has failed.
    pub(super) fn take(
        &mut self,
        found: Match,
        source: Buffer,
        wire: &mut impl SendWire,
    ) -> Option<BufferId> {
        let Match { id, capacity, ends_group } = found;
        if source.len > capacity {
            self.link.fail(Failure::TooLong { len: source.len, capacity, tag: source.tag }, wire);
        }
        self.link.failure().is_none().then_some(())?;
        let strand = self.outbox.only_strand(source.len, &self.link, wire);
        self.outbox.accept((id, self.group), source, strand, wire);
        if ends_group {
            (self.group, self.taken) = (self.group.wrapping_add(1), 0);
        } else {
            self.taken |= 1 << (usize::from(id) % GROUP_SIZE);
        }
        Some(id)
    }

    /// Makes progress, and is ready once the message's source is free. The id is then free too.
    #[inline(always)]
    pub fn test(&mut self, id: SendId, wire: &mut impl SendWire) -> Result<Poll<()>, Failure> {
        if !self.is_done(id) {
            self.progress(id, wire);
            if !self.is_done(id) {
                return self.link.failure().map_or(Ok(Poll::Pending), Err);
            }
        }
        match id {
            SendId::Matched(id) => self.outbox.release(id.into()),
            SendId::Early(place) => {
                self.outbox.release(MATCHED + usize::from(place));
                self.early.written_to[usize::from(place)]
                    .into_iter()
                    .for_each(|id| self.outbox.release(id.into()));
            }
            SendId::InRun(_) => {}
        }
        Ok(Poll::Ready(()))
    }

    #[inline(always)]
    fn is_done(&self, id: SendId) -> bool {
        let (messages, run) = (&self.outbox.messages, &self.outbox.run);
        let is_acked = |id: BufferId| messages[usize::from(id)].unacked == 0;
        match id {
            SendId::Matched(id) => is_acked(id),
            SendId::Early(place) => {
                messages[MATCHED + usize::from(place)].unacked == 0
                    && self.early.written_to[usize::from(place)].is_none_or(is_acked)
            }
            SendId::InRun(group) => {
                let folded = buffer_id(slot_of(group), 0);
                !run.groups.contains(&group)
                    && (is_acked(folded) || messages[usize::from(folded)].group != group)
            }
        }
    }

    #[inline(never)]
    fn progress(&mut self, id: SendId, wire: &mut impl SendWire) {
        if !self.early.waiting.is_empty() {
            self.match_early(wire);
        }
        let mut index = 0;
        while let Some(&strand) = self.link.live().get(index) {
            if self.outbox.is_flying(strand) {
                self.link.poll(strand, &mut self.outbox, wire);
            }
            index += 1;
        }
        self.outbox.needs_pump |= !self.outbox.run.groups.is_empty();
        if self.outbox.needs_pump && (!self.is_done(id) || self.outbox.backlog >= LARGE.into()) {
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
        self.link.tend(&mut self.outbox, wire);
        self.match_early(wire);
        self.outbox.needs_pump |= !self.outbox.run.groups.is_empty();
        self.outbox.pump(&mut self.link, wire);
        self.invite_run(wire);
    }

    /// Hears that the receiver closed, having filled every group before `first_unfinished`. Its NIC may no longer
    /// acknowledge them.
    pub fn receiver_closed(&mut self, first_unfinished: u64) {
        self.outbox.fold_run();
        while !self.early.waiting.is_empty() && first_unfinished.wrapping_sub(self.group).cast_signed() > 0 {
            self.take_receipt();
        }
        for (index, message) in self.outbox.messages.iter_mut().enumerate() {
            let has_group = index.checked_sub(MATCHED).is_none_or(|place| !self.early.is_waiting(place));
            if has_group && first_unfinished.wrapping_sub(message.group).cast_signed() > 0 {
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
        let lies_there = |it: &Message| it.unacked != 0 && it.source.region == region;
        self.outbox.run.messages().any(|(_, source, _)| source.region == region)
            || (!self.outbox.is_empty() && self.outbox.messages.iter().any(lies_there))
    }
}
