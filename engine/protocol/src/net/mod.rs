//! NCCL's net messages on a link.
//!
//! The receiver *offers* each group of buffers. The sender matches a message to an offer, and writes it there in
//! one or more *pieces*, each on whichever strand suits. Every piece arrives exactly once, so a buffer is full
//! when the lengths add up.
//!
//! A small message that finds no offer sends a *copy* ahead. If that is there when its buffer is posted, the receiver
//! takes it, and its offer is a *receipt*. Otherwise the message is written as usual, so a lost copy costs nothing.

mod copies;
mod early;
mod inbox;
mod outbox;
mod piece;
mod receiver;
mod run;
mod sender;

use serde::{Deserialize, Serialize};

pub use piece::{Part, Piece};
pub use receiver::{Filled, Receiver};
pub use sender::{SendId, Sender};

use crate::schedule::pace::{LARGEST_PIECE, SMALLEST_PIECE, WORTH_TIMING};
use crate::{Outlet, StrandId, Wire};

/// Groups in flight on one link.
pub const GROUPS: usize = 32;
/// Buffers in one group.
pub const GROUP_SIZE: usize = 8;
/// An offer has a key for each port of a fused device, and one for a standby.
pub const KEYS: usize = 9;

/// Copies that may be ahead of their buffers. Each has a cell at the receiver.
pub const COPIES: usize = 8;
pub const LONGEST_COPY: u32 = 4 << 10;

/// A message this long is timed, and gets a doorbell of its own.
pub const LARGE: u32 = WORTH_TIMING;
/// No piece is longer than this.
pub const LONGEST_PIECE: u32 = LARGEST_PIECE + SMALLEST_PIECE;

/// The quick forms run only on this strand, whose place so costs them nothing to find.
const FIRST: StrandId = 0;

/// A caller polls this many times between two rounds of the slow path.
const POLLS_PER_TENDING: u32 = 64;

/// Names a buffer among those in flight: its group's place in the ring, and its place in the group.
pub type BufferId = u8;

#[inline]
#[allow(clippy::cast_possible_truncation, reason = "the remainder is small")]
pub fn slot_of(group: u64) -> usize {
    (group % GROUPS as u64) as usize
}

#[inline(always)]
#[allow(clippy::cast_possible_truncation, reason = "32 slots of 8 buffers")]
fn buffer_id(slot: usize, index: usize) -> BufferId {
    (slot * GROUP_SIZE + index) as BufferId
}

/// Local memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
    pub tag: i32,
    /// The wire's name for its registration.
    pub region: u32,
}

/// One buffer of a group, as the sender learns of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub group: u64,
    pub index: u8,
    /// How many buffers the group has. A receipt has none.
    pub count: u8,
    /// Whether the CPU can fill it, so that copies are worth sending.
    pub takes_copies: bool,
    pub address: u64,
    pub len: u32,
    pub tag: i32,
    pub keys: [u32; KEYS],
}

/// A piece, with where it comes from and goes.
#[derive(Clone, Copy, Debug)]
pub struct Write<'a> {
    pub piece: Piece,
    pub offset: u32,
    /// The whole message.
    pub source: Buffer,
    pub target: &'a Offer,
}

/// The offer of a group that has one buffer.
pub struct LoneOffer {
    pub address: u64,
    /// The one for the strand that brought it.
    pub key: u32,
    pub len: u32,
    pub tag: i32,
    pub takes_copies: bool,
}

/// The first strand, while it is live and is not the socket, for sends that need nothing else.
pub trait SendLane {
    /// How many calls of [`write`](Self::write) it can take.
    fn room(&mut self) -> u64;

    fn offer(&self, group: u64) -> Option<LoneOffer>;

    /// Queues a whole message and gives its position, unless it is empty or not small.
    fn write(&mut self, id: BufferId, source: Buffer, offer: &LoneOffer) -> Option<u64>;

    /// The same for any message that is one piece. It takes the room of two.
    fn write_large(&mut self, id: BufferId, source: Buffer, offer: &LoneOffer) -> u64;

    fn ring(&mut self);

    /// Whether it has no completion. Any that it finds is kept.
    fn is_quiet(&mut self) -> bool;

    /// Takes in the acknowledgements that were found, up to any other event. Gives the last position that has been
    /// acknowledged, and whether nothing is left for [`Wire::poll`].
    fn take_acknowledgements(&mut self) -> (u64, bool);
}

/// A live strand that is not the socket, for receives.
pub trait ReceiveLane {
    fn has_room(&self) -> bool;

    /// Writes a group's offers to the sender, or the `receipt` for its one buffer.
    fn write_offers(&mut self, group: u64, buffers: &[Buffer], receipt: bool);

    fn is_quiet(&mut self) -> bool;

    /// Takes in the completions that were found, and shows `land` the buffer and length of each whole message. It
    /// stops at any other event or if `land` refuses, and tells whether nothing is left for [`Wire::poll`].
    fn take_messages(&mut self, land: impl FnMut(BufferId, u32) -> bool) -> bool;
}

pub trait SendWire: Outlet {
    fn send_lane(&mut self) -> Option<impl SendLane>;

    /// Reads into `into`, and tells whether this strand has brought the whole group. An offer's `index` is not set,
    /// nor are keys that the receiver does not have.
    fn read_offers(&mut self, strand: StrandId, group: u64, into: &mut [Offer; GROUP_SIZE]) -> bool;

    /// Queues a write on a strand that has room, and gives its position.
    fn write(&mut self, strand: StrandId, write: Write<'_>) -> u64;

    /// The same for a copy, on a strand that is not the socket. It goes to the cell `piece.buffer % COPIES`.
    fn write_copy(&mut self, strand: StrandId, piece: Piece, source: Buffer) -> u64;
}

pub trait ReceiveWire: Wire {
    fn receive_lane(&mut self, strand: StrandId) -> Option<impl ReceiveLane>;

    /// Fills the start of a buffer from a strand's cell, or says that the CPU cannot.
    fn take_copy(&mut self, strand: StrandId, cell: usize, len: u32, buffer: &Buffer) -> bool;

    /// Puts the piece that was just carried at `offset` in `buffer`; it fits. Its arrival follows as an event.
    fn place(&mut self, strand: StrandId, buffer: &Buffer, offset: u32);

    fn keys(&self, region: u32) -> [u32; KEYS];
}
