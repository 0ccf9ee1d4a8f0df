//! How a piece describes itself in the 32 bits of a write's immediate data.

use super::BufferId;
use crate::schedule::pace::GRAIN;

const VALUE_BITS: u32 = 22;

/// One write of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub buffer: BufferId,
    pub len: u32,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole,
    /// More of the message lies behind it.
    Inner,
    /// It ends the message, and so tells its length.
    Last {
        offset: u32,
    },
    /// A whole message, sent ahead. In place of a buffer it names the low bits of its group.
    Copy {
        tag: u32,
    },
}

impl Piece {
    /// A copy's tag lies below this.
    pub const TAGS: u32 = 1 << VALUE_BITS;

    #[inline]
    pub fn new(buffer: BufferId, offset: u32, len: u32, total: u32) -> Self {
        let part = match (offset, offset + len == total) {
            (0, true) => Part::Whole,
            (_, true) => Part::Last { offset },
            _ => Part::Inner,
        };
        Self { buffer, len, part }
    }

    /// A last piece or a copy has no room for its length, so its mark must travel in the same write as its bytes.
    #[inline]
    pub fn mark(self) -> u32 {
        let (kind, value) = match self.part {
            Part::Whole => (0, self.len),
            Part::Inner => (1, self.len),
            Part::Last { offset } => (2, offset / GRAIN),
            Part::Copy { tag } => (3, tag),
        };
        u32::from(self.buffer) << 24 | kind << VALUE_BITS | value
    }

    /// `written` is the length of the write that carried the mark.
    #[inline]
    pub fn from_mark(mark: u32, written: u32) -> Self {
        let value = mark & ((1 << VALUE_BITS) - 1);
        let (len, part) = match mark >> VALUE_BITS & 3 {
            0 => (value, Part::Whole),
            1 => (value, Part::Inner),
            2 => (written, Part::Last { offset: value * GRAIN }),
            _ => (written, Part::Copy { tag: value }),
        };
        Self { buffer: mark.to_be_bytes()[0], len, part }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::pace::{LARGEST_PIECE, SMALLEST_PIECE};

    #[test]
    fn the_extremes_of_each_part_survive_the_mark() {
        let (longest, total) = (LARGEST_PIECE + SMALLEST_PIECE - 1, i32::MAX.unsigned_abs());
        let last = total / GRAIN * GRAIN;
        for (offset, len, total) in
            [(0, 0, 0), (0, longest, longest), (512, longest, total), (last, total - last, total)]
        {
            let piece = Piece::new(255, offset, len, total);
            assert_eq!(Piece::from_mark(piece.mark(), len), piece);
        }
        let copy = Piece { buffer: 255, len: 9, part: Part::Copy { tag: Piece::TAGS - 1 } };
        assert_eq!(Piece::from_mark(copy.mark(), 9), copy);
    }
}
