//! The one-sided steps, shown with NCCL's own RMA and GIN proxy on the fake verbs library.

use std::time::Duration;

use braid_fake_verbs::{Device, Fabric, Flow, Host};
use braid_rig::nccl::{Job, Outcome};

/// A job of NCCL's own transports, with a host of one NIC for each node.
fn stock(nodes: usize, ranks_per_node: usize, change: impl Fn(&mut Host)) -> (Fabric, Job) {
    let nic = |node| Device::roce("mlx5_0", &format!("10.0.0.{}", node + 1));
    let fabric =
        Fabric::new((0..nodes).map(|node| Host::new(&format!("h{node}"), [nic(node)]).with(&change)));
    let settings = [("NCCL_GIN_TYPE", "2"), ("NCCL_CTA_POLICY", "2"), ("NCCL_NET_GDR_LEVEL", "SYS")];
    let job = Job::on_builtin("IB", nodes, ranks_per_node).envs(settings);
    let job = (0..nodes).fold(job, |job, node| job.node_envs(node, &fabric.env(&format!("h{node}"))));
    (fabric, job)
}

#[track_caller]
fn passes(fabric: &Fabric, job: &Job) -> Outcome {
    let outcome = job.run().unwrap();
    fabric.assert_no_violations();
    outcome
}

#[track_caller]
fn assert_failed_with(outcome: &Outcome, reasons: &[&str]) {
    let gives_reason = |line: &str| reasons.iter().any(|reason| line.contains(reason));
    assert!(outcome.failure.is_some() && outcome.lines_with("FAILED").any(gives_reason), "{outcome}");
}

#[test]
fn stock_rma_passes_every_host_step() {
    let (fabric, job) = stock(2, 2, |_| {});
    let job = job.steps("init window put put-storm allgather alltoall loop-put unwindow destroy");
    let outcome = passes(&fabric, &job.envs([("SIM_PUTS", "1200"), ("SIM_ITERS", "12")]));
    assert_eq!(outcome.figures("loop-put:", "rounds"), [12.0; 4]);
    outcome.assert_none_logged("kernel:");
    assert!(fabric.report("h0").requests.atomics > 1212);
}

#[test]
fn stock_gin_passes_every_device_step() {
    let (fabric, job) = stock(3, 1, |host| host.needs_flush = true);
    let job =
        job.steps("init gin-barriers gin-overtake gin-loop gin-rate window gin-beside-rma unwindow destroy");
    let outcome =
        passes(&fabric, &job.envs([("SIM_CONTEXTS", "2"), ("SIM_ITERS", "8"), ("SIM_PUTS", "200")]));
    outcome.assert_all_logged("gin: reported=2 backend=2").assert_all_logged("gin-overtake: weak=0 strong=0");
    assert_eq!(outcome.figures("gin-rate:", "puts"), [200.0; 3]);
    assert!(fabric.report("h0").requests.reads > 0);
}

#[test]
fn a_lost_put_fails_the_step_that_made_it() {
    for (steps, length) in [("window put-storm", 32), ("gin", (8 << 10) - 60), ("gin-barriers", 64 << 10)] {
        let (fabric, job) = stock(2, 1, |_| {});
        fabric.lose_writes("h1", length);
        let job = job.steps(&format!("init {steps}")).envs([("SIM_PUTS", "10"), ("SIM_CONTEXTS", "1")]);
        assert_failed_with(&job.attempt().unwrap(), &["wrong data"]);
    }
}

#[test]
fn a_signal_that_applies_twice_fails_the_step() {
    let (fabric, job) = stock(2, 1, |_| {});
    fabric.repeat_next_add("h1");
    let outcome = job.steps("init window put-storm").env("SIM_PUTS", "1").attempt().unwrap();
    assert_failed_with(&outcome, &["more signals arrived than rank 0 sent"]);
}

#[test]
fn a_drill_runs_until_it_is_told_and_sees_a_pause_or_a_repeated_signal() {
    let folder = tempfile::tempdir().unwrap();
    for (step, repeats) in [("loop-put", false), ("gin-loop", true)] {
        let (fabric, job) = stock(2, 1, |_| {});
        let end = folder.path().join(step);
        let job = job.steps(&format!("init {step}")).env("SIM_UNTIL", end.to_str().unwrap());
        let mut running = job.env("SIM_CONTEXTS", "1").start().unwrap();
        for _ in 0..2 {
            while !running.next_line(Duration::from_secs(300)).unwrap().unwrap().ends_with(": running") {}
        }
        if repeats {
            fabric.repeat_next_add("h1");
        }
        fabric.flow_both_ways("h1", Flow::Hold);
        std::thread::sleep(Duration::from_millis(300));
        fabric.restore("h1");
        std::fs::write(end, "").unwrap();
        let outcome = running.finish().unwrap();
        if repeats {
            assert_failed_with(&outcome, &["instead of"]);
        } else {
            assert!(
                outcome
                    .passed()
                    .unwrap()
                    .figures(step, "longest_pause_ms")
                    .iter()
                    .any(|&pause| pause > 100.0)
            );
        }
    }
}

#[test]
fn a_put_beyond_its_window_surfaces_as_an_error() {
    let (_fabric, job) = stock(2, 1, |_| {});
    job.steps("init gin-bad abort").run().unwrap().assert_all_logged("gin-bad: error=");
}
