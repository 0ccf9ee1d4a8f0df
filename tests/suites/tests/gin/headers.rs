//! NCCL's unmodified device headers, compiled for the CPU, on three ranks of stock NCCL.

use braid_rig::nccl::{Job, Outcome};
use braid_suites::gin::Route;

use crate::{fabric, fabric_of, on, plain};

const STEPS: &str = "init gin gin-barriers destroy";

/// Over TCP, and over verbs with device memory that only the NICs can reach.
#[track_caller]
fn passes(route: Route, change: impl Fn(Job) -> Job) -> [Outcome; 2] {
    let job = |transport| {
        change(route.job(3, transport).steps(STEPS).envs([("SIM_CONTEXTS", "2"), ("SIM_COUNT", "8192")]))
    };
    let fabric = fabric(3, plain);
    let outcomes = [job("tcp"), on(&fabric, 3, job("rdma"))].map(|job| job.run().unwrap());
    outcomes.iter().for_each(|outcome| route.assert_taken(outcome));
    fabric.assert_no_violations();
    assert!((0..3).all(|node| fabric.report(&format!("h{node}")).bytes_received > 256 << 10));
    outcomes
}

#[test]
fn every_operation_passes_on_our_queues_under_2_30_7() {
    let [_, over_verbs] = passes(Route::Queues, |job| job);
    over_verbs.assert_all_logged("layout=2").assert_none_logged("NCCL WARN");
}

#[test]
fn every_operation_passes_on_our_queues_under_2_31_2() {
    passes(Route::Queues, |job| job.version("2.31.2"))[1].assert_none_logged("NCCL WARN");
}

#[test]
fn every_operation_passes_on_our_queues_from_the_headers_of_2_30_4() {
    passes(Route::Queues, |job| job.gin_headers("2.30.4"))[1].assert_all_logged("layout=1");
}

#[test]
fn every_operation_passes_on_nccls_proxy_under_2_30_7() {
    passes(Route::Proxy, |job| job)[1].assert_none_logged("NCCL WARN");
}

#[test]
fn every_operation_passes_on_nccls_proxy_under_2_31_2() {
    passes(Route::Proxy, |job| job.version("2.31.2"))[1].assert_none_logged("NCCL WARN");
}

#[test]
fn every_operation_passes_by_the_v13_table_under_2_30_4_with_one_warning() {
    let [_, over_verbs] = passes(Route::Table13, |job| job);
    assert_eq!(over_verbs.lines_with("NCCL WARN").count(), 3, "{over_verbs}");
    over_verbs.assert_all_logged("this is 2.30.4. This release runs its own GIN proxy over Braid");
}

#[test]
fn windows_and_signals_are_registered_by_dma_buf_where_nothing_else_works() {
    let fabric = fabric_of(2, plain, |host| (host.dma_buf, host.peer_memory) = (true, None));
    let job = Route::Queues.job(2, "rdma").steps("init gin destroy").env("SIM_CONTEXTS", "1");
    Route::Queues.assert_taken(&on(&fabric, 2, job).run().unwrap());
    fabric.assert_no_violations();
    let on_device: Vec<_> = fabric.report("h0").regions.into_iter().filter(|it| it.device_memory).collect();
    assert!(on_device.iter().all(|it| it.dma_buf) && on_device.iter().any(|it| !it.relaxed_ordering));
}

#[test]
fn contexts_as_many_and_as_deep_as_deepeps_run_on_eight_ranks_and_share_queue_pairs() {
    let fabric = fabric(8, plain);
    let job = Route::Queues.job(8, "rdma").steps("init gin-many destroy").env("BRAID_GIN_THREADS", "2");
    let outcome = on(&fabric, 8, job).run().unwrap();
    Route::Queues.assert_taken(&outcome);
    outcome.assert_all_logged("contexts=129 ranks=8 depth=1024").assert_all_logged("threads=2");
    fabric.assert_no_violations();
    let made = fabric.report("h0").queue_pairs.len();
    assert!(made < 129, "a rank made {made} queue pairs");
}

#[test]
fn a_bad_operation_surfaces_in_the_communicators_error_and_abort_returns() {
    for (kind, version) in [("destination", "2.30.7"), ("operation", "2.31.2")] {
        let job =
            Route::Queues.job(2, "tcp").version(version).steps("init gin-bad abort").env("SIM_BAD", kind);
        let outcome = job.run().unwrap();
        outcome
            .assert_all_logged("gin-bad: error=6")
            .assert_all_logged("a kernel's GIN operation on context 0");
    }
}
