//! Turns a send away without the link's lock, for as long as its offer has not landed.
//!
//! NCCL repeats a refused send in every pass of its loop, on every connection that waits.

use std::sync::atomic::{AtomicBool, Ordering};

use braid_ffi::memory::Watched;

/// After so many calls the link is looked after, and every other strand is searched for the offer.
const CALLS: u32 = 512;

#[derive(Default)]
pub(super) struct Gate {
    /// Where the group's number will land.
    word: Watched,
    /// Zero while the gate is open.
    group: u64,
    calls_left: u32,
}

impl Gate {
    #[inline(always)]
    pub fn is_shut(&mut self, stirred: &AtomicBool) -> bool {
        if self.word.get() >= self.group || stirred.load(Ordering::Relaxed) {
            return false;
        }
        self.calls_left -= 1;
        self.calls_left != 0 || self.give_way()
    }

    #[inline(always)]
    fn give_way(&mut self) -> bool {
        self.group = 0;
        false
    }

    /// Call it with the link's lock.
    pub fn shut(&mut self, word: Watched, group: u64, stirred: &AtomicBool) {
        stirred.store(false, Ordering::Relaxed);
        *self = Self { word, group, calls_left: CALLS };
    }

    /// Tells whether it had run out of calls.
    pub fn open(&mut self) -> bool {
        self.group = 0;
        std::mem::replace(&mut self.calls_left, CALLS) == 0
    }
}
