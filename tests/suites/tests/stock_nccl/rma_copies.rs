//! The RMA plugin's CUDA calls under stock NCCL: copy engines between ranks of one host, and the last resort of TCP.

use braid_rig::nccl::{Job, Outcome};
use braid_suites::rma::drill::job;
use braid_suites::rma::{ANY, COPY_ENGINES, RDMA};

use crate::rma::{carried, on_fake, on_tcp};

const STEPS: &str = "init window put put-storm unwindow destroy";
const PUTS: u64 = 1000;
/// What each rank puts to the next in those steps.
const PUT_BYTES: u64 = (1 << 20) + 4001 + PUTS * 32;
const CUDA_13_FORM: &str = "cuMemcpyBatchAsync_v13000";

/// NCCL maps no other rank's memory for itself.
fn unmapped(nodes: usize) -> Job {
    job(nodes, 2).env("NCCL_LSA_TEAM_SIZE", "1").env("SIM_PUTS", PUTS.to_string()).steps(STEPS)
}

fn same_host() -> Job {
    unmapped(1)
}

fn passes_on_fake(job: Job) -> Outcome {
    let (fabric, job) = on_fake(1, job);
    let outcome = job.run().unwrap();
    fabric.assert_no_violations();
    outcome
}

#[track_caller]
fn assert_copy_engines_carried_it(outcome: &Outcome) {
    assert_eq!(carried(outcome, COPY_ENGINES), [PUT_BYTES; 2], "{outcome}");
    assert_eq!(carried(outcome, ANY), [PUT_BYTES; 2]);
    assert!(outcome.cuda_counts("copied_bytes").iter().all(|&bytes| bytes >= PUT_BYTES));
    assert_eq!(outcome.cuda_counts("cuMemMap"), outcome.cuda_counts("cuMemUnmap"));
}

#[track_caller]
fn assert_batched_by(outcome: &Outcome, call: &str) {
    assert_copy_engines_carried_it(outcome);
    let (batches, copies) = (outcome.cuda_counts("batches"), outcome.cuda_counts("batched_copies"));
    assert!(
        batches.iter().zip(&copies).all(|(&batches, &copies)| batches > 0 && copies > batches),
        "{batches:?}, {copies:?}"
    );
    assert_eq!(outcome.cuda_counts(call), batches);
}

#[test]
fn same_host_puts_go_through_batched_copies() {
    for release in ["2.30.7", "2.31.2"] {
        let outcome = passes_on_fake(same_host().version(release));
        assert_batched_by(outcome.assert_none_logged("NCCL WARN"), CUDA_13_FORM);
    }
    assert_batched_by(&on_tcp(same_host()).run().unwrap(), CUDA_13_FORM);
}

#[test]
fn cuda_12_8_gets_its_own_form_of_the_batch_and_older_drivers_get_single_copies() {
    assert_batched_by(&passes_on_fake(same_host().env("SIM_DRIVER", "12080")), "cuMemcpyBatchAsync_v12080");
    let outcome = passes_on_fake(same_host().env("SIM_DRIVER", "12060"));
    assert_copy_engines_carried_it(&outcome);
    assert_eq!(outcome.cuda_counts("batches"), [0, 0]);
}

#[test]
fn only_peers_on_the_same_host_get_copies() {
    let (fabric, job) = on_fake(2, unmapped(2));
    let outcome = job.run().unwrap();
    fabric.assert_no_violations();
    assert_eq!(carried(&outcome, COPY_ENGINES), [PUT_BYTES, 0, PUT_BYTES, 0]);
    assert_eq!(carried(&outcome, RDMA), [0, PUT_BYTES, 0, PUT_BYTES]);
}

#[test]
fn windows_that_cannot_be_mapped_use_the_network_and_that_is_said_once() {
    for call in ["cuMemExport", "cuMemImport"] {
        let outcome = passes_on_fake(same_host().env("SIM_FAIL", call));
        assert_eq!(carried(&outcome, RDMA), [PUT_BYTES; 2]);
        assert_eq!(outcome.cuda_counts("copied_bytes"), [0, 0]);
        for log in &outcome.logs {
            let said = Vec::from_iter(log.lines().filter(|line| line.contains("NCCL WARN")));
            assert!(
                matches!(said[..], [line] if line.contains("network") && line.contains(call)),
                "{said:#?}"
            );
        }
    }
}

#[test]
fn no_call_breaks_a_capture_on_another_thread_or_synchronises_the_device() {
    let steps = "init capture window put loop-put unwindow end-capture destroy";
    let tcp_between_hosts = on_tcp(job(2, 1)).steps(steps).env("SIM_ITERS", "5").run().unwrap();
    for outcome in [passes_on_fake(same_host().steps(steps).env("SIM_ITERS", "5")), tcp_between_hosts] {
        assert!(outcome.cuda_counts("copied_bytes").iter().all(|&bytes| bytes >= 1 << 20));
        for count in ["violations", "device_syncs", "synchronizing_frees"] {
            assert_eq!(outcome.cuda_counts(count), [0, 0], "{count}");
        }
    }
}

#[test]
fn blocked_copies_end_in_an_error_and_not_in_a_hang() {
    for block in ["block-copies", "block-calls"] {
        let steps = format!("init window put {block} put-error");
        let limited =
            |job: Job| job.steps(&steps).envs([("BRAID_GIVE_UP_MS", "1500"), ("SIM_WAIT_MS", "30000")]);
        for outcome in [on_fake(1, limited(same_host()))]
            .map(|(_fabric, job)| job.attempt().unwrap())
            .into_iter()
            .chain([on_tcp(limited(job(2, 1))).attempt().unwrap()])
        {
            assert!(
                outcome
                    .lines_with("NCCL WARN")
                    .any(|line| line.contains("CUDA") && line.contains("BRAID_GIVE_UP_MS")),
                "{outcome}"
            );
        }
    }
}
