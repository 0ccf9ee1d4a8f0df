//! Cuts a batch from the queue of operations.
//!
//! The same start and limits give the same batch, so one that a fence returns is simply cut again.

use std::collections::VecDeque;

use super::{Kind, Manifest, Operation, OriginWire, PARTS};
use crate::StrandId;
use crate::schedule::cut;
use crate::schedule::pace::SMALLEST_PIECE;

/// A point in the queue: so many operations, and so many bytes of the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cursor {
    pub operations: u64,
    pub offset: u32,
}

/// Where a batch starts, and all else that shapes it.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub start: Cursor,
    /// How many operations had been queued.
    pub horizon: u64,
    /// About how many bytes it is to take.
    pub budget: u32,
    /// The number of its manifest, if it gets one.
    pub number: u64,
    /// The number after that of the last manifest with the head of a split put.
    pub after_head: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub order: Order,
    pub end: Cursor,
    pub bytes: u32,
    pub is_get: bool,
    pub has_head: bool,
    pub landed: bool,
}

/// Operations that are not done.
#[derive(Default)]
pub(super) struct Queue {
    pub operations: VecDeque<Operation>,
    /// How many came before them.
    pub done: u64,
    manifest: Manifest,
}

impl Queue {
    #[inline]
    pub fn accepted(&self) -> u64 {
        self.done + self.operations.len() as u64
    }

    /// Cuts a batch, queues it on a strand that has room, and gives its position there too.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "both lie in the queue")]
    pub fn launch(&mut self, order: Order, strand: StrandId, wire: &mut impl OriginWire) -> (Batch, u64) {
        let (first, horizon) =
            ((order.start.operations - self.done) as usize, (order.horizon - self.done) as usize);
        let is_get = self.operations[first].kind == Kind::Get;
        let (mut end, mut bytes, mut has_head) = (order.start, 0, false);
        let mut needs = order.after_head;
        self.manifest.clear();
        for operation in self.operations.range(first..horizon.min(first + PARTS)) {
            let (mut transfer, before) = (operation.transfer, end.offset);
            transfer.len -= before;
            transfer.local.offset += u64::from(before);
            transfer.remote.offset += u64::from(before);
            let fits = u64::from(bytes) + u64::from(transfer.len) <= order.budget.into();
            if (operation.kind == Kind::Get) != is_get || !(fits || bytes == 0) {
                break;
            }
            if !fits && cut(transfer.len, order.budget.max(SMALLEST_PIECE)) < transfer.len {
                transfer.len = cut(transfer.len, order.budget.max(SMALLEST_PIECE));
                wire.transfer(strand, is_get, transfer);
                (bytes, end.offset) = (transfer.len, before + transfer.len);
                break;
            }
            match operation.kind {
                Kind::Get | Kind::Put => {}
                Kind::Head => has_head = true,
                _ if !self.manifest.list(operation.add) => break,
                // A signal with no payload of its own may belong to any earlier put.
                Kind::Weak if before == 0 && transfer.len > 0 && !has_head => {}
                Kind::Weak | Kind::Strong => needs = order.number,
            }
            if transfer.len > 0 {
                wire.transfer(strand, is_get, transfer);
            }
            bytes += transfer.len;
            end = Cursor { operations: end.operations + 1, offset: 0 };
        }
        (self.manifest.number, self.manifest.needs) = (order.number, needs);
        let position = wire.seal(strand, (!is_get).then_some(&self.manifest), bytes);
        (Batch { order, end, bytes, is_get, has_head, landed: false }, position)
    }
}
