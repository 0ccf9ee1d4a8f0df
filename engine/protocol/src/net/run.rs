//! A run: whole messages for consecutive groups of one buffer, all on the first strand.
//!
//! It is a cheaper form of that strand's last flights, and is folded into them when anything else happens. It keeps
//! no offers: the receiver repeats those that are unfilled before it sends a fence.

use std::task::Poll;

use super::outbox::Outbox;
use super::{
    Buffer, FIRST, GROUPS, LARGE, POLLS_PER_TENDING, SendId, SendLane, SendWire, Sender, buffer_id, slot_of,
};
use crate::link::Link;

pub(super) struct Run {
    /// Those in flight.
    pub groups: std::ops::Range<u64>,
    /// It may take groups below this, while the link keeps this generation.
    limit: u64,
    generation: u64,
    /// Every message of any run is done, up to this group.
    pub done_below: u64,
    /// Those from this group on may be waiting for a doorbell.
    unrung: u64,
    /// Whether the last doorbell was for several.
    bursts: bool,
    /// The bytes of its large messages, which the scheduler counts and times.
    timed: u64,
    /// By slot, each with its position.
    sent: [(Buffer, u64); GROUPS],
}

impl Run {
    pub fn new(group: u64) -> Self {
        let sent = [Default::default(); GROUPS];
        Self {
            groups: group..group,
            limit: 0,
            generation: 0,
            done_below: group,
            unrung: group,
            bursts: false,
            timed: 0,
            sent,
        }
    }

    pub fn messages(&self) -> impl Iterator<Item = (u64, Buffer, u64)> {
        self.groups.clone().map(|group| (group, self.sent[slot_of(group)].0, self.sent[slot_of(group)].1))
    }

    /// Takes no more, and leaves what is in flight to the caller.
    pub fn end(&mut self) {
        (self.groups.start, self.limit, self.timed) = (self.groups.end, 0, 0);
    }

    #[inline(always)]
    fn make_room(&mut self, lane: &mut impl SendLane) {
        self.limit = (self.groups.end + lane.room()).min(self.groups.start + GROUPS as u64);
    }

    #[inline(always)]
    fn ring(&mut self, lane: &mut impl SendLane) {
        if self.unrung != self.groups.end {
            (self.bursts, self.unrung) = (self.groups.end - self.unrung > 1, self.groups.end);
            lane.ring();
        }
    }

    /// Ends the messages up to a position, and tells how many they were.
    #[inline(always)]
    fn land(&mut self, position: u64, link: &mut Link) -> u64 {
        let (first, mut group, mut bytes) = (self.groups.start, self.groups.start, 0);
        while group < self.groups.end && self.sent[slot_of(group)].1 <= position {
            bytes += u64::from(self.sent[slot_of(group)].0.len);
            group += 1;
        }
        if group > first {
            (self.groups.start, self.done_below) = (group, group);
            link.count_deliveries(FIRST, group - first, bytes);
        }
        group - first
    }
}

impl Outbox {
    /// Ends the run's messages up to a position.
    #[inline(always)]
    pub fn land_run(&mut self, position: u64, link: &mut Link, wire: &mut impl SendWire) {
        let first = self.run.groups.start;
        self.strands[usize::from(FIRST)].acked += self.run.land(position, link);
        if self.run.timed > 0 {
            self.time_run(first, wire);
        }
    }

    #[inline(never)]
    fn time_run(&mut self, first: u64, wire: &mut impl SendWire) {
        let lens = (first..self.run.groups.start).map(|group| self.run.sent[slot_of(group)].0.len);
        let bytes = lens.filter(|&len| len >= LARGE).map(u64::from).sum();
        self.run.timed -= bytes;
        self.scheduler.acked(FIRST, bytes, 0, wire);
    }
}

