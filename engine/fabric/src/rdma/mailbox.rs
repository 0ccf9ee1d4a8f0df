//! The layout of a strand's registered block, and of an offer in it. Both are part of the wire format.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use braid_protocol::net::{GROUP_SIZE, GROUPS, KEYS, Offer, slot_of};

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
/// The ring of offers: written from at the receiver, and into at the sender.
const OFFERS: usize = 8192;
const OFFER_WORDS: usize = 8;
pub const OFFER_BYTES: usize = OFFER_WORDS * 8;
/// One cell for each posted receive, to the end of the block.
pub const FRAMES_IN: usize = OFFERS + GROUPS * GROUP_SIZE * OFFER_BYTES;

#[inline]
pub fn offers_at(group: u64) -> usize {
    OFFERS + slot_of(group) * GROUP_SIZE * OFFER_BYTES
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

/// Verbs does not promise that a write lands whole or in order, so each offer carries 28 bits that vouch for the
/// rest. They sit above its count.
#[inline]
fn seal(words: &[u64; OFFER_WORDS], count: u8) -> u32 {
    let sum = words
        .iter()
        .zip([0, 7, 17, 23, 37, 43, 53, 29])
        .fold(count.into(), |sum: u64, (word, turn)| sum.wrapping_add(word.rotate_left(turn)));
    unpack(sum.wrapping_mul(0x9e37_79b9_7f4a_7c15)).1 & !0xf | u32::from(count)
}

#[inline(always)]
pub fn store_offer(cell: &[AtomicU64; OFFER_WORDS], offer: &Offer) {
    let [a, b, c, d, e, f, g, h, last_key]: [u32; KEYS] = offer.keys;
    let size_and_tag = pack(offer.len, offer.tag.cast_unsigned());
    let mut words = [
        offer.address,
        size_and_tag,
        pack(a, b),
        pack(c, d),
        pack(e, f),
        pack(g, h),
        last_key.into(),
        offer.group,
    ];
    words[6] = pack(last_key, seal(&words, offer.count));
    for (place, word) in cell.iter().zip(words) {
        place.store(word, Ordering::Relaxed);
    }
}

/// Fills `offer` and says so, if the cell holds a whole offer of this group.
#[inline(always)]
pub fn load_offer(cell: &[AtomicU64; OFFER_WORDS], group: u64, index: u8, offer: &mut Offer) -> bool {
    if cell[7].load(Ordering::Relaxed) != group {
        return false;
    }
    fence(Ordering::Acquire);
    let mut words: [u64; OFFER_WORDS] = std::array::from_fn(|index| cell[index].load(Ordering::Relaxed));
    let (last_key, sealed) = unpack(words[6]);
    let count = sealed.to_le_bytes()[0] & 0xf;
    words[6] = last_key.into();
    if seal(&words, count) != sealed || index >= count || usize::from(count) > GROUP_SIZE {
        return false;
    }
    let [(len, tag), (a, b), (c, d), (e, f), (g, h)] = [1, 2, 3, 4, 5].map(|index| unpack(words[index]));
    let keys = [a, b, c, d, e, f, g, h, last_key];
    *offer = Offer { group, index, count, address: words[0], len, tag: tag.cast_signed(), keys };
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offer_is_read_only_once_every_word_has_landed() {
        let cell = |offer| {
            let cell: [AtomicU64; OFFER_WORDS] = Default::default();
            store_offer(&cell, &offer);
            cell
        };
        let old = Offer { group: 1, index: 0, count: 1, address: 0x1000, len: 8, tag: -1, keys: [7; KEYS] };
        let new = Offer { group: 33, address: 0x2000, len: 16, keys: [9; KEYS], ..old };
        for landed in 0..=u8::MAX {
            let (torn, whole) = (cell(old), cell(new));
            for word in (0..OFFER_WORDS).filter(|word| landed & 1 << word != 0) {
                torn[word].store(whole[word].load(Ordering::Relaxed), Ordering::Relaxed);
            }
            let mut read = Offer::default();
            assert_eq!(load_offer(&torn, 33, 0, &mut read), landed == u8::MAX);
            assert_eq!(read, if landed == u8::MAX { new } else { Offer::default() });
        }
    }
}
