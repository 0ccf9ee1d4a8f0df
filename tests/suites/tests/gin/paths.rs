//! Ordering and failover over several strands of the fake verbs library, by both routes.

use std::time::Duration;

use braid_fake_verbs::{Device, Fabric, Flow, Steering};
use braid_host::wait;
use braid_rig::nccl::Running;
use braid_suites::gin::Route;
use braid_suites::rma::{TCP, payload};

use crate::{BOTH_ROUTES, fabric, on, plain};

fn bond(address: &str) -> Device {
    Device::bond("mlx5_bond_0", address, 2, Steering::Affinity)
}

fn sent(fabric: &Fabric, place: &str) -> u64 {
    fabric.report(place).bytes_sent
}

#[track_caller]
fn assert_both_members_carried(fabric: &Fabric, least: u64) {
    let bytes = ["h0/mlx5_bond_0#0", "h0/mlx5_bond_0#1"].map(|member| sent(fabric, member));
    assert!(bytes.iter().all(|&bytes| bytes >= least), "the members sent {bytes:?}");
    fabric.assert_no_violations();
}

fn await_loops(running: &mut Running, ranks: usize) {
    for _ in 0..ranks {
        while !running.next_line(Duration::from_secs(300)).unwrap().unwrap().ends_with(": running") {}
    }
}

#[test]
fn barriers_and_fences_hold_over_uneven_strands_with_host_rma_beside_them() {
    for route in BOTH_ROUTES {
        let fabric = fabric(3, bond);
        fabric.delay("h0/mlx5_bond_0#1", Duration::from_millis(2));
        let job = route.job(3, "rdma").steps("init window gin-barriers-beside-rma unwindow destroy");
        let job = job.envs([("NCCL_CTA_POLICY", "2"), ("SIM_CONTEXTS", "2"), ("BRAID_GIN_THREADS", "2")]);
        route.assert_taken(&on(&fabric, 3, job).run().unwrap());
        assert_both_members_carried(&fabric, 512 << 10);
    }
}

#[test]
fn with_one_strand_delayed_a_weak_signal_overtakes_an_earlier_put_and_a_strong_one_never() {
    for route in BOTH_ROUTES {
        let fabric = fabric(2, bond);
        fabric.delay("h0/mlx5_bond_0#1", Duration::from_millis(5));
        let job = route
            .job(2, "rdma")
            .steps("init gin-overtake destroy")
            .envs([("SIM_ITERS", "20"), ("SIM_CONTEXTS", "1")]);
        let outcome = on(&fabric, 2, job).run().unwrap();
        route.assert_taken(&outcome);
        let [weak, strong] =
            ["weak", "strong"].map(|kind| outcome.figures("gin-overtake:", kind).iter().sum::<f64>());
        println!("{route:?}: {weak} weak signals overtook");
        assert!(weak > 0.0 && strong == 0.0, "{route:?}: {weak} weak and {strong} strong signals overtook");
        assert_both_members_carried(&fabric, 256 << 10);
    }
}

/// Cuts each place in turn while the ranks stream, and lets them go on without it for a while.
fn streams_through(route: Route, nic: fn(&str) -> Device, cuts: &[(&str, Flow)]) -> braid_rig::nccl::Outcome {
    let (fabric, folder) = (fabric(2, nic), tempfile::tempdir().unwrap());
    let end = folder.path().join("end");
    let job = route.job(2, "auto").steps("init gin-loop destroy").env("SIM_UNTIL", end.to_str().unwrap());
    let mut running = on(&fabric, 2, job).start().unwrap();
    await_loops(&mut running, 2);
    let mut goes_on = |place: &str| {
        let before = sent(&fabric, place);
        let moved = || {
            running.next_line(Duration::from_millis(10)).unwrap();
            Ok((sent(&fabric, place) > before + (512 << 10)).then_some(()))
        };
        wait("traffic", moved).unwrap();
    };
    for &(place, flow) in cuts {
        goes_on(place);
        fabric.flow_both_ways(place, flow);
        if place.contains('#') {
            goes_on(&place.replace("#0", "#x").replace("#1", "#0").replace("#x", "#1"));
            fabric.restore(place);
        }
    }
    std::fs::write(end, "").unwrap();
    let outcome = running.finish().unwrap().passed().unwrap();
    route.assert_taken(&outcome);
    fabric.assert_no_violations();
    outcome
}

#[test]
fn a_member_cut_in_mid_stream_leaves_exact_signal_counts() {
    for route in BOTH_ROUTES {
        // With only the answers lost, the sender cannot know which of its signals arrived.
        let cuts = [("h0/mlx5_bond_0#0", Flow::DropAnswers), ("h0/mlx5_bond_0#1", Flow::Drop)];
        let outcome = streams_through(route, bond, &cuts);
        assert!(outcome.lines_with("lost path").count() >= cuts.len(), "{outcome}");
    }
}

#[test]
fn the_only_link_cut_in_mid_stream_leaves_exact_signal_counts_over_tcp() {
    let outcome = streams_through(Route::Queues, plain, &[("h0/mlx5_0", Flow::Drop)]);
    assert!(outcome.logs.iter().all(|log| log.lines().any(|line| payload(line, TCP) > 0)), "{outcome}");
}

#[test]
fn a_link_that_is_lost_for_good_surfaces_in_the_communicators_error() {
    let fabric = fabric(2, plain);
    let job = Route::Queues
        .job(2, "rdma")
        .steps("init gin-loop")
        .envs([("SIM_ITERS", "1000000"), ("BRAID_GIVE_UP_MS", "1500")]);
    let mut running = on(&fabric, 2, job).start().unwrap();
    await_loops(&mut running, 2);
    fabric.cut("h0");
    let outcome = running.finish().unwrap();
    assert!(outcome.lines_with("the communicator has error 6").next().is_some(), "{outcome}");
}
