//! What a background thread needs of its process, and the cheapest clock.

/// Calls `hook` when the process exits in good order. A forked child inherits it.
///
/// The library must never be unloaded, or else `hook` runs then.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: any function may be registered.
    unsafe { libc::atexit(hook) };
}

/// Leaves all signals to the application's threads. A write past the file size limit then fails, and kills nobody.
pub fn block_signals() {
    // SAFETY: the set is filled before it is used.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
    }
}

/// Starts to bring a value into the cache.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of::<T>()).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_ET0, _mm_prefetch};
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_ET0>(std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset)) };
    }
    let _ = value;
}

/// `CLOCK_MONOTONIC`, in nanoseconds.
pub fn monotonic() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec.cast_unsigned() * 1_000_000_000 + now.tv_nsec.cast_unsigned()
}

/// A steady count of unknown rate: the processor's own where the kernel trusts it, and else [`monotonic`].
#[derive(Clone, Copy)]
pub struct Ticker {
    processor: bool,
}

impl Ticker {
    pub fn choose() -> Self {
        // The kernel takes a counter off this list once it finds it unsteady, or different between processors.
        let sources =
            std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/available_clocksource");
        let listed = sources.is_ok_and(|sources| sources.split_whitespace().any(|name| name == "tsc"));
        Self { processor: cfg!(target_arch = "x86_64") && listed }
    }

    #[inline(always)]
    pub fn now(self) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if self.processor {
            // SAFETY: every x86-64 processor has the instruction.
            return unsafe { std::arch::x86_64::_rdtsc() };
        }
        let _ = self.processor;
        monotonic()
    }
}
