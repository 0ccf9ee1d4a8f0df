//! What becomes of each kind of event, at each level and through each table.

use std::collections::BTreeMap;
use std::fs;

use braid_host::log;
use braid_host::profiler::{Collective, Event};
use braid_host::sys::profiler as sys;
use braid_record::{Algorithm, Datatype, Function, LEVEL_FILE, Level, Metric, Protocol, SpanKind, Stage};
use braid_suites::all;

use crate::{MEMBER, Rank, child, directory, total, wait};

#[test]
fn every_table_gives_the_same_record_of_a_collective() {
    for version in 4..=7 {
        let (process, _directory) = child();
        process.run(version, |version: u32, _| {
            let rank = Rank::on_table(version);
            rank.all_reduces(7..8);
            let log = rank.finish();
            let member = all!(log, Communicator).next_back().unwrap();
            assert_eq!((member.id, &*member.name, member.rank, member.ranks), (MEMBER.id, "world", 0, 2));
            assert_eq!(all!(log, Depth).next().unwrap().interface, version);
            let [it] = all!(log, Operation).collect::<Vec<_>>()[..] else { panic!("{log:#?}") };
            assert_eq!(
                (it.function, it.datatype, it.bytes()),
                (Function::AllReduce, Datatype::Float32, 1 << 20)
            );
            assert_eq!((it.algorithm, it.protocol, it.channels), (Algorithm::Ring, Protocol::Simple, 2));
            assert_eq!((it.sequence, it.run_time()), (Some(7), Some(10_000)));
            let times =
                [Some(member.opened), it.called, it.enqueued, it.start_seen, it.stop_seen, member.closed];
            assert!(times.iter().flatten().is_sorted_by(|a, b| **a <= **b + 100_000), "{times:?}");
            assert_eq!(
                (it.called.is_some(), log.absence(Metric::ApiCalls).is_empty()),
                (version > 4, version > 4)
            );
            assert_eq!((log.losses(), log::warnings()), Default::default());
        });
    }
}

#[test]
fn levels_are_switched_both_ways_while_the_job_runs_and_kernel_events_stay() {
    let (process, _directory) = child();
    process.run((), |(), _| {
        let (rank, file) = (Rank::new(), directory().join(LEVEL_FILE));
        let first = rank.plugin.mask();
        rank.when(|log| all!(log, Beat).count() > 0);
        rank.all_reduces(0..1);
        fs::write(&file, "steps\n").unwrap();
        wait(|| rank.plugin.mask() == first | sys::PROXY_OP | sys::PROXY_STEP | sys::NET_PLUGIN);
        rank.all_reduces(1..2);
        fs::write(&file, "deeper").unwrap();
        wait(|| log::warnings().iter().any(|line| line.contains("ignoring") && line.contains("deeper")));
        fs::remove_file(&file).unwrap();
        wait(|| rank.plugin.mask() == first);
        rank.all_reduces(2..3);

        let log = rank.finish();
        let depths: Vec<_> = all!(log, Depth).map(|it| (it.level, it.kernel_events)).collect();
        assert_eq!(depths, [Level::Operations, Level::Steps, Level::Operations].map(|level| (level, true)));
        let deep = all!(log, Operation).find(|it| it.sequence == Some(1)).unwrap();
        let mut kinds = BTreeMap::new();
        for span in all!(log, Span) {
            assert!(span.operation == Some(deep.id) && span.stop.is_some(), "{span:?}");
            *kinds.entry(span.kind).or_insert(0) += 1;
        }
        assert_eq!(
            kinds,
            [(SpanKind::ProxyOp, 4), (SpanKind::ProxyStep, 8), (SpanKind::NetTransfer, 8)].into()
        );
    });
}

