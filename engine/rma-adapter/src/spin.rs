//! Decides when `test` must make progress itself.
//!
//! NCCL's proxies test each open request once in a pass, between the operations that they start, and call
//! `rmaProgress` once. Progress in those tests would ring a doorbell for every operation. But a caller may also wait
//! in `test` alone, and that shows when a request comes round again. Brent's method finds such a cycle of any length
//! while remembering one request.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use nccl_plugin_api::rma::Request;

/// One thread drives a context, so a load and a store are enough.
#[derive(Default)]
pub(crate) struct SpinWatch {
    /// One more than the watched request; zero for none.
    watched: AtomicU64,
    tests: AtomicU64,
}

impl SpinWatch {
    /// Hears that a request was found unfinished, and tells whether the caller is going round.
    #[inline(always)]
    pub(crate) fn is_repeat(&self, request: Request) -> bool {
        let repeat = self.watched.load(Relaxed) == request + 1;
        let tests = if repeat { 0 } else { self.tests.load(Relaxed) + 1 };
        self.tests.store(tests, Relaxed);
        if tests.is_power_of_two() {
            self.watched.store(request + 1, Relaxed);
        }
        repeat
    }

    /// Hears that a pass has ended.
    #[inline(always)]
    pub(crate) fn forget(&self) {
        self.watched.store(0, Relaxed);
        self.tests.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn passes_that_test_each_request_once_never_repeat() {
        let watch = SpinWatch::default();
        for _ in 0..3 {
            assert!(!(0..1000).any(|request| watch.is_repeat(request)));
            watch.forget();
        }
    }

    #[test]
    fn a_caller_that_only_tests_is_noticed_again_and_again_whatever_it_waits_for() {
        let watch = SpinWatch::default();
        for (first, count) in [(0, 1), (1, 7), (8, 256), (300, 1)] {
            let rounds = (first..first + count).cycle().take(4000);
            let repeats = rounds.filter(|&request| watch.is_repeat(request)).count() as u64;
            assert!(repeats >= 1000 / count, "{repeats} among {count} requests");
        }
    }
}
