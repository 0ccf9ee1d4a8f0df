//! How many progress threads there are, and what they cost when idle.

use std::time::{Duration, Instant};
use std::{fs, thread};

use braid_host::gin::Config;
use braid_suites::gin::{self, SMALL, exchange, progress_threads};

#[test]
fn device_communicators_share_the_threads_that_are_set_and_the_last_ends_them() {
    gin::process("tcp").env("BRAID_GIN_THREADS", "3").run((), |(), _| {
        let loaded = gin::load();
        let ranks = loaded.ranks(2);
        let ends_with = |count| {
            braid_host::wait("threads", || Ok((progress_threads().len() == count).then_some(()))).unwrap()
        };
        assert!(progress_threads().is_empty());
        let mut few = loaded.kernels(&ranks, SMALL);
        assert_eq!(progress_threads().len(), 2 * 2);
        let mut many = loaded.kernels(&ranks, Config { n_contexts: 10, ..SMALL });
        assert_eq!(progress_threads().len(), 2 * 3);
        exchange(&ranks, &mut many);
        drop(many);
        ends_with(2 * 2);
        exchange(&ranks, &mut few);
        drop(few);
        ends_with(0);
    });
}

fn naps(thread: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

#[test]
fn f29_idle_threads_sleep_and_wake_for_the_next_burst() {
    crate::on_both_transports(|(), _| {
        let loaded = gin::load();
        let ranks = loaded.ranks(2);
        let mut kernels = loaded.kernels(&ranks, Config { n_contexts: 129, ..SMALL });
        thread::sleep(Duration::from_millis(300));
        let (thread, start) = (progress_threads()[0], Instant::now());
        let before = (gin::time_run(thread), naps(thread));
        thread::sleep(Duration::from_secs(2));
        let (awake, naps) = (gin::time_run(thread) - before.0, naps(thread) - before.1);
        assert!(awake < start.elapsed() / 5 && naps > 20, "it ran for {awake:?}, and slept {naps} times");
        kernels.iter_mut().for_each(|kernel| assert!(!kernel.contexts.has_failed().unwrap()));
        exchange(&ranks, &mut kernels);
    });
}
