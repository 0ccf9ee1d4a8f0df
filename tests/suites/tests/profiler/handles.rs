//! Handles that are foreign, stale or used twice, and events that never stop.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use braid_host::profiler::{Collective, Event};
use braid_host::sys::profiler as sys;
use braid_record::{Function, Stage};
use braid_suites::all;

use crate::{MEMBER, Rank, child, total};

#[test]
fn f34_work_for_another_process_is_recorded_as_that_and_charged_to_no_collective() {
    let (process, _directory) = child();
    process.env("BRAID_LEVEL", "steps").run((), |(), _| {
        let rank @ Rank { plugin, context } = &Rank::new();
        let (live, pid) = (plugin.enqueue(*context, Collective::all_reduce(0), 0), std::process::id() + 1);
        for (context, parent) in [(0x1000, 0x1000), (*context, live)] {
            let op = plugin.start(context, parent, Event::ProxyOp { pid, channel: 0, sending: true });
            let step = plugin.start(context, op, Event::ProxyStep(0));
            plugin.record(step, sys::STEP_SEND_WAIT, 4096);
            plugin.pass(context, step, Event::Plain(sys::NET_PLUGIN));
            plugin.stop(step);
            plugin.stop(op);
        }
        let log = rank.finish();
        let owners: Vec<_> =
            all!(log, Span).map(|it| (it.foreign_pid, it.communicator, it.operation)).collect();
        assert_eq!(owners, [(Some(pid), None, None); 6]);
        assert_eq!((log.losses().foreign_events, log.losses().stale_handles), (2, 0));
    });
}

#[test]
fn f35_stale_handles_are_counted_and_touch_no_later_operation() {
    let (process, _directory) = child();
    process.run((), |(), _| {
        let rank @ Rank { plugin, context } = &Rank::new();
        let old = plugin.enqueue(*context, Collective { channels: 1, ..Collective::all_reduce(0) }, 0);
        let channel = plugin.start(*context, old, Event::KernelChannel { channel: 127, gpu_time: 1 });
        plugin.record(channel, sys::KERNEL_CH_STOP, 3);
        plugin.stop(channel);
        // The table goes round once, so that an open operation has the old one's slot.
        for lap in [1..32_768, 32_768..65_536] {
            rank.all_reduces(lap.clone());
            rank.when(|log| all!(log, Operation).count() as u64 == lap.end);
        }
        let open = plugin.enqueue(*context, Collective::all_reduce(65_536), 0);
        assert_eq!((open ^ old) & 0xffff, 0, "they do not share a slot");
        std::thread::scope(|scope| _ = scope.spawn(|| plugin.run_channel(*context, old, 0, [1, 2])));
        plugin.record(channel, sys::KERNEL_CH_STOP, 9);
        [old, open, *context, 0x1000].into_iter().for_each(|handle| plugin.stop(handle));
        plugin.finalize(0x1000);

        let log = rank.finish();
        assert_eq!(all!(log, Operation).next().unwrap().run_time(), Some(2));
        let last = all!(log, Operation).next_back().unwrap();
        assert_eq!((last.sequence, last.stage, last.gpu_start), (Some(65_536), Stage::Abandoned, None));
        assert_eq!((log.losses().stale_handles, log.losses().operations), (7, 0));
        assert_eq!(plugin.start(*context, 0, Event::Collective(Collective::all_reduce(0))), 0);
    });
}

#[test]
fn f35_events_that_never_stop_are_aged_out() {
    let (process, _directory) = child();
    process.run((), |(), _| {
        let rank = Rank::new();
        for round in 0..3 {
            for sequence in round * 30_000..(round + 1) * 30_000 {
                rank.plugin.start(rank.context, 0, Event::Collective(Collective::all_reduce(sequence)));
            }
            let open = ((round + 1) * 30_000).min(32_768);
            let is_swept =
                |log: &crate::Log| all!(log, Operation).count() as u64 + open == (round + 1) * 30_000;
            rank.when(|log| is_swept(log) && all!(log, Beat).any(|beat| beat.open_count == open));
        }
        rank.all_reduces(90_000..90_001);
        let log = rank.finish();
        let count = |stage| all!(log, Operation).filter(|it| it.stage == stage).count();
        assert_eq!(
            (count(Stage::Abandoned), count(Stage::Finished), log.losses().operations),
            (90_000, 1, 0)
        );
    });
}

#[test]
fn f35_communicators_may_end_during_callbacks() {
    let (process, _directory) = child();
    process.env("BRAID_LEVEL", "all").run((), |(), _| {
        let rank @ Rank { plugin, .. } = &Rank::new();
        let (context, is_over, played) = (AtomicUsize::new(0), AtomicBool::new(false), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !is_over.load(Relaxed) {
                        let broadcast = Collective { function: c"Broadcast", ..Collective::all_reduce(0) };
                        plugin.play(context.load(Relaxed), broadcast, plugin.mask(), std::process::id());
                        played.fetch_add(1, Relaxed);
                        std::thread::yield_now();
                    }
                });
            }
            let play_a_while = || {
                let before = played.load(Relaxed);
                while played.load(Relaxed) < before + 10 {
                    std::thread::yield_now();
                }
            };
            for _ in 0..20 {
                context.store(plugin.init(MEMBER).unwrap(), Relaxed);
                play_a_while();
                plugin.finalize(context.load(Relaxed));
            }
            play_a_while();
            is_over.store(true, Relaxed);
        });
        rank.all_reduces(0..5);
        let log = rank.finish();
        assert_eq!(all!(log, Communicator).filter(|it| it.closed.is_some()).map(|it| it.key).max(), Some(21));
        assert!(log.losses().stale_handles > 0);
        assert_eq!(total(&log, Function::AllReduce).enqueued, 5);
        assert!(!braid_host::log::warnings().iter().any(|line| line.contains("panic")));
    });
}
