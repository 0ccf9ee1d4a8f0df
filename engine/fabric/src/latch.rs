//! The lock of the data path, which is nearly always free and held only briefly.
//!
//! Releasing it is one plain store. The price is that nobody is woken: a waiter spins, and then naps.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::lock_api::{GuardNoSend, Mutex, MutexGuard, RawMutex};

const SPINS: u32 = 200;
pub(crate) const NAP: Duration = Duration::from_micros(20);

pub(crate) type Latch<T> = Mutex<RawLatch, T>;
pub(crate) type LatchGuard<'a, T> = MutexGuard<'a, RawLatch, T>;

pub(crate) struct RawLatch(AtomicBool);

// SAFETY: only the swap that finds it free takes it, and that synchronises with the store that freed it.
unsafe impl RawMutex for RawLatch {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Ordering::Acquire)
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.0.store(false, Ordering::Release);
    }
}

impl RawLatch {
    #[cold]
    #[inline(never)]
    fn wait(&self) {
        let catch_a_gap = |_| {
            std::hint::spin_loop();
            !self.0.load(Ordering::Relaxed) && self.try_lock()
        };
        while !(0..SPINS).any(catch_a_gap) {
            std::thread::sleep(NAP);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_never_rest_lose_no_update() {
        let count = Latch::new(0_u64);
        let add = || (0..200_000).for_each(|_| *std::hint::black_box(&mut *count.lock()) += 1);
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(add)));
        assert_eq!(count.into_inner(), 800_000);
    }
}