impl Sender {
    /// Lets a run start or go on, if it has the link to itself.
    pub(super) fn invite_run(&mut self, wire: &mut impl SendWire) {
        let (is_free, Outbox { run, scheduler, .. }) = (self.outbox.is_empty(), &mut self.outbox);
        run.limit = 0;
        let is_alone = is_free && scheduler.only_strand(&self.link) == Some(FIRST) && !self.link.is_urgent();
        let Some(mut lane) = wire.send_lane().filter(|_| is_alone) else { return };
        if run.groups.is_empty() {
            (run.groups, run.done_below, run.unrung) = (self.group..self.group, self.group, self.group);
        }
        run.generation = self.link.generation();
        run.make_room(&mut lane);
    }

    /// Adds a small message to the run. If it gives `None`, it has done nothing.
    #[inline(always)]
    pub fn quick_send(&mut self, source: Buffer, wire: &mut impl SendWire) -> Option<SendId> {
        let (run, group) = (&mut self.outbox.run, self.group);
        if group >= run.limit || run.generation != self.link.generation() {
            return None;
        }
        let mut lane = wire.send_lane()?;
        let offer = lane.offer(group)?;
        if offer.tag != source.tag || offer.len < source.len {
            return None;
        }
        run.sent[slot_of(group)] = (source, lane.write(buffer_id(slot_of(group), 0), source, &offer)?);
        (self.group, run.groups.end) = (group + 1, group + 1);
        // A caller that sends in bursts, or has other sends in flight, is about to test. All can share that doorbell.
        if !run.bursts && run.groups.start == group {
            run.ring(&mut lane);
        }
        Some(SendId::InRun(group))
    }

    /// The same for a [`LARGE`] one.
    #[inline(always)]
    pub fn quick_send_large(&mut self, source: Buffer, wire: &mut impl SendWire) -> Option<SendId> {
        let (Outbox { run, scheduler, .. }, group) = (&mut self.outbox, self.group);
        let has_room = group + 1 < run.limit && run.generation == self.link.generation();
        let mut lane = wire.send_lane().filter(|_| has_room && scheduler.takes_whole(FIRST, source.len))?;
        let offer = lane.offer(group).filter(|it| it.tag == source.tag && it.len >= source.len)?;
        run.sent[slot_of(group)] = (source, lane.write_large(buffer_id(slot_of(group), 0), source, &offer));
        (self.group, run.groups.end) = (group + 1, group + 1);
        run.ring(&mut lane);
        run.make_room(&mut lane);
        drop(lane);
        run.timed += u64::from(source.len);
        scheduler.posted(FIRST, source.len, wire);
        Some(SendId::InRun(group))
    }

    /// Messages of runs are done up to this group. Nothing more need be asked about them.
    #[inline(always)]
    pub fn done_below(&self) -> u64 {
        self.outbox.run.done_below
    }

    /// [`test`](Self::test), unless it gives `None`.
    #[inline(always)]
    pub fn quick_test(&mut self, id: SendId, wire: &mut impl SendWire) -> Option<Poll<()>> {
        self.polls += 1;
        let (outbox, is_due) = (&mut self.outbox, self.polls >= POLLS_PER_TENDING);
        let SendId::InRun(group) = id else {
            let SendId::Matched(id) = id else { return None };
            let is_waiting = outbox.messages[usize::from(id)].unacked != 0 && !outbox.needs_pump;
            let is_idle = is_waiting && !is_due && self.early.waiting.is_empty();
            return (is_idle && self.link.is_simple() && wire.send_lane()?.is_quiet())
                .then_some(Poll::Pending);
        };
        let run = &mut outbox.run;
        if is_due || run.limit == 0 || run.generation != self.link.generation() || group < run.groups.start {
            return None;
        }
        let mut lane = wire.send_lane()?;
        // One that still waits for its doorbell cannot be done.
        if group >= run.unrung || lane.is_quiet() {
            run.ring(&mut lane);
            return Some(Poll::Pending);
        }
        let (position, is_all) = lane.take_acknowledgements();
        drop(lane);
        outbox.land_run(position, &mut self.link, wire);
        let (run, lane) = (&mut outbox.run, &mut wire.send_lane()?);
        run.make_room(lane);
        if group < run.groups.start {
            return is_all.then_some(Poll::Ready(()));
        }
        run.ring(lane);
        is_all.then_some(Poll::Pending)
    }
}
