//! The GIN plugin: under stock NCCL and its device headers, and on its own for what those never do.

mod descriptors;
mod headers;
mod life_cycle;
mod numa;
mod paths;
mod selection;
mod threads;

use braid_fake_verbs::{Device, Fabric, Host};
use braid_rig::nccl::Job;
use braid_suites::gin::Route;
use braid_suites::{Body, gin};

/// Runs ranks that are threads over TCP, and then over two fake NICs of one host.
fn on_both_transports(body: Body<()>) {
    gin::process("tcp").run((), body);
    let nics = [Device::roce("mlx5_0", "10.0.0.1"), Device::roce("mlx5_1", "10.0.0.2")];
    let fabric = Fabric::new([Host::new("a", nics)]);
    gin::process("rdma").envs(fabric.env("a")).run((), body);
    fabric.assert_no_violations();
    assert!(fabric.report("a").bytes_received > 0);
}

/// Hosts `h0`, `h1` and so on, each with one NIC.
fn fabric_of(hosts: usize, nic: fn(&str) -> Device, change: fn(&mut Host)) -> Fabric {
    let host = |node| Host::new(&format!("h{node}"), [nic(&format!("10.0.0.{}", node + 1))]);
    Fabric::new((0..hosts).map(|node| host(node).with(change)))
}

/// Its GPUs see a write only once it has been flushed.
fn fabric(hosts: usize, nic: fn(&str) -> Device) -> Fabric {
    fabric_of(hosts, nic, |host| host.needs_flush = true)
}

fn plain(address: &str) -> Device {
    Device::roce("mlx5_0", address)
}

/// Puts each of a job's nodes on its host.
fn on(fabric: &Fabric, nodes: usize, job: Job) -> Job {
    let job = job.env("NCCL_NET_GDR_LEVEL", "SYS");
    (0..nodes).fold(job, |job, node| job.node_envs(node, &fabric.env(&format!("h{node}"))))
}

const BOTH_ROUTES: [Route; 2] = [Route::Queues, Route::Proxy];
