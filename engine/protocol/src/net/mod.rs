//! NCCL's net messages on a link.
//!
//! The receiver *offers* each group of buffers. The sender matches a message to an offer, and writes it there in
//! one or more *pieces*, each on whichever strand suits. Every piece arrives exactly once, so a buffer is full
//! when the lengths add up.

mod outbox;
mod piece;
mod receiver;
mod sender;

use serde::{Deserialize, Serialize};

pub use piece::{Part, Piece};
pub use receiver::Receiver;
pub use sender::Sender;

use crate::schedule::pace::{LARGEST_PIECE, SMALLEST_PIECE};
use crate::{Outlet, StrandId, Wire};

/// Groups in flight on one link.
pub const GROUPS: usize = 32;
/// Buffers in one group.
pub const GROUP_SIZE: usize = 8;
/// An offer has a key for each port of a fused device, and one for a standby.
pub const KEYS: usize = 9;

/// No piece is longer than this.
pub const LONGEST_PIECE: u32 = LARGEST_PIECE + SMALLEST_PIECE;

/// A caller polls this many times between two rounds of the slow path.
const POLLS_PER_TENDING: u32 = 64;

/// Names a buffer among those in flight: its group's place in the ring, and its place in the group.
pub type BufferId = u8;

#[inline]
#[allow(clippy::cast_possible_truncation, reason = "the remainder is small")]
pub fn slot_of(group: u64) -> usize {
    (group % GROUPS as u64) as usize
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
    /// How many buffers the group has.
    pub count: u8,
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

pub trait SendWire: Outlet {
    /// Reads into `into`, and tells whether this strand has brought the whole group. An offer's `index` is not set,
    /// nor are keys that the receiver does not have.
    fn read_offers(&mut self, strand: StrandId, group: u64, into: &mut [Offer; GROUP_SIZE]) -> bool;

    /// Queues a write on a strand that has room, and gives its position.
    fn write(&mut self, strand: StrandId, write: Write<'_>) -> u64;
}

pub trait ReceiveWire: Wire {
    /// Writes a group's offers to the sender, or says that there is no room.
    fn write_offers(&mut self, strand: StrandId, group: u64, buffers: &[Buffer]) -> bool;

    /// Puts the piece that was just carried at `offset` in `buffer`; it fits. Its arrival follows as an event.
    fn place(&mut self, strand: StrandId, buffer: &Buffer, offset: u32);

    fn keys(&self, region: u32) -> [u32; KEYS];
}
