//! Real events, from stock NCCL on the CPU.

use std::collections::{BTreeMap, BTreeSet};

use braid_record::{Algorithm, Datatype, Function, Plugin, SpanKind, Stage};
use braid_rig::nccl::Job;
use braid_suites::all;
use braid_suites::records::Log;

use crate::{profiled, total};

/// The sizes of the steps `sendrecv` and `allreduce`. NCCL drops an empty collective before any event.
const SENT: [u64; 6] = [1, 0, 127, 4000, 400_013, 12 << 20];
const REDUCED: [u64; 5] = [4, 128, 4000, 400_016, 12 << 20];

#[track_caller]
fn assert_whole(log: &Log) {
    assert_eq!((&log.flaws[..], log.losses(), all!(log, End).count()), (&[][..], Default::default(), 1));
    for (function, sizes) in
        [(Function::Send, &SENT[..]), (Function::Recv, &SENT), (Function::AllReduce, &REDUCED)]
    {
        let mut seen: Vec<_> = all!(log, Operation).filter(|it| it.function == function).collect();
        seen.sort_by_key(|it| it.sequence);
        let numbered: Vec<_> = seen.iter().map(|it| (it.sequence.unwrap(), it.bytes())).collect();
        assert_eq!(numbered, (0..).zip(sizes.iter().copied()).collect::<Vec<_>>(), "{function}");
        assert!(seen.iter().all(|it| it.run_time().is_some() && it.called <= it.enqueued), "{seen:#?}");
    }
    assert!(
        all!(log, Operation).any(|it| (it.datatype, it.algorithm) == (Datatype::Float32, Algorithm::Ring))
    );
    let total = total(log, Function::AllReduce);
    assert_eq!((total.enqueued, total.bytes), (5, REDUCED.iter().sum()));
}

#[test]
fn each_release_tells_of_every_operation_and_at_the_deepest_level_of_every_kind_of_event() {
    for (release, table) in [("2.28.9", 5), ("2.30.7", 6), ("2.31.2", 7)] {
        let job = Job::on_braid(2, 1).version(release).steps("init sendrecv allreduce destroy");
        let (job, directory) = profiled(job.env("BRAID_TRANSPORT", "tcp").env("BRAID_LEVEL", "all"));
        job.run()
            .unwrap()
            .assert_none_logged("NCCL WARN")
            .assert_all_logged("profiler plugin writes records to");
        let logs = Log::read(&directory, Plugin::Profiler);
        assert_eq!(logs.len(), 2);
        for log in &logs {
            assert_eq!(all!(log, Depth).next().unwrap().interface, table);
            assert_whole(log);
            let kinds: BTreeSet<_> = all!(log, Span).map(|it| it.kind).collect();
            use SpanKind::*;
            let expected =
                [GroupCall, Group, KernelLaunch, KernelChannel, ProxyOp, ProxyStep, NetTransfer, ProxyAppend];
            assert!(kinds.is_superset(&expected.into()), "{release}: {kinds:?}");
            assert_eq!(kinds.contains(&KernelPhase), table >= 7);

            // Each step that sends has one event of the net plugin's, of the same size.
            let sent = |kind| all!(log, Span).filter(move |it| it.kind == kind && it.sending);
            let steps: BTreeMap<_, _> = sent(ProxyStep).map(|it| (Some(it.id), it.bytes)).collect();
            assert_eq!(sent(NetTransfer).map(|it| (it.parent, it.bytes)).collect::<BTreeMap<_, _>>(), steps);
            assert!(steps.values().sum::<u64>() >= SENT.iter().chain(&REDUCED).sum());
            assert!(all!(log, Span).all(|it| it.kind != NetTransfer || it.stop.is_some()));
        }
    }
}

#[test]
fn f39_one_rank_of_four_is_profiled_over_nccls_own_transport() {
    let directory = tempfile::tempdir().unwrap();
    let job = Job::on_builtin("Socket", 2, 2).steps("init sendrecv allreduce destroy");
    let job =
        job.rank_env(2, "NCCL_PROFILER_PLUGIN", "braid").env("BRAID_DIR", directory.path().to_str().unwrap());
    job.run().unwrap().assert_none_logged("NCCL WARN");
    let log = Log::only(&directory);
    let member = all!(log, Communicator).next().unwrap();
    assert_eq!((member.rank, member.ranks, member.nodes, all!(log, Span).count()), (2, 4, 2, 0));
    assert_whole(&log);
}

#[test]
fn an_aborted_receive_is_kept_and_a_new_communicator_goes_on_in_the_same_series() {
    let steps = "init sendrecv stall-recv abort init split allreduce destroy destroy";
    let (job, directory) = profiled(Job::on_braid(2, 1).env("BRAID_TRANSPORT", "tcp").steps(steps));
    job.run().unwrap();
    let logs = Log::read(&directory, Plugin::Profiler);
    assert_eq!((logs.len(), Log::read(&directory, Plugin::Net).len()), (2, 2));
    for log in &logs {
        let closed: Vec<_> =
            all!(log, Communicator).filter(|it| it.closed.is_some()).map(|it| it.key).collect();
        assert_eq!(closed, [1, 3, 2]);
        assert!(all!(log, Operation).any(|it| it.function == Function::Recv && it.sequence == Some(6)));
        assert_eq!(
            all!(log, Operation).filter(|it| it.communicator == 3 && it.stage == Stage::Finished).count(),
            5
        );
    }
}

#[test]
fn copy_engine_collectives_are_recorded() {
    let job = Job::on_builtin("Socket", 1, 2).steps("init window allgather alltoall unwindow destroy");
    let (job, directory) = profiled(job.env("NCCL_CTA_POLICY", "2").env("BRAID_LEVEL", "all"));
    job.run().unwrap();
    let logs = Log::read(&directory, Plugin::Profiler);
    assert_eq!(logs.len(), 2);
    for log in &logs {
        let seen: BTreeSet<_> = all!(log, Operation).map(|it| (it.function, it.algorithm)).collect();
        assert_eq!(
            seen,
            [Function::AllGather, Function::AlltoAll].map(|it| (it, Algorithm::CopyEngine)).into()
        );
        assert!(
            all!(log, Span)
                .any(|it| it.kind == SpanKind::CopyBatch && it.bytes > 0 && it.operation.is_some())
        );
        assert_eq!(log.losses(), Default::default());
    }
}
