//! The net plugin's work on a strand: offers one way, and pieces the other.

use braid_ffi::memory::{Watched, copy_in_order};
use braid_ffi::verbs::{Local, Operation, Remote};
use braid_protocol::net::{
    Buffer, BufferId, GROUP_SIZE, KEYS, LARGE, LONGEST_COPY, LoneOffer, Offer, Part, Piece,
};

use super::{BYTES_PER_SIGNAL, RESERVE, Strand};
use crate::rdma::mailbox::{self, OFFER_BYTES, TAKES_COPIES, WIDE};

/// A longer write is heard of by itself.
pub(super) const LONGEST_LISTED: u32 = LARGE - 1;

/// What is the same in every offer in one region.
#[derive(Clone, Copy, Default)]
pub(crate) struct OfferFlags(u8);

impl OfferFlags {
    /// `wide` tells whether any key but the first is in use.
    pub fn new(wide: bool, is_host: bool) -> Self {
        Self(if wide { WIDE } else { 0 } | if is_host { TAKES_COPIES } else { 0 })
    }
}

impl Strand {
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        self.free_slots() >= 2 + RESERVE && self.has_credit(RESERVE)
    }

    /// How many calls of [`write_listable`](Self::write_listable) it can take.
    #[inline(always)]
    pub fn room(&mut self) -> u64 {
        let chain = self.chain.room().saturating_sub(2) as u64;
        self.has_credit(RESERVE + chain);
        self.free_slots()
            .min(self.credits.saturating_sub(self.credits_used))
            .saturating_sub(RESERVE + 1)
            .min(chain)
    }

    /// Queues a whole message on a strand with room, unless it is too long to be told in a list.
    #[inline(always)]
    pub fn write_listable(
        &mut self,
        buffer: BufferId,
        len: u32,
        local: Local,
        remote: Remote,
    ) -> Option<u64> {
        (len <= self.longest_listed).then_some(())?;
        self.listable += 1;
        Some(self.push_marked(Piece { buffer, len, part: Part::Whole }, local, remote))
    }

    /// Queues a piece, and gives its position.
    #[inline(always)]
    pub fn write(&mut self, piece: Piece, local: Local, remote: Remote) -> u64 {
        let may_be_listed = piece.part == Part::Whole && self.chain.room() >= 3;
        let listed =
            may_be_listed.then(|| self.write_listable(piece.buffer, piece.len, local, remote)).flatten();
        listed.unwrap_or_else(|| self.write_alone(piece, local, remote))
    }

    #[inline(never)]
    pub fn write_alone(&mut self, piece: Piece, mut local: Local, remote: Remote) -> u64 {
        if self.chain.room() < 3 {
            self.ring();
        }
        // Only a write with no mark is routed adaptively.
        if piece.len > self.spec.longest_marked && matches!(piece.part, Part::Whole | Part::Inner) {
            self.push(Operation::Write(remote), std::mem::replace(&mut local, Local::EMPTY));
        }
        let position = self.push_marked(piece, local, remote);
        if self.unsignalled_bytes >= BYTES_PER_SIGNAL {
            self.signal();
        }
        position
    }

    #[inline(always)]
    fn push_marked(&mut self, piece: Piece, local: Local, remote: Remote) -> u64 {
        self.push(Operation::MarkedWrite(remote, piece.mark()), local);
        self.credits_used += 1;
        self.unsignalled_bytes += piece.len;
        self.activity.posted
    }

    pub fn write_copy(&mut self, piece: Piece, local: Local) -> u64 {
        self.write_alone(
            piece,
            local,
            self.in_mailbox(mailbox::copy_at(self.peer.receives, piece.buffer.into())),
        )
    }

    /// Fills a buffer from a copy's cell, in an order that suits a GPU which polls it.
    pub fn read_copy(&self, cell: usize, into: &mut [u8]) {
        let bytes = &mut [0; LONGEST_COPY as usize][..into.len()];
        self.block.read(mailbox::copy_at(self.queue.endpoint.receives, cell), bytes);
        copy_in_order(into, bytes);
    }

    #[inline(always)]
    pub fn has_room_for_offers(&self) -> bool {
        self.free_slots() > RESERVE
    }

    /// Writes a group's offers, or its receipt. `keys` describes a region.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "a group has 8 buffers at most")]
    pub fn write_offers<'k>(
        &mut self,
        (group, receipt): (u64, bool),
        buffers: &[Buffer],
        keys: impl Fn(u32) -> (&'k [u32; KEYS], OfferFlags),
    ) {
        let (at, count) = (mailbox::offers_at(group), if receipt { 0 } else { buffers.len() as u8 });
        let mut len = 0;
        for (index, buffer) in buffers.iter().enumerate() {
            let (keys, OfferFlags(flags)) = keys(buffer.region);
            let flags = count | if buffers.len() == 1 { flags } else { flags & WIDE };
            mailbox::store_offer(self.block.array(at + index * OFFER_BYTES), group, buffer, keys, flags);
            len =
                (index * OFFER_BYTES) as u32 + mailbox::NARROW_BYTES * if flags & WIDE != 0 { 2 } else { 1 };
        }
        self.activity.posted += 1;
        let (position, operation, local) =
            (self.activity.posted, Operation::Write(self.in_mailbox(at)), self.own(at, len));
        let posted = if position & self.offer_signal_mask == 0 {
            self.activity.signalled = position;
            self.chain.post_alone(&self.queue.pair, position, operation, local, true)
        } else {
            self.chain.post_alone(&self.queue.pair, position, operation, local, false)
        };
        if let Err(error) = posted {
            self.failed_call(&error);
        }
    }

    #[inline(always)]
    pub fn lone_offer(&self, group: u64) -> Option<LoneOffer> {
        mailbox::load_lone_offer(self.block.array(mailbox::offers_at(group)), group)
    }

    /// The word that reaches this group's number when its offer lands.
    pub fn watch_offer(&self, group: u64) -> Watched {
        self.block.watch(mailbox::offers_at(group) + mailbox::GROUP_AT)
    }

    #[inline(always)]
    pub fn read_offers(&self, group: u64, into: &mut [Offer; GROUP_SIZE]) -> bool {
        mailbox::load_offer(self.block.array(mailbox::offers_at(group)), group, &mut into[0])
            && (into[0].count <= 1 || self.read_other_offers(group, into))
    }

    #[inline(never)]
    fn read_other_offers(&self, group: u64, into: &mut [Offer; GROUP_SIZE]) -> bool {
        let count = usize::from(into[0].count);
        let cell = |index| self.block.array(mailbox::offers_at(group) + index * OFFER_BYTES);
        count <= GROUP_SIZE
            && (1..count).all(|index| mailbox::load_offer(cell(index), group, &mut into[index]))
    }
}
