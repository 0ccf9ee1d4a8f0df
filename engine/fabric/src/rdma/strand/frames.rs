//! What is sent into the peer's receives: control frames, and lists.
//!
//! A list holds the marks of the small writes just before it, so that they take one receive and one completion.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use braid_ffi::verbs::Operation;
use braid_protocol::Frame;
use braid_protocol::net::Piece;

use super::{RECEIVE_BATCHES, Strand};
use crate::rdma::mailbox::{self, FRAME_BYTES, FRAMES_OUT_COUNT, IS_FRAME, IS_LIST};

const CELL_WORDS: usize = FRAME_BYTES as usize / 8;
/// Fewer writes than this are cheaper with their own marks.
const SHORTEST_LIST: usize = 3;
/// A list's first message is heard of only after its last, so they must be quick to send.
const MOST_LISTED_BYTES: u32 = 64 << 10;

/// A list's first word is its kind, and each other is a mark.
#[derive(Default)]
pub(super) struct Cells {
    /// The position of the last that was sent from each outgoing cell.
    positions: [u64; FRAMES_OUT_COUNT],
    sent: usize,
    /// The list that has come, and the part of it that is yet to be told.
    list: [u64; CELL_WORDS],
    untold: std::ops::Range<usize>,
}

impl Cells {
    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "a mark has 32 bits")]
    fn listed(&self, index: usize) -> Piece {
        Piece::from_mark(self.list[index % CELL_WORDS] as u32, 0)
    }

    #[inline(always)]
    pub fn next_listed(&mut self) -> Option<Piece> {
        self.untold.next().map(|index| self.listed(index))
    }

    /// Hands over listed pieces until one is refused, and tells whether none was.
    #[inline(always)]
    pub fn take_listed(&mut self, mut take: impl FnMut(Piece) -> bool) -> bool {
        while !self.untold.is_empty() && take(self.listed(self.untold.start)) {
            self.untold.start += 1;
        }
        self.untold.is_empty()
    }
}

impl Strand {
    /// Where the next outgoing cell lies, if the NIC is done with it.
    #[inline(always)]
    fn free_cell(&self) -> Option<usize> {
        let cell = self.cells.sent % FRAMES_OUT_COUNT;
        (self.cells.positions[cell] <= self.activity.acked)
            .then_some(mailbox::FRAMES_OUT + cell * FRAME_BYTES as usize)
    }

    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "it fits a cell")]
    fn send_cell(&mut self, at: usize, len: usize) {
        self.push(Operation::Send, self.own(at, len as u32));
        self.cells.positions[self.cells.sent % FRAMES_OUT_COUNT] = self.activity.posted;
        self.cells.sent += 1;
        self.credits_used += 1;
    }

    pub fn send_frame(&mut self, frame: &Frame) -> bool {
        let Some(at) = self.free_cell().filter(|_| self.free_slots() >= 2 && self.has_credit(0)) else {
            return false;
        };
        let mut bytes = [IS_FRAME; FRAME_BYTES as usize];
        let Ok(len) = postcard::to_slice(frame, &mut bytes[1..]).map(|it| 1 + it.len()) else { return false };
        self.block.write(at, &bytes[..len]);
        self.send_cell(at, len);
        self.ring();
        true
    }

    /// Moves the marks of a chain of small, whole, unsignalled writes into a list, if that pays.
    #[inline(always)]
    pub(super) fn list_marks(&mut self) {
        let count = self.chain.len();
        let pays =
            (SHORTEST_LIST..CELL_WORDS).contains(&count) && self.unsignalled_bytes <= MOST_LISTED_BYTES;
        let Some(at) = self.free_cell().filter(|_| pays && self.chain.room() > 0) else { return };
        let cell = self.block.array::<CELL_WORDS>(at);
        cell[0].store(IS_LIST.into(), Ordering::Relaxed);
        self.chain.unmark(|index, mark| cell[(1 + index) % CELL_WORDS].store(mark.into(), Ordering::Relaxed));
        self.credits_used -= count as u64;
        self.send_cell(at, 8 * (1 + count));
    }

    /// Where the oldest posted receive lies.
    #[inline(always)]
    fn incoming_cell(&self) -> usize {
        let cell = usize::try_from(self.receives_used % (self.batch * RECEIVE_BATCHES as u64)).unwrap_or(0);
        mailbox::FRAMES_IN + cell * FRAME_BYTES as usize
    }

    /// Keeps what has come in that receive, if it is a list.
    #[inline(never)]
    pub(super) fn take_list(&mut self, len: u32) -> bool {
        let (words, count) =
            (self.block.array::<CELL_WORDS>(self.incoming_cell()), CELL_WORDS.min(len as usize / 8));
        let is_list = words[0].load(Ordering::Relaxed) == IS_LIST.into();
        if is_list {
            self.cells
                .list
                .iter_mut()
                .zip(words)
                .for_each(|(kept, word)| *kept = word.load(Ordering::Relaxed));
            self.cells.untold = 1..count;
        }
        is_list
    }

    #[cold]
    pub(super) fn take_frame(&mut self, len: u32, frames: &mut VecDeque<Frame>) {
        let (at, len) = (self.incoming_cell(), len.min(FRAME_BYTES) as usize);
        let mut bytes = [0; FRAME_BYTES as usize];
        self.block.read(at, &mut bytes[..len]);
        match bytes[..len].split_first().map(|(&kind, rest)| (kind, postcard::from_bytes(rest))) {
            Some((IS_FRAME, Ok(frame))) => frames.push_back(frame),
            _ => self.failed_call(&"the peer sent a control frame that cannot be read"),
        }
    }
}
