//! A file's frame: its preamble, and its checksummed blocks.

use crate::codec::Output;
use crate::{Losses, Nanos, Record, VERSION};

pub(crate) const FILE_MAGIC: &[u8; 8] = b"BRAIDREC";
/// The magic and the version.
pub(crate) const PREAMBLE: usize = 12;
/// The block after the preamble has this size, and is rewritten in place, so a full disk can still take it.
pub(crate) const STATUS: usize = 256;
const LONGEST_ERROR: usize = 140;

pub(crate) const MAGIC: &[u8; 4] = b"\xb7BLK";
/// The magic, the checksum of all that follows it, the payload's length, and the block's time.
pub(crate) const HEADER: usize = 20;
/// A reader believes no longer length.
pub(crate) const LONGEST: usize = 1 << 20;
/// A writer ends a block here, so that damage costs little.
const FULL: usize = 32 << 10;

/// Records on their way to a file.
#[derive(Default)]
pub(crate) struct Block {
    bytes: Vec<u8>,
    time: Nanos,
}

impl Block {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= FULL
    }

    /// `now` is any time near the record's, which then take less room.
    pub fn push(&mut self, record: &Record, now: Nanos) {
        if self.is_empty() {
            self.bytes.resize(HEADER, 0);
            self.time = now;
        }
        record.put(&mut Output::new(&mut self.bytes, self.time));
    }

    /// Gives the finished bytes. Clear it before the next record.
    pub fn seal(&mut self) -> &[u8] {
        let length = u32::try_from(self.bytes.len() - HEADER).unwrap_or(u32::MAX);
        self.bytes[..4].copy_from_slice(MAGIC);
        self.bytes[8..12].copy_from_slice(&length.to_le_bytes());
        self.bytes[12..HEADER].copy_from_slice(&self.time.to_le_bytes());
        let checksum = crc32fast::hash(&self.bytes[8..]);
        self.bytes[4..8].copy_from_slice(&checksum.to_le_bytes());
        &self.bytes
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
    }
}

/// The status block. Its padding reads as empty records of kind 0.
pub(crate) fn status(losses: Option<&Losses>) -> Vec<u8> {
    let mut block = Block::default();
    if let Some(mut losses) = losses.cloned() {
        losses.last_error.truncate(losses.last_error.floor_char_boundary(LONGEST_ERROR));
        let time = losses.time;
        block.push(&losses.into(), time);
    }
    block.bytes.resize(STATUS, 0);
    block.seal().to_vec()
}

/// All that comes before a file's first ordinary block.
pub(crate) fn opening() -> Vec<u8> {
    [&FILE_MAGIC[..], &VERSION.to_le_bytes(), &status(None)].concat()
}

/// The length of the block that a header opens, if it can be one.
pub(crate) fn length(header: &[u8; HEADER]) -> Option<usize> {
    let length = u32::from_le_bytes(*header[8..].first_chunk()?) as usize;
    (header.starts_with(MAGIC) && length <= LONGEST).then_some(HEADER + length)
}

/// The time of a whole block, if it is intact.
pub(crate) fn verify(block: &[u8]) -> Option<Nanos> {
    let header = block.first_chunk::<HEADER>()?;
    let intact = length(header)? == block.len() && header[4..8] == crc32fast::hash(&block[8..]).to_le_bytes();
    intact.then_some(Nanos::from_le_bytes(*header.last_chunk()?))
}
