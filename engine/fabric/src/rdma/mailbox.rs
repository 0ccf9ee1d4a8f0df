//! The layout of a strand's registered block, and of an offer in it. Both are part of the wire format.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use braid_protocol::net::{
    Buffer, COPIES, GROUP_SIZE, GROUPS, KEYS, LONGEST_COPY, LoneOffer, Offer, slot_of,
};
use braid_protocol::rma::Manifest;

/// The peer writes here how many receives it has posted in all.
pub const CREDIT: usize = 0;
/// Our own such count, on its way out.
pub const CREDIT_OUT: usize = 64;
/// Control frames and lists on their way out. The first byte tells which.
pub const FRAMES_OUT: usize = 128;
pub const FRAMES_OUT_COUNT: usize = 16;
pub const FRAME_BYTES: u32 = 128;
pub const IS_FRAME: u8 = 0;
pub const IS_LIST: u8 = 1;
/// What probes read and write.
pub const SCRATCH: usize = 4096;
/// The ring of offers: written from at the receiver, and into at the sender. Or that of manifests, the other way.
const OFFERS: usize = 8192;
type Cell = [AtomicU64; 8];
pub const OFFER_BYTES: usize = size_of::<Cell>();
/// One cell for each posted receive. A block that takes copies ends with their cells.
pub const FRAMES_IN: usize = OFFERS + GROUPS * GROUP_SIZE * OFFER_BYTES;

#[inline]
pub fn offers_at(group: u64) -> usize {
    OFFERS + slot_of(group) * GROUP_SIZE * OFFER_BYTES
}

/// The word of an offer that names its group.
pub const GROUP_AT: usize = 24;

pub const COPY_CELLS_BYTES: usize = COPIES * LONGEST_COPY as usize;

/// Where a copy goes, in a block with so many receives.
pub fn copy_at(receives: u32, cell: usize) -> usize {
    FRAMES_IN + receives as usize * FRAME_BYTES as usize + cell % COPIES * LONGEST_COPY as usize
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
// four words of other keys. The seal's low byte has the group's size and these flags.
pub const WIDE: u8 = 0x10;
pub const TAKES_COPIES: u8 = 0x20;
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

/// Stores one of a group's buffers, with only its first key unless it is wide. `flags` has the group's size too.
#[inline(always)]
pub fn store_offer(cell: &Cell, group: u64, buffer: &Buffer, keys: &[u32; KEYS], flags: u8) {
    let size_and_tag = pack(buffer.len, buffer.tag.cast_unsigned());
    let mut sum = size_and_tag.wrapping_add(group).wrapping_add(keys[0].into());
    if flags & WIDE != 0 {
        for (place, &[low, high]) in cell[4..].iter().zip(keys[1..].as_chunks().0) {
            place.store(pack(low, high), Ordering::Relaxed);
            sum = sum.wrapping_add(pack(low, high));
        }
    }
    let sealed = seal(buffer.address, sum, flags);
    cell[0].store(buffer.address, Ordering::Relaxed);
    cell[1].store(size_and_tag, Ordering::Relaxed);
    cell[2].store(pack(keys[0], sealed), Ordering::Relaxed);
    cell[GROUP_AT / 8].store(group, Ordering::Relaxed);
}

/// Reads a cell with its first key, if it is the whole offer of this group and that has one buffer.
#[inline(always)]
pub fn load_lone_offer(cell: &Cell, group: u64) -> Option<LoneOffer> {
    if cell[GROUP_AT / 8].load(Ordering::Relaxed) != group {
        return None;
    }
    fence(Ordering::Acquire);
    let (address, size_and_tag) = (cell[0].load(Ordering::Relaxed), cell[1].load(Ordering::Relaxed));
    let ((len, tag), (key, sealed)) = (unpack(size_and_tag), unpack(cell[2].load(Ordering::Relaxed)));
    let (flags, mut sum) =
        (sealed.to_le_bytes()[0], size_and_tag.wrapping_add(group).wrapping_add(key.into()));
    if flags & !TAKES_COPIES != 1 {
        (flags & !TAKES_COPIES == 1 | WIDE).then_some(())?;
        sum = cell[4..].iter().fold(sum, |sum, word| sum.wrapping_add(word.load(Ordering::Relaxed)));
    }
    let takes_copies = flags & TAKES_COPIES != 0;
    (seal(address, sum, 0) >> 8 == sealed >> 8).then_some(LoneOffer {
        address,
        key,
        len,
        tag: tag.cast_signed(),
        takes_copies,
    })
}

/// Reads a cell into `offer`, and tells whether that now is a whole offer of this group.
#[inline(always)]
pub fn load_offer(cell: &Cell, group: u64, offer: &mut Offer) -> bool {
    if cell[GROUP_AT / 8].load(Ordering::Relaxed) != group {
        return false;
    }
    fence(Ordering::Acquire);
    let (address, size_and_tag) = (cell[0].load(Ordering::Relaxed), cell[1].load(Ordering::Relaxed));
    let ((len, tag), (key, sealed)) = (unpack(size_and_tag), unpack(cell[2].load(Ordering::Relaxed)));
    let flags = sealed.to_le_bytes()[0];
    (offer.address, offer.len, offer.tag, offer.keys[0]) = (address, len, tag.cast_signed(), key);
    (offer.group, offer.count, offer.takes_copies) = (group, flags % WIDE, flags & TAKES_COPIES != 0);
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
                    group,
                    &Buffer { address, len, tag: -1, region: 0 },
                    &[key; KEYS],
                    if wide { 1 | WIDE } else { 1 },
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
                assert_eq!(
                    load_lone_offer(&torn, 33).map(|it| (it.address, it.key)),
                    (landed == all).then_some((0x1000, 9))
                );
                if landed == all {
                    assert_eq!((read.address, read.len, read.tag, read.count), (0x1000, 0x2000, -1, 1));
                    assert!(read.keys[..if wide { KEYS } else { 1 }].iter().all(|&key| key == 9));
                }
            }
        }
    }
}
