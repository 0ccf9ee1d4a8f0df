//! The sender's pieces: cut, handed to strands, acknowledged, and after a fence handed out again.

use std::collections::VecDeque;

use super::run::Run;
use super::{
    Buffer, BufferId, COPIES, FIRST, GROUP_SIZE, GROUPS, LARGE, Offer, Piece, SendWire, Write, buffer_id,
    slot_of,
};
use crate::link::{Config, Failure, Link, Role, Traffic};
use crate::schedule::Scheduler;
use crate::schedule::pace::{GRAIN, WORTH_TIMING};
use crate::{Cause, StrandId};

/// Messages that have a buffer come first, by its id. Those that were taken early follow.
pub(super) const MATCHED: usize = GROUPS * GROUP_SIZE;

#[derive(Clone, Copy, Default)]
pub(super) struct Message {
    pub source: Buffer,
    pub group: u64,
    /// Its stretches that are waiting or in flight.
    pub unacked: u32,
    /// Whether the caller has yet to hear that it is done.
    pub held: bool,
}

#[derive(Clone, Copy)]
struct Stretch {
    /// Its message.
    id: u16,
    offset: u32,
    len: u32,
}

/// What one strand carries in its present life.
#[derive(Default)]
pub(super) struct Flights {
    flying: VecDeque<(u64, Stretch)>,
    pub acked: u64,
}

pub(super) struct Outbox {
    pub offers: [[Offer; GROUP_SIZE]; GROUPS],
    /// For each slot, the group whose offers are all there.
    pub whole: [u64; GROUPS],
    pub messages: [Message; MATCHED + COPIES],
    pub held: usize,
    /// Whether a send was turned away since the last tending.
    pub refused: bool,
    /// Bytes that no strand has taken yet.
    pub backlog: u64,
    waiting: VecDeque<Stretch>,
    /// Whether anything waits for a strand or for a doorbell.
    pub needs_pump: bool,
    /// Offers of a group that is coming by control messages. Keys change a whole group at a time.
    incoming: [Offer; GROUP_SIZE],
    pub strands: Vec<Flights>,
    pub run: Run,
    pub scheduler: Scheduler,
    longest_tail: u32,
}

impl Outbox {
    pub fn new(config: &Config, longest_tail: Option<u32>) -> Self {
        let flights = |role: &Role| {
            let room = if role.is_member() { GROUPS * GROUP_SIZE } else { 0 };
            Flights { flying: VecDeque::with_capacity(room), acked: 0 }
        };
        Self {
            offers: [[Offer::default(); GROUP_SIZE]; GROUPS],
            whole: [config.first_number.wrapping_sub(1); GROUPS],
            messages: [Message::default(); MATCHED + COPIES],
            held: 0,
            refused: false,
            backlog: 0,
            needs_pump: false,
            incoming: Default::default(),
            waiting: VecDeque::with_capacity(GROUPS * GROUP_SIZE),
            strands: config.plan.iter().map(flights).collect(),
            run: Run::new(config.first_number),
            scheduler: Scheduler::new(&config.plan),
            longest_tail: longest_tail.map_or(u32::MAX, |longest| longest.max(GRAIN)),
        }
    }

    /// Whether it has no message but those of the run.
    pub fn is_empty(&self) -> bool {
        self.held == 0 && self.waiting.is_empty() && self.strands.iter().all(|it| it.flying.is_empty())
    }

    /// Ends the run. Its messages go on as ordinary ones, which no caller holds.
    pub fn fold_run(&mut self) {
        for (group, source, position) in self.run.messages() {
            let id = buffer_id(slot_of(group), 0);
            self.messages[usize::from(id)] = Message { source, group, unacked: 1, held: false };
            let stretch = Stretch { id: id.into(), offset: 0, len: source.len };
            self.strands[usize::from(FIRST)].flying.push_back((position, stretch));
            self.scheduler.posted_untimed(FIRST, if source.len < LARGE { source.len } else { 0 });
            self.needs_pump = true;
        }
        self.run.end();
    }

