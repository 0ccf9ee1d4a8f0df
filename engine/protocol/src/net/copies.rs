//! The copies that wait at the receiver for their buffers.

use super::{COPIES, LONGEST_COPY, Piece};
use crate::StrandId;
use crate::link::Failure;

#[derive(Clone, Copy, Default)]
pub(super) struct Waiting {
    pub strand: StrandId,
    pub len: u32,
    pub tag: u32,
}

/// By cell. Each is for the next group to be posted that has this cell.
#[derive(Default)]
pub(super) struct Copies {
    cells: [Waiting; COPIES],
    full: u8,
}

#[allow(clippy::cast_possible_truncation, reason = "the remainder is small")]
pub(super) fn cell_of(group: u64) -> usize {
    (group % COPIES as u64) as usize
}

impl Copies {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.full == 0
    }

    /// Keeps a copy, unless its group has been posted. `next` is the first that has not.
    #[inline(never)]
    pub fn keep(&mut self, strand: StrandId, piece: Piece, tag: u32, next: u64) -> Result<(), Failure> {
        if piece.len > LONGEST_COPY {
            return Err(Failure::Protocol("a copy is longer than its cell"));
        }
        if usize::from(piece.buffer.wrapping_sub(next.to_le_bytes()[0])) < COPIES {
            let cell = cell_of(piece.buffer.into());
            self.cells[cell] = Waiting { strand, len: piece.len, tag };
            self.full |= 1 << cell;
        }
        Ok(())
    }

    pub fn take(&mut self, group: u64) -> Option<Waiting> {
        let (cell, full) = (cell_of(group), self.full);
        self.full &= !(1 << cell);
        (full != self.full).then_some(self.cells[cell])
    }

    /// A strand's cells go with it.
    pub fn forget(&mut self, strand: StrandId) {
        for (cell, _) in self.cells.iter().enumerate().filter(|(_, it)| it.strand == strand) {
            self.full &= !(1 << cell);
        }
    }
}
