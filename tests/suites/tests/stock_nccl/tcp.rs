//! Braid over TCP on loopback. It offers host memory only, so NCCL stages even registered buffers.

use braid_rig::nccl::{Job, Outcome};

use crate::ABORT_STEPS;

fn job(nodes: usize, ranks_per_node: usize) -> Job {
    Job::on_braid(nodes, ranks_per_node).env("BRAID_TRANSPORT", "tcp")
}

#[track_caller]
fn passes(job: &Job) -> Outcome {
    let outcome = job.run().unwrap();
    outcome.assert_all_logged("Using network Braid").assert_all_logged("via NET/Braid/");
    outcome.assert_all_logged("transport TCP").assert_none_logged("NCCL WARN").assert_none_logged("GDRDMA");
    outcome
}

#[track_caller]
fn passes_on_every_shape(version: &str, table: &str) {
    for (nodes, ranks_per_node) in [(2, 1), (3, 1), (2, 2)] {
        let outcome = passes(&job(nodes, ranks_per_node).version(version));
        outcome.assert_all_logged(&format!("NCCL version {version}"));
        outcome.assert_all_logged(&format!("Loaded net plugin Braid ({table})"));
    }
}

#[test]
fn nccl_2_30_moves_every_byte_on_every_shape() {
    passes_on_every_shape("2.30.7", "v12");
}

#[test]
fn nccl_2_28_moves_every_byte_on_every_shape() {
    passes_on_every_shape("2.28.9", "v11");
}

#[test]
fn nccl_2_31_moves_every_byte_on_every_shape() {
    passes_on_every_shape("2.31.2", "v12");
}

#[test]
fn nccl_can_bootstrap_through_the_plugin() {
    let settings = [("NCCL_OOB_NET_ENABLE", "1"), ("NCCL_DEBUG_SUBSYS", "INIT,NET,BOOTSTRAP")];
    let outcome = passes(&job(3, 1).envs(settings));
    // NCCL's own sockets are logged as an address, and a plugin's device as a name and a port.
    let on_plugin = outcome.lines_with("Bootstrap: Using lo:").filter(|line| !line.contains('<'));
    assert_eq!(on_plugin.count(), 3, "{outcome}");
}

#[test]
fn a_parent_communicator_works_after_its_child_is_destroyed() {
    passes(&job(2, 1).steps("init allreduce split sendrecv allreduce destroy loop-allreduce destroy"));
}

#[test]
fn a_new_communicator_works_after_an_abort() {
    job(2, 1).steps(ABORT_STEPS).run().unwrap().assert_all_logged("== abort ok");
}