    /// The strand for a small message that has nothing to be decided.
    #[inline(always)]
    pub fn only_strand(&self, len: u32, link: &Link, wire: &mut impl SendWire) -> Option<StrandId> {
        let strand =
            self.scheduler.only_strand(link).filter(|_| len < WORTH_TIMING && self.waiting.is_empty());
        strand.filter(|&strand| wire.has_room(strand))
    }

    /// Takes a message in, for that strand or for whichever suits. It reaches the NIC at the next pump.
    #[inline(always)]
    pub fn accept(
        &mut self,
        (id, group): (BufferId, u64),
        source: Buffer,
        strand: Option<StrandId>,
        wire: &mut impl SendWire,
    ) {
        self.messages[usize::from(id)] = Message { source, group, unacked: 1, held: true };
        self.held += 1;
        self.needs_pump = true;
        let stretch = Stretch { id: id.into(), offset: 0, len: source.len };
        if let Some(strand) = strand {
            self.launch(strand, stretch, source, wire);
            self.scheduler.posted_untimed(strand, stretch.len);
        } else {
            self.backlog += u64::from(stretch.len);
            self.waiting.push_back(stretch);
        }
    }

    /// Takes in a message that has no buffer yet, and sends its copy. That counts as payload only if it is used.
    #[allow(clippy::cast_possible_truncation, reason = "there are few messages")]
    pub fn accept_early(&mut self, place: usize, message: Message, strand: StrandId, position: u64) {
        self.messages[MATCHED + place] = message;
        self.held += 1;
        self.needs_pump = true;
        let stretch = Stretch { id: (MATCHED + place) as u16, offset: 0, len: 0 };
        self.strands[usize::from(strand)].flying.push_back((position, stretch));
    }

    #[inline(always)]
    pub fn release(&mut self, index: usize) {
        self.messages[index].held = false;
        self.held -= 1;
    }

    #[inline(always)]
    fn launch(&mut self, strand: StrandId, stretch: Stretch, source: Buffer, wire: &mut impl SendWire) {
        let (id, Stretch { offset, len, .. }) = (stretch.id.to_le_bytes()[0], stretch);
        let target = &self.offers[usize::from(id) / GROUP_SIZE][usize::from(id) % GROUP_SIZE];
        let position = wire
            .write(strand, Write { piece: Piece::new(id, offset, len, source.len), offset, source, target });
        self.strands[usize::from(strand)].flying.push_back((position, stretch));
    }

    #[inline]
    pub fn is_flying(&self, strand: StrandId) -> bool {
        !self.strands[usize::from(strand)].flying.is_empty()
            || (strand == FIRST && !self.run.groups.is_empty())
    }

    /// Hands waiting stretches to strands, with one doorbell for each strand.
    #[inline]
    pub fn pump(&mut self, link: &mut Link, wire: &mut impl SendWire) {
        if self.needs_pump {
            self.hand_out(link, wire);
        }
    }

    #[inline(never)]
    fn hand_out(&mut self, link: &mut Link, wire: &mut impl SendWire) {
        self.scheduler.follow(link);
        while let Some(next) = self.waiting.front_mut() {
            let message = &mut self.messages[usize::from(next.id)];
            if message.unacked == 0 {
                // The receiver closed with this message in hand.
                self.backlog -= u64::from(next.len);
                self.waiting.pop_front();
                continue;
            }
            let Some((strand, mut len)) = self.scheduler.pick(next.len, self.backlog, wire) else { break };
            let Stretch { id, offset, .. } = *next;
            if len > self.longest_tail && offset > 0 && offset + len == message.source.len {
                len = (len - 1) / GRAIN * GRAIN;
            }
            if len == next.len {
                self.waiting.pop_front();
            } else {
                (next.offset, next.len) = (offset + len, next.len - len);
                message.unacked += 1;
            }
            self.backlog -= u64::from(len);
            let source = message.source;
            self.launch(strand, Stretch { id, offset, len }, source, wire);
            self.scheduler.posted(strand, len, wire);
        }
        link.live().iter().for_each(|&strand| wire.ring(strand));
        self.needs_pump = !self.waiting.is_empty();
    }

