//! The one-sided steps, shown with NCCL's own RMA and GIN proxy on the fake verbs library.

use braid_fake_verbs::{Device, Fabric, Host};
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

#[test]
fn stock_rma_passes_every_host_step() {
    let (fabric, job) = stock(2, 2, |_| {});
    let job = job.steps("init window put put-storm allgather alltoall loop-put unwindow destroy");
    let outcome = passes(&fabric, &job.envs([("SIM_PUTS", "1200"), ("SIM_ITERS", "12")]));
    assert_eq!(outcome.figures("loop-put:", "rounds"), [12.0; 4]);
    outcome.assert_none_logged("kernel:");
    assert!(fabric.report("h0").requests.atomics > 1212);
}
