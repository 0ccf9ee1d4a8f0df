//! NCCL's host API and zero-SM collectives on Braid's RMA plugin, with device memory that the CPU cannot touch.

use std::time::Duration;

use braid_fake_verbs::{Device, Fabric, Host};
use braid_rig::lab::{Guest, network};
use braid_rig::nccl::{Job, Outcome, RMA_STEPS};
use braid_suites::Process;
use braid_suites::rma::drill::{self, SETTINGS, job};
use braid_suites::rma::{ANY, CHOSEN, RDMA, TCP, payload};

const RELEASES: [&str; 2] = ["2.30.7", "2.31.2"];
const SHAPES: [(usize, usize); 3] = [(2, 1), (4, 1), (2, 2)];
/// The least that each rank puts to other nodes in [`RMA_STEPS`]: a share of each collective.
const STEPS_BYTES: u64 = 2 << 20;
/// What each rank puts to the next in `put` and `put-storm`.
const PUT_BYTES: u64 = (1 << 20) + 4001 + 20_000 * 32;

/// The double lists each kernel that ran. A collective that used one did not use RMA.
const KERNEL: &str = "kernel:";

/// A host with one NIC for each node. Acknowledged writes stay invisible there.
pub fn on_fake(nodes: usize, job: Job) -> (Fabric, Job) {
    let nic = |node| Device::roce("mlx5_0", &format!("10.0.0.{}", node + 1));
    let host = |node| Host::new(&format!("h{node}"), [nic(node)]).with(|host| host.needs_flush = true);
    let fabric = Fabric::new((0..nodes).map(host));
    let job = job.env("BRAID_TRANSPORT", "rdma").env("SIM_FORBID_SYNC", "1");
    let job = (0..nodes).fold(job, |job, node| job.node_envs(node, &fabric.env(&format!("h{node}"))));
    (fabric, job)
}

pub fn on_tcp(job: Job) -> Job {
    job.env("BRAID_TRANSPORT", "tcp").env("SIM_FORBID_SYNC", "1")
}

/// What each rank's lanes count for a transport.
pub fn carried(outcome: &Outcome, transport: &str) -> Vec<u64> {
    outcome.logs.iter().map(|log| log.lines().map(|line| payload(line, transport)).sum()).collect()
}

/// NCCL chose Braid, and the payload between nodes went by `path` alone.
#[track_caller]
fn assert_carried_by(outcome: &Outcome, path: &str) {
    outcome.assert_all_logged(CHOSEN);
    let (by_path, in_all) = (carried(outcome, path), carried(outcome, ANY));
    assert!(by_path.iter().all(|&bytes| bytes >= STEPS_BYTES), "{path} carried {by_path:?}: {outcome}");
    assert_eq!(by_path, in_all);
}

fn over_tcp(release: &str) {
    for (nodes, ranks_per_node) in SHAPES {
        let outcome = on_tcp(job(nodes, ranks_per_node)).version(release).steps(RMA_STEPS).run().unwrap();
        assert_carried_by(outcome.assert_none_logged(KERNEL), TCP);
        // With no NIC, only CUDA reaches the GPU, and that is said.
        assert!(outcome.lines_with("NCCL WARN").all(|line| line.contains("CUDA copies")), "{outcome}");
        outcome.assert_all_logged("CUDA copies");
    }
}

#[track_caller]
fn passes_on_fake(nodes: usize, job: Job) -> Outcome {
    let (fabric, job) = on_fake(nodes, job);
    let outcome = job.run().unwrap();
    fabric.assert_no_violations();
    assert_carried_by(outcome.assert_none_logged("NCCL WARN"), RDMA);
    assert!(fabric.report("*").bytes_received >= carried(&outcome, ANY).iter().sum());
    assert!(outcome.cuda_counts("copied_bytes").iter().all(|&bytes| bytes == 0), "{outcome}");
    outcome
}

fn over_fake_verbs(release: &str) {
    for (nodes, ranks_per_node) in SHAPES {
        let job = job(nodes, ranks_per_node).version(release).steps(RMA_STEPS);
        passes_on_fake(nodes, job).assert_none_logged(KERNEL);
    }
}

#[test]
fn nccl_2_30_passes_every_step_over_tcp() {
    over_tcp(RELEASES[0]);
}

#[test]
fn nccl_2_31_passes_every_step_over_tcp() {
    over_tcp(RELEASES[1]);
}

#[test]
fn nccl_2_30_passes_every_step_over_fake_verbs() {
    over_fake_verbs(RELEASES[0]);
}

#[test]
fn nccl_2_31_passes_every_step_over_fake_verbs() {
    over_fake_verbs(RELEASES[1]);
}

#[test]
fn it_works_beside_nccls_own_net_transports() {
    let steps = "init window put allreduce allgather alltoall unwindow destroy";
    for release in RELEASES {
        let beside = |network| Job::on_builtin(network, 2, 1).envs(SETTINGS).version(release).steps(steps);
        passes_on_fake(2, beside("IB"));
        assert_carried_by(&on_tcp(beside("Socket")).run().unwrap(), TCP);
    }
}

#[test]
fn communicators_come_and_go_by_split_abort_and_destroy() {
    let steps =
        "init split window put unwindow destroy window put abort init window allgather alltoall destroy";
    passes_on_fake(2, job(2, 1).steps(steps));
}

#[test]
fn disabling_rma_is_harmless() {
    for release in RELEASES {
        let job = on_tcp(job(2, 1)).version(release).env("NCCL_RMA_DISABLE", "1");
        let outcome = job.steps("init window allreduce unwindow destroy").run().unwrap();
        outcome.assert_all_logged("NCCL_RMA_DISABLE set by environment to 1").assert_none_logged("NCCL WARN");
        assert_eq!(carried(&outcome, ANY), [0, 0]);
    }
}

#[test]
fn soft_roce_carries_every_step_and_puts_stay_exact_while_the_rail_in_use_loses_packets() {
    RELEASES.into_iter().for_each(|release| drop(drill::guest_job().version(release).command().unwrap()));
    let guest = Guest::new().timeout(Duration::from_secs(1800));
    Process::new().run_in(&guest, (), |(), _| {
        let mut rails = network::rails(2).unwrap();
        for release in RELEASES {
            let before = rails[0].wire.carried().unwrap();
            let outcome =
                drill::guest_job().version(release).steps(RMA_STEPS).over(&rails[..1]).run().unwrap();
            assert_carried_by(outcome.assert_none_logged(KERNEL), RDMA);
            outcome.lines_with(" ok in ").for_each(|line| println!("{release} {line}"));
            assert!(rails[0].wire.carried().unwrap() - before >= STEPS_BYTES + PUT_BYTES);
        }
        let outcome = drill::run(&mut rails).unwrap();
        assert_eq!(carried(&outcome, TCP), [0, 0]);
        assert!(outcome.lines_with("lost path").count() >= drill::CUTS.len(), "{outcome}");
        // A busy machine stretches it without bound, so `cargo xtask bench rma` holds it to its target.
        println!("the longest pauses: {:?} ms", outcome.figures("loop-put:", "longest_pause_ms"));
    });
}
