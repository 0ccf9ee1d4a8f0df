//! Cuts a batch from the queue of operations.
//!
//! The same start and limits give the same batch, so one that a fence returns is simply cut again.

use super::{Add, Kind, Manifest, Operation, OriginWire, PARTS};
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
    /// Those before `first` are done, and wait to be removed together.
    operations: Vec<Operation>,
    first: usize,
    /// How many have ever been done.
    pub done: u64,
    manifest: Manifest,
}

impl Queue {
    #[inline]
    pub fn unfinished(&self) -> &[Operation] {
        &self.operations[self.first..]
    }

    #[inline]
    pub fn accepted(&self) -> u64 {
        self.done + (self.operations.len() - self.first) as u64
    }

    /// Takes every operation out of `more`.
    #[inline]
    pub fn append(&mut self, more: &mut Vec<Operation>) {
        if self.operations.is_empty() {
            std::mem::swap(&mut self.operations, more);
        } else {
            self.operations.append(more);
        }
    }

    #[inline]
    #[allow(clippy::cast_possible_truncation, reason = "they lie in the queue")]
    pub fn finish_up_to(&mut self, done: u64) {
        (self.first, self.done) = (self.first + (done - self.done) as usize, done);
        if 2 * self.first >= self.operations.len() {
            self.operations.drain(..std::mem::take(&mut self.first));
        }
    }

    /// Cuts a batch, queues it on a strand that has room, and gives its position there too.
    ///
    /// It is a piece of one operation, or else as many whole ones as fit.
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "both lie in the queue")]
    pub fn launch(&mut self, order: Order, strand: StrandId, wire: &mut impl OriginWire) -> (Batch, u64) {
        let index = |count: u64| self.first + (count - self.done) as usize;
        let (first, before) = (index(order.start.operations), order.start.offset);
        let (mut operations, piece) =
            (&self.operations[first..index(order.horizon).min(first + PARTS)], &mut [self.operations[first]]);
        let (is_get, mut budget, mut end) = (piece[0].kind == Kind::Get, order.budget, Cursor::default());
        if before > 0 || piece[0].transfer.len > budget {
            end.offset = cut_piece(&mut piece[0], before, budget);
            (operations, budget) = (piece, u32::MAX);
        }

        let (mut room, mut has_head, mut waits) = (budget, false, false);
        self.manifest.clear();
        let mut rest = operations;
        while let [operation, later @ ..] = rest
            && let Some(left) = room.checked_sub(operation.transfer.len)
            && (operation.kind == Kind::Get) == is_get
        {
            let is_signalled = matches!(operation.kind, Kind::Weak | Kind::Strong);
            if is_signalled && !self.manifest.list(operation.add) {
                break;
            }
            (room, rest) = (left, later);
            has_head |= operation.kind == Kind::Head;
            if is_signalled {
                // A signal with no payload of its own may belong to any earlier put.
                waits |=
                    operation.kind == Kind::Strong || before > 0 || operation.transfer.len == 0 || has_head;
                self.manifest.list(take_alike(operation, &mut rest, &mut room));
            }
        }
        let operations = &operations[..operations.len() - rest.len()];
        end.operations = order.start.operations + if end.offset == 0 { operations.len() as u64 } else { 0 };

        wire.transfer(strand, is_get, operations);
        (self.manifest.number, self.manifest.needs) =
            (order.number, if waits { order.number } else { order.after_head });
        let position = wire.seal(strand, (!is_get).then_some(&self.manifest), budget - room);
        (Batch { order, end, bytes: budget - room, is_get, has_head, landed: false }, position)
    }
}

/// Takes the puts that follow with the same signal and a payload that fits, and gives their adds as one.
#[inline(always)]
fn take_alike(model: &Operation, rest: &mut &[Operation], room: &mut u32) -> Add {
    let mut sum = Add::new(model.add.place(), 0);
    while let [next, later @ ..] = *rest
        && next.kind == model.kind
        && (1..=*room).contains(&next.transfer.len)
        && sum.absorb(next.add)
    {
        (*room, *rest) = (*room - next.transfer.len, later);
    }
    sum
}

/// Makes an operation into its piece that follows `before` bytes. Gives where that ends, unless it is the last.
#[inline(never)]
fn cut_piece(operation: &mut Operation, before: u32, budget: u32) -> u32 {
    let transfer = &mut operation.transfer;
    let rest = transfer.len - before;
    transfer.local.offset += u64::from(before);
    transfer.remote.offset += u64::from(before);
    transfer.len = cut(rest, budget.max(SMALLEST_PIECE));
    if transfer.len == rest {
        return 0;
    }
    if operation.kind != Kind::Get {
        operation.kind = Kind::Put;
    }
    before + transfer.len
}
