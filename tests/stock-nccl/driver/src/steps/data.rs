//! The data that ranks send, and its check. It differs by sender, round and place.

use std::ffi::c_int;

use anyhow::{Result, bail};

use crate::library::Buffer;

/// Above this, a sum of [`addend`]s would no longer be exact in a float.
pub const MOST_RANKS: usize = 32;
/// How much of a buffer beyond a transfer is checked for stray writes.
pub const GUARD_BYTES: usize = 4096;
pub const BLANK: u32 = 0xa5a5_a5a5;

pub fn word(sender: c_int, round: u32, index: u32) -> u32 {
    let mixed = (index ^ round.rotate_right(10) ^ sender.cast_unsigned() << 16).wrapping_mul(0x9e37_79b1);
    mixed ^ mixed >> 15
}

/// A whole number from 1 to 2^14, times `weight`, as the bits of a float.
pub fn addend(weight: c_int, round: u32, index: u32) -> u32 {
    ((((word(0, round, index) >> 18) + 1) * weight.cast_unsigned()) as f32).to_bits()
}

/// Writes at least `bytes`.
pub fn fill(buffer: &mut Buffer, bytes: usize, word_at: impl Fn(u32) -> u32) -> Result<()> {
    for (word, index) in buffer.words()?[..bytes.div_ceil(4)].iter_mut().zip(0..) {
        *word = word_at(index);
    }
    Ok(())
}

/// Readies a buffer to receive `bytes`.
pub fn blank(buffer: &mut Buffer, bytes: usize) -> Result<()> {
    fill(buffer, bytes + GUARD_BYTES, |_| BLANK)
}

/// Fails unless exactly `bytes` arrived, all as expected.
pub fn check(buffer: &mut Buffer, bytes: usize, word_at: impl Fn(u32) -> u32) -> Result<()> {
    for (&found, index) in buffer.words()?[..(bytes + GUARD_BYTES) / 4].iter().zip(0..) {
        let offset = index as usize * 4;
        let expected = match bytes.saturating_sub(offset) {
            0 => BLANK,
            sent @ 1..4 => BLANK & u32::MAX << (8 * sent) | word_at(index) & !(u32::MAX << (8 * sent)),
            _ => word_at(index),
        };
        if found != expected {
            bail!("wrong data at byte {offset} of {bytes}: {found:#010x} instead of {expected:#010x}");
        }
    }
    Ok(())
}

/// Fails unless each of `words` is as expected.
pub fn check_words(words: &[u32], word_at: impl Fn(u32) -> u32) -> Result<()> {
    match words.iter().zip(0..).find(|&(&found, index)| found != word_at(index)) {
        Some((found, index)) => {
            bail!("wrong data at byte {}: {found:#010x} instead of {:#010x}", 4 * index, word_at(index))
        }
        None => Ok(()),
    }
}