    /// Retires a strand that is to be drawn anew, once nothing is in flight on it.
    pub fn redraw(&mut self, link: &mut Link, wire: &mut impl SendWire) {
        self.scheduler.follow(link);
        if let Some(strand) = self.scheduler.take_redraw() {
            link.count(strand).redraws += 1;
            link.shut(strand, Cause::Retired, self, wire);
            self.scheduler.follow(link);
        }
    }

    /// Counts a strand's oldest pieces as delivered, for as long as they `are_in`, and gives their length.
    #[inline(always)]
    fn land(&mut self, link: &mut Link, strand: StrandId, are_in: impl Fn(u64, u64) -> bool) -> u64 {
        let flights = &mut self.strands[usize::from(strand)];
        let (before, mut bytes) = (flights.acked, 0);
        while let Some((_, stretch)) =
            flights.flying.pop_front_if(|(position, _)| are_in(*position, flights.acked))
        {
            flights.acked += 1;
            bytes += u64::from(stretch.len);
            let message = &mut self.messages[usize::from(stretch.id)];
            message.unacked = message.unacked.saturating_sub(1);
        }
        if flights.acked > before {
            link.count_deliveries(strand, flights.acked - before, bytes);
        }
        bytes
    }
}

impl<W: SendWire> Traffic<W> for Outbox {
    fn is_waiting(&mut self) -> bool {
        std::mem::take(&mut self.refused) || !self.is_empty() || !self.run.groups.is_empty()
    }

    #[inline]
    fn acked(&mut self, link: &mut Link, strand: StrandId, position: u64, wire: &mut W) {
        if strand == FIRST {
            self.land_run(position, link, wire);
        }
        let bytes = self.land(link, strand, |at, _| at <= position);
        self.scheduler.acked(strand, bytes, self.backlog, wire);
    }

    fn offered(&mut self, offer: Offer) -> Result<(), Failure> {
        if offer.index >= offer.count.max(1) || usize::from(offer.count) > GROUP_SIZE {
            return Err(Failure::Protocol("an offer lies outside its group"));
        }
        let slot = slot_of(offer.group);
        self.incoming[usize::from(offer.index)] = offer;
        // The same group may come again with new keys. An older one has been filled meanwhile.
        if offer.index + 1 >= offer.count && offer.group.wrapping_sub(self.whole[slot]).cast_signed() >= 0 {
            (self.offers[slot], self.whole[slot]) = (self.incoming, offer.group);
        }
        Ok(())
    }

    fn fenced(&mut self, link: &mut Link, strand: StrandId, arrivals: u64) -> Result<(), Failure> {
        self.fold_run();
        let flights = &self.strands[usize::from(strand)];
        let unacknowledged = arrivals.checked_sub(flights.acked).ok_or(Failure::Vanished(strand))?;
        if unacknowledged > flights.flying.len() as u64 {
            return Err(Failure::Protocol("a fence counts more pieces than were sent"));
        }
        self.land(link, strand, |_, landed| landed < arrivals);
        let flights = &mut self.strands[usize::from(strand)];
        flights.acked = 0;
        while let Some((_, stretch)) = flights.flying.pop_back() {
            if let Some(early) = usize::from(stretch.id).checked_sub(MATCHED) {
                let message = &mut self.messages[MATCHED + early];
                message.unacked = message.unacked.saturating_sub(1);
                continue;
            }
            link.count(strand).resent_bytes += u64::from(stretch.len);
            self.backlog += u64::from(stretch.len);
            self.waiting.push_front(stretch);
            self.needs_pump = true;
        }
        self.scheduler.emptied(strand);
        Ok(())
    }
}