#[test]
fn copy_engine_collectives_are_counted_apart_and_get_no_run_time() {
    let (process, _directory) = child();
    process.env("BRAID_LEVEL", "all").run((), |(), _| {
        let rank @ Rank { plugin, context } = &Rank::on_table(7);
        let collective = Collective { function: c"AllGather", ..Collective::all_reduce(3) };
        let call = plugin.pass(*context, 0, Event::Call { collective, captured: false });
        let copies = plugin.start(*context, call, Event::CopyCollective(collective));
        for kind in [sys::CE_SYNC, sys::CE_BATCH] {
            plugin.pass(*context, copies, Event::Plain(kind));
        }
        plugin.stop(copies);
        let parent = plugin.enqueue(*context, Collective { channels: 1, ..collective }, 0);
        let channel = plugin.start(*context, parent, Event::KernelChannel { channel: 0, gpu_time: 5 });
        plugin.pass(*context, channel, Event::Plain(sys::KERNEL_PHASE));
        plugin.record(channel, sys::KERNEL_CH_STOP, 9);
        plugin.stop(channel);

        let log = rank.finish();
        let seen: Vec<_> = all!(log, Operation).map(|it| (it.algorithm, it.stage, it.run_time())).collect();
        assert_eq!(
            seen,
            [(Algorithm::CopyEngine, Stage::Untimed, None), (Algorithm::Ring, Stage::Finished, Some(4))]
        );
        assert_eq!(all!(log, Total).rfind(|it| it.copy_engine).unwrap().enqueued, 1);
        assert_eq!(total(&log, Function::AllGather).enqueued, 1);
        let served: Vec<_> = all!(log, Span).filter(|it| it.operation.is_some()).map(|it| it.kind).collect();
        assert_eq!(
            served,
            [SpanKind::CopySync, SpanKind::CopyBatch, SpanKind::KernelChannel, SpanKind::KernelPhase]
        );
    });
}

#[test]
fn f38_each_replay_of_a_graph_counts_and_impossible_times_are_flagged() {
    let (process, _directory) = child();
    process.run((), |(), _| {
        let rank @ Rank { plugin, context } = &Rank::new();
        let call =
            plugin.pass(*context, 0, Event::Call { collective: Collective::all_reduce(0), captured: true });
        for sequence in 0..100 {
            let parent = plugin.pass(*context, call, Event::Collective(Collective::all_reduce(sequence)));
            let times = match sequence {
                10 => [5_000, 0],
                20 => [5_000, 4_000],
                30 => [0, 6_000],
                40 => [5_000, 3_600_000_000_000],
                _ => [5_000, 6_000],
            };
            plugin.run_channel(*context, parent, 0, [5_000, 6_000]);
            plugin.run_channel(*context, parent, 1, times);
        }
        let log = rank.finish();
        assert_eq!(all!(log, Operation).filter(|it| it.replay && it.called.is_none()).count(), 100);
        for it in all!(log, Operation) {
            let is_impossible = matches!(it.sequence, Some(10 | 20 | 30 | 40));
            assert_eq!(
                (it.impossible_times, it.run_time()),
                (is_impossible, (!is_impossible).then_some(1_000))
            );
        }
        let total = total(&log, Function::AllReduce);
        assert_eq!(
            (total.enqueued, total.captured, total.called, log.losses()),
            (100, 1, 0, Default::default())
        );
    });
}

#[test]
fn f38_without_kernel_events_nothing_has_a_run_time_and_hidden_replays_are_told_of() {
    let (process, _directory) = child();
    process.env("BRAID_KERNEL_EVENTS", "0").env("BRAID_LEVEL", "all").run((), |(), _| {
        let rank = Rank::on_table(7);
        assert_eq!(rank.plugin.mask() & (sys::KERNEL_CH | sys::KERNEL_PHASE), 0);
        rank.all_reduces(0..1);
        rank.plugin.pass(
            rank.context,
            0,
            Event::Call { collective: Collective::all_reduce(0), captured: true },
        );
        let log = rank.finish();
        let seen: Vec<_> = all!(log, Operation).map(|it| (it.stage, it.run_time())).collect();
        assert_eq!(seen, [(Stage::Untimed, None)]);
        assert!(!all!(log, Depth).next().unwrap().kernel_events);
        assert!(log.absence(Metric::KernelTime).contains("BRAID_KERNEL_EVENTS=0"));
        assert!(log.absence(Metric::GraphReplays).contains("hides the replays"));
    });
}

#[test]
fn f39_with_too_little_shared_memory_kernel_events_are_left_out_with_a_warning() {
    let (process, _directory) = child();
    let mount = r#"mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@""#;
    process.unshare(&["mount"]).under(["sh", "-c", mount, "sh"]).run((), |(), _| {
        let rank = Rank::new();
        assert_eq!(rank.plugin.mask() & (sys::COLL | sys::KERNEL_CH), sys::COLL);
        assert!(matches!(&log::warnings()[..], [line] if line.contains("/dev/shm has 1 MiB free")));
        assert!(rank.finish().absence(Metric::KernelTime).contains("/dev/shm"));
    });
}
