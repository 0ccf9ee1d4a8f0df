//! Descriptors that a faulty kernel might write.

use std::sync::atomic::Ordering::Relaxed;

use braid_host::Buffer;
use braid_host::gin::Config;
use braid_host::one_sided::Window;
use braid_suites::gin::{self, Descriptor, SMALL, WINDOW_BYTES};

use crate::on_both_transports;

/// Each with what its error must say.
fn bad_descriptors(window: &Window, stale: u64) -> Vec<(Descriptor, &'static str)> {
    let put = Descriptor::put(window, 0, 0, 8);
    let past_the_end = Descriptor::put(window, 0, WINDOW_BYTES - 4, 8);
    let source_past_the_end = Descriptor::put(window, WINDOW_BYTES - 4, 0, 8);
    vec![
        (put.operation(0), "0x0 is not an operation"),
        (put.operation(1 | 64), "0x41 is not an operation"),
        (put.or(0, 1 << 1), "it has version 3"),
        (put.signal(4), "signal 4, and a context has 4"),
        (put.counter(2), "counter 2, and a context has 2"),
        (Descriptor::put(window, 0, 0, 9).operation(1 | 2), "9 bytes"),
        (Descriptor::put(window, 0, 0, 1 << 40), "1099511627776 bytes"),
        (past_the_end, "window"),
        (source_past_the_end, "window"),
        (past_the_end.operation(64), "window"),
        (source_past_the_end.operation(64), "window"),
        (put.word(3, u64::MAX), "window"),
        (put.word(4, 0), "window"),
        (put.word(4, stale << 1), "window"),
        (put.or(2, 1 << 40), "window"),
        (Descriptor::put(window, WINDOW_BYTES, 0, 0).operation(32 | 8), "window"),
        (Descriptor::put(window, 4, 0, 0).operation(32 | 8), "signal"),
    ]
}

#[test]
fn a_bad_descriptor_is_an_error_that_names_it_and_moves_no_byte() {
    on_both_transports(|(), _| {
        let loaded = gin::load();
        let ranks = loaded.ranks(2);
        let register = |rank: &gin::Rank| rank.team.register(&Buffer::host(4096).unwrap(), 0).unwrap();
        let stale = loaded.together(&ranks, register)[0].device_handle() as u64;
        ranks[0].window.buffer().fill(0, WINDOW_BYTES, 1);
        for (descriptor, why) in bad_descriptors(&ranks[0].window, stale) {
            let (mut kernels, logged) = (loaded.kernels(&ranks, SMALL), loaded.log().len());
            let signal = |rank: usize| Descriptor::put(&ranks[rank].window, 0, 0, 0).signal(1).counter(1);
            kernels[0].post(1, 1, signal(0));
            kernels[1].await_signal(1, 1, 1);
            kernels[0].flush(1, 1);
            assert!(!kernels[0].contexts.has_failed().unwrap());
            kernels[0].post(1, 1, descriptor);
            kernels[0].await_failure();
            kernels[1].post(0, 0, signal(1));
            kernels[0].await_signal(0, 1, 1);
            assert_eq!((kernels[0].unfinished(1, 1), kernels[0].counter(1, 1)), (1, 1));
            let log = loaded.log().split_off(logged);
            let names_it =
                |line: &str| line.contains("context 1, from rank 0 to rank 1") && line.contains(why);
            assert!(log.lines().any(names_it), "{descriptor:x?} did not give `{why}`");
        }
        ranks[0].window.buffer().check(0, WINDOW_BYTES, 1).unwrap();
        assert!(ranks[1].window.buffer().words().iter().all(|word| word.load(Relaxed) == 0));
    });
}

#[test]
fn a_peer_that_the_stride_rules_out_is_an_error() {
    gin::process("tcp").run((), |(), _| {
        let loaded = gin::load();
        let ranks = loaded.ranks(4);
        let mut kernels = loaded.kernels(&ranks, Config { rank_stride: 2, ..SMALL });
        let signal = Descriptor::put(&ranks[1].window, 0, 0, 0).signal(0);
        kernels[1].post(0, 3, signal);
        kernels[3].await_signal(0, 0, 1);
        kernels[1].post(0, 2, signal);
        kernels[1].await_failure();
        assert!(loaded.log().contains("from rank 1 to rank 2"));
    });
}
