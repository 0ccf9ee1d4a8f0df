//! One-sided work on a strand: transfers, and the manifests that end their batches.

use std::sync::atomic::Ordering;

use braid_ffi::verbs::{Operation, Transfers};
use braid_protocol::net::{Part, Piece};
use braid_protocol::rma::{Manifest, PARTS};

use super::{BYTES_PER_SIGNAL, RESERVE, Strand};
use crate::rdma::mailbox::manifest_at;

impl Strand {
    #[inline(always)]
    pub fn has_room_for_batch(&mut self) -> bool {
        self.free_slots() > PARTS as u64 + RESERVE && self.has_credit(RESERVE)
    }

    /// Lets `fill` queue transfers. The chain is as long as the send queue, so it has room whenever that has.
    #[inline(always)]
    pub fn transfer<T>(&mut self, is_get: bool, fill: impl FnOnce(&mut Transfers<'_>) -> T) -> T {
        self.chain.push_transfers(&mut self.activity.posted, is_get, fill)
    }

    /// Ends a batch, and gives its position.
    ///
    /// A manifest's cell is free again once the peer has granted a credit for a ring's length further on. The
    /// reserve of credits covers the one that the peer may be reading as it grants.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "a manifest has 16 words at most")]
    pub fn seal(&mut self, manifest: Option<&Manifest>, bytes: u32) -> u64 {
        if let Some(manifest) = manifest {
            let at = manifest_at(self.manifests);
            let cell = self.block.array::<{ Manifest::WORDS }>(at);
            let words = manifest.store(|index, word| cell[index].store(word, Ordering::Relaxed));
            let mark = Piece { buffer: 0, len: bytes, part: Part::Whole }.mark();
            self.push(Operation::MarkedWrite(self.in_mailbox(at), mark), self.own(at, words as u32 * 8));
            self.manifests = self.manifests.wrapping_add(1);
            self.credits_used += 1;
        }
        self.unsignalled_bytes += bytes;
        if self.unsignalled_bytes >= BYTES_PER_SIGNAL && !self.chain.is_empty() {
            self.signal();
        }
        self.activity.posted
    }

    /// A manifest lands before its completion does, and a look at memory is far cheaper than a poll.
    #[inline(always)]
    pub fn may_have_manifest(&self) -> bool {
        self.block.array::<1>(manifest_at(self.manifests))[0].load(Ordering::Relaxed) != 0
    }

    /// Reads the manifest whose completion was just polled.
    #[inline]
    pub fn take_manifest(&mut self, into: &mut Manifest) -> bool {
        let cell = self.block.array::<{ Manifest::WORDS }>(manifest_at(self.manifests));
        let is_whole = into.load(|index| cell[index].load(Ordering::Relaxed));
        cell[0].store(0, Ordering::Relaxed);
        self.manifests = self.manifests.wrapping_add(1);
        is_whole
    }
}
