//! The rig itself, shown with NCCL's own Socket: a pass means nothing unless the rig can also fail.

use std::time::Duration;

use braid_rig::nccl::{Job, Outcome};

fn on_socket(steps: &str) -> Job {
    Job::on_builtin("Socket", 2, 1).steps(steps)
}

#[track_caller]
fn failure_of(job: &Job, reason: &str) -> Outcome {
    let outcome = job.attempt().unwrap();
    assert!(outcome.failure.as_ref().is_some_and(|failure| failure.contains(reason)), "{outcome}");
    outcome
}

#[test]
fn stock_socket_passes_between_and_within_nodes() {
    let outcome = Job::on_builtin("Socket", 2, 2).env("NCCL_P2P_LEVEL", "SYS").run().unwrap();
    outcome.assert_all_logged("== allreduce-reg ok").assert_all_logged("route:peer");
}

#[test]
fn one_wrong_bit_fails_the_job() {
    for steps in ["init sendrecv", "init allreduce"] {
        let outcome = failure_of(&on_socket(steps).rank_env(0, "SIM_CORRUPT", "1"), "exit status: 1");
        assert!(outcome.logs[1].contains("wrong data at byte 0"), "{outcome}");
    }
}

#[test]
fn a_silent_fall_back_from_the_plugin_fails_the_job() {
    let job = Job::on("Braid", 2, 1).envs([("NCCL_NET_PLUGIN", "absent"), ("NCCL_IB_DISABLE", "1")]);
    let outcome = failure_of(&job.steps("init destroy"), r#"["Socket"] instead of Braid"#);
    outcome.assert_all_logged("== destroy ok");
}

#[test]
fn touching_device_memory_crashes_unless_it_is_made_readable() {
    let job = on_socket("init touch-device destroy");
    failure_of(&job, "SIGSEGV").assert_none_logged("touch-device ok");
    job.env("SIM_DEVICE_READABLE", "1").run().unwrap();
}

#[test]
fn a_stuck_rank_ends_at_the_deadline() {
    let job = on_socket("init loop-allreduce").rank_env(1, "SIM_SKIP_AT", "3");
    failure_of(&job.deadline(Duration::from_secs(3)), "timed out").assert_none_logged("loop-allreduce ok");
}
