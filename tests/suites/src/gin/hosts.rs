//! Hosts of the fake verbs library for a job's nodes.

use braid_fake_verbs::{Device, Fabric, Host};
use braid_rig::nccl::Job;

/// Hosts `h0`, `h1` and so on, each with one NIC.
pub fn fabric_of(hosts: usize, nic: fn(&str) -> Device, change: fn(&mut Host)) -> Fabric {
    let host = |node| Host::new(&format!("h{node}"), [nic(&format!("10.0.0.{}", node + 1))]);
    Fabric::new((0..hosts).map(|node| host(node).with(change)))
}

/// A NIC that is no bond.
pub fn plain(address: &str) -> Device {
    Device::roce("mlx5_0", address)
}

/// Puts each of a job's nodes on its host.
pub fn on(fabric: &Fabric, nodes: usize, job: Job) -> Job {
    let job = job.env("NCCL_NET_GDR_LEVEL", "SYS");
    (0..nodes).fold(job, |job, node| job.node_envs(node, &fabric.env(&format!("h{node}"))))
}
