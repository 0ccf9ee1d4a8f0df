//! The net plugin's work on a strand: offers one way, and pieces the other.

use braid_ffi::verbs::{Local, Operation, Remote};
use braid_protocol::net::{Buffer, GROUP_SIZE, KEYS, Offer, Part, Piece};

use super::{BYTES_PER_SIGNAL, RESERVE, Strand};
use crate::rdma::mailbox::{self, OFFER_BYTES};

impl Strand {
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        self.free_slots() >= 2 + RESERVE && self.has_credit(RESERVE)
    }

    /// Queues a piece, and gives its position.
    #[inline(always)]
    pub fn write(&mut self, piece: Piece, mut local: Local, remote: Remote) -> u64 {
        if self.chain.room() < 2 {
            self.ring();
        }
        // Only a write with no mark is routed adaptively.
        if piece.len > self.spec.longest_marked && !matches!(piece.part, Part::Last { .. }) {
            self.push(Operation::Write(remote), std::mem::replace(&mut local, Local::EMPTY));
        }
        self.push(Operation::MarkedWrite(remote, piece.mark()), local);
        self.credits_used += 1;
        self.unsignalled_bytes += piece.len;
        if self.unsignalled_bytes >= BYTES_PER_SIGNAL {
            self.signal();
        }
        self.activity.posted
    }

    /// Writes a group's offers. `keys` gives a region's, and whether any but the first is in use.
    #[inline(always)]
    pub fn write_offers<'k>(
        &mut self,
        group: u64,
        buffers: &[Buffer],
        keys: impl Fn(u32) -> (&'k [u32; KEYS], bool),
    ) -> bool {
        if self.free_slots() <= RESERVE {
            return false;
        }
        let (at, count) = (mailbox::offers_at(group), buffers.len().try_into().unwrap_or(u8::MAX));
        let mut len = 0;
        for (before, buffer) in (0..).step_by(OFFER_BYTES).zip(buffers) {
            let (keys, wide) = keys(buffer.region);
            mailbox::store_offer(self.block.array(at + before as usize), (group, count), buffer, keys, wide);
            len = before + mailbox::NARROW_BYTES * if wide { 2 } else { 1 };
        }
        self.push(Operation::Write(self.in_mailbox(at)), self.own(at, len));
        if self.activity.posted - self.activity.signalled >= self.offers_per_signal {
            self.signal();
        }
        self.post();
        true
    }

    #[inline(always)]
    pub fn read_offers(&self, group: u64, into: &mut [Offer; GROUP_SIZE]) -> bool {
        mailbox::load_offer(self.block.array(mailbox::offers_at(group)), group, &mut into[0])
            && (into[0].count == 1 || self.read_other_offers(group, into))
    }

    #[inline(never)]
    fn read_other_offers(&self, group: u64, into: &mut [Offer; GROUP_SIZE]) -> bool {
        let count = usize::from(into[0].count);
        let cell = |index| self.block.array(mailbox::offers_at(group) + index * OFFER_BYTES);
        (2..=GROUP_SIZE).contains(&count)
            && (1..count).all(|index| mailbox::load_offer(cell(index), group, &mut into[index]))
    }
}
