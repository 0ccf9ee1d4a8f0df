//! The layout of a strand's registered block, and of an offer in it. Both are part of the wire format.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use braid_protocol::net::{Buffer, GROUP_SIZE, GROUPS, KEYS, Offer, slot_of};
use braid_protocol::rma::Manifest;

/// The peer writes here how many receives it has posted in all.
pub const CREDIT: usize = 0;
/// Our own such count, on its way out.
pub const CREDIT_OUT: usize = 64;
/// Control frames on their way out.
pub const FRAMES_OUT: usize = 128;
pub const FRAMES_OUT_COUNT: usize = 16;
pub const FRAME_BYTES: u32 = 128;
/// What probes read and write.
pub const SCRATCH: usize = 4096;
/// The ring of offers: written from at the receiver, and into at the sender. Or that of manifests, the other way.
const OFFERS: usize = 8192;
type Cell = [AtomicU64; 8];
pub const OFFER_BYTES: usize = size_of::<Cell>();
/// One cell for each posted receive, to the end of the block.
pub const FRAMES_IN: usize = OFFERS + GROUPS * GROUP_SIZE * OFFER_BYTES;

#[inline]
pub fn offers_at(group: u64) -> usize {
    OFFERS + slot_of(group) * GROUP_SIZE * OFFER_BYTES
}

pub const MANIFESTS: u32 = 128;
const MANIFEST_BYTES: usize = Manifest::WORDS * 8;
const _: () = assert!(OFFERS + MANIFESTS as usize * MANIFEST_BYTES <= FRAMES_IN);

/// Where a strand's manifest goes, after so many others.
#[inline]
pub fn manifest_at(earlier: u32) -> usize {
    OFFERS + (earlier % MANIFESTS) as usize * MANIFEST_BYTES
}

#[inline]
fn pack(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline]
#[allow(clippy::cast_possible_truncation, reason = "takes the halves")]
fn unpack(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

// An offer's words are its address, its length and tag, its first key and seal, and its group. A *wide* one adds
// four words of other keys. The seal's low byte has the group's size and that flag.
const WIDE: u8 = 0x10;
/// How much of a cell is written when a group has one narrow offer.
pub const NARROW_BYTES: u32 = 32;

/// Verbs does not promise that a write lands whole or in order, so 24 bits of the seal vouch for the rest.
#[inline(always)]
fn seal(address: u64, sum_of_rest: u64, flags: u8) -> u32 {
    const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
    // Addresses and lengths change by like amounts, which must not cancel.
    let mixed = address.wrapping_mul(MIXER).wrapping_add(sum_of_rest).wrapping_mul(MIXER);
    unpack(mixed).1 & !0xff | u32::from(flags)
}

/// Stores one of a group's `count` buffers, with only its first key unless `wide`.
#[inline(always)]
pub fn store_offer(cell: &Cell, (group, count): (u64, u8), buffer: &Buffer, keys: &[u32; KEYS], wide: bool) {
    let size_and_tag = pack(buffer.len, buffer.tag.cast_unsigned());
    let mut sum = size_and_tag.wrapping_add(group).wrapping_add(keys[0].into());
    if wide {
        for (place, &[low, high]) in cell[4..].iter().zip(keys[1..].as_chunks().0) {
            place.store(pack(low, high), Ordering::Relaxed);
            sum = sum.wrapping_add(pack(low, high));
        }
    }
    let sealed = seal(buffer.address, sum, if wide { count | WIDE } else { count });
    cell[0].store(buffer.address, Ordering::Relaxed);
    cell[1].store(size_and_tag, Ordering::Relaxed);
    cell[2].store(pack(keys[0], sealed), Ordering::Relaxed);
    cell[3].store(group, Ordering::Relaxed);
}

/// Reads a cell into `offer`, and tells whether that now is a whole offer of this group.
#[inline(always)]
pub fn load_offer(cell: &Cell, group: u64, offer: &mut Offer) -> bool {
    if cell[3].load(Ordering::Relaxed) != group {
        return false;
    }
    fence(Ordering::Acquire);
    let (address, size_and_tag) = (cell[0].load(Ordering::Relaxed), cell[1].load(Ordering::Relaxed));
    let ((len, tag), (key, sealed)) = (unpack(size_and_tag), unpack(cell[2].load(Ordering::Relaxed)));
    let flags = sealed.to_le_bytes()[0];
    (offer.address, offer.len, offer.tag, offer.keys[0]) = (address, len, tag.cast_signed(), key);
    (offer.group, offer.count) = (group, flags & !WIDE);
    let mut sum = size_and_tag.wrapping_add(group).wrapping_add(key.into());
    if flags & WIDE != 0 {
        for (word, pair) in cell[4..].iter().zip(offer.keys[1..].as_chunks_mut().0) {
            let word = word.load(Ordering::Relaxed);
            (*pair, sum) = (<[u32; 2]>::from(unpack(word)), sum.wrapping_add(word));
        }
    }
    seal(address, sum, flags) == sealed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_is_read_only_once_every_word_has_landed() {
        for (wide, all) in [(true, 0xff), (false, 0x0f)] {
            let cell = |group, address, len, key| {
                let cell = Cell::default();
                store_offer(
                    &cell,
                    (group, 1),
                    &Buffer { address, len, tag: -1, region: 0 },
                    &[key; KEYS],
                    wide,
                );
                cell
            };
            for landed in 0..=all {
                let (torn, whole) = (cell(1, 0x2000, 0x1000, 7), cell(33, 0x1000, 0x2000, 9));
                for word in (0..8).filter(|word| landed & 1_u8 << word != 0) {
                    torn[word].store(whole[word].load(Ordering::Relaxed), Ordering::Relaxed);
                }
                let mut read = Offer::default();
                assert_eq!(load_offer(&torn, 33, &mut read), landed == all);
                if landed == all {
                    assert_eq!((read.address, read.len, read.tag, read.count), (0x1000, 0x2000, -1, 1));
                    assert!(read.keys[..if wide { KEYS } else { 1 }].iter().all(|&key| key == 9));
                }
            }
        }
    }
}
