//! Braid on the fake verbs library, with device memory that the CPU cannot touch.
//!
//! NCCL's own `IB` goes through the same checks, which shows that the fake and the checks are fair.

use braid_fake_verbs::{Device, Fabric, Host, Region};
use braid_rig::nccl::{Job, Outcome};

use crate::{ABORT_STEPS, NET_STEPS_BYTES};

const HOSTS: [&str; 2] = ["a", "b"];

fn braid() -> Job {
    Job::on_braid(2, 1).env("BRAID_TRANSPORT", "rdma")
}

fn stock() -> Job {
    Job::on_builtin("IB", 2, 1)
}

/// Two hosts, each with `nics` RoCE devices.
fn fabric(nics: usize, change: impl Fn(&mut Host)) -> Fabric {
    Fabric::new(HOSTS.into_iter().zip(1..).map(|(name, number)| {
        let nic = |nic| Device::roce(&format!("mlx5_{nic}"), &format!("10.0.{nic}.{number}"));
        Host::new(name, (0..nics).map(nic)).with(&change)
    }))
}

fn on(fabric: &Fabric, job: Job) -> Job {
    let job = job.env("NCCL_NET_GDR_LEVEL", "SYS");
    HOSTS.into_iter().enumerate().fold(job, |job, (node, host)| job.node_envs(node, &fabric.env(host)))
}

#[track_caller]
fn passes(fabric: &Fabric, job: Job) -> Outcome {
    let outcome = on(fabric, job).run();
    fabric.assert_no_violations();
    outcome.unwrap()
}

#[derive(Clone, Copy, PartialEq)]
enum GpuDirect {
    PeerMemory,
    DmaBuf,
}

/// Writes to device memory stay invisible until they are flushed, so a missing flush gives wrong data.
fn flushing_fabric(nics: usize, route: GpuDirect) -> Fabric {
    fabric(nics, |host| {
        host.needs_flush = true;
        host.dma_buf = route == GpuDirect::DmaBuf;
        host.peer_memory = host.peer_memory.filter(|_| route == GpuDirect::PeerMemory);
    })
}

/// Runs all the net steps on a GPU that NCCL flushes for, over one device made of `nics`.
#[track_caller]
fn moves_device_memory(job: Job, nics: usize, route: GpuDirect) {
    let fabric = flushing_fabric(nics, route);
    let job = if nics > 1 { job.env("NCCL_NET_FORCE_MERGE", "mlx5_0,mlx5_1") } else { job };
    let outcome = passes(&fabric, job.env("SIM_CC", "80"));
    outcome.assert_none_logged("NCCL WARN").assert_all_logged("/GDRDMA");
    outcome.assert_all_logged("route:nic-sendrecv").assert_all_logged("route:nic-allreduce");
    if nics > 1 {
        // The fused device comes after its members in the list.
        let fused = format!("/{nics}/GDRDMA");
        assert!(outcome.lines_with(" via NET/").all(|line| line.contains(&fused)), "{outcome}");
    }
    for host in HOSTS {
        let received = fabric.report(host).bytes_received;
        assert!(
            (NET_STEPS_BYTES..NET_STEPS_BYTES * 11 / 10).contains(&received),
            "{host} got {received} bytes"
        );
        for nic in 0..nics {
            let place = format!("{host}/mlx5_{nic}");
            let report = fabric.report(&place);
            assert!(report.bytes_received > 1 << 20, "{place} got {} bytes", report.bytes_received);
            assert!(report.requests.reads > 0, "{place} made no flush read");
            assert_eq!(report.unflushed_writes, 0, "{place}");
            let on_device: Vec<&Region> =
                report.regions.iter().filter(|region| region.device_memory).collect();
            assert!(on_device.iter().any(|region| region.length >= 12 << 20), "{place} had no user buffer");
            assert!(on_device.iter().all(|region| region.dma_buf == (route == GpuDirect::DmaBuf)), "{place}");
        }
    }
}

#[test]
fn device_memory_moves_and_is_flushed_by_peer_memory() {
    moves_device_memory(braid(), 1, GpuDirect::PeerMemory);
}

#[test]
fn device_memory_moves_and_is_flushed_by_dma_buf() {
    moves_device_memory(braid(), 1, GpuDirect::DmaBuf);
}

#[test]
fn a_fused_device_uses_and_flushes_both_members() {
    moves_device_memory(braid(), 2, GpuDirect::PeerMemory);
    moves_device_memory(braid(), 2, GpuDirect::DmaBuf);
}

#[test]
fn stock_ib_passes_the_same_checks() {
    moves_device_memory(stock(), 1, GpuDirect::PeerMemory);
    moves_device_memory(stock(), 1, GpuDirect::DmaBuf);
    moves_device_memory(stock(), 2, GpuDirect::DmaBuf);
}

#[test]
fn stock_ib_without_its_flush_gives_wrong_data() {
    let fabric = flushing_fabric(1, GpuDirect::PeerMemory);
    let job = stock().envs([("SIM_CC", "80"), ("NCCL_GDR_FLUSH_DISABLE", "1")]);
    let outcome = on(&fabric, job).attempt().unwrap();
    assert!(outcome.lines_with("wrong data").next().is_some(), "{outcome}");
}

#[test]
fn infiniband_carries_the_job() {
    let hosts =
        HOSTS.into_iter().zip(1..).map(|(name, lid)| Host::new(name, [Device::infiniband("mlx5_0", lid)]));
    let fabric = Fabric::new(hosts);
    passes(&fabric, braid()).assert_none_logged("NCCL WARN");
    assert!(HOSTS.iter().all(|host| fabric.report(host).bytes_received >= NET_STEPS_BYTES));
}

#[test]
fn nccl_can_bootstrap_through_the_plugin() {
    // With no transfer of the job's own, only the bootstrap can make the difference.
    let bytes_of_init = |enabled| {
        let fabric = fabric(1, |_| {});
        passes(&fabric, braid().env("NCCL_OOB_NET_ENABLE", enabled).steps("init destroy"));
        fabric.report("a").bytes_received
    };
    assert!(bytes_of_init("1") > bytes_of_init("0"));
    passes(&fabric(1, |_| {}), braid().env("NCCL_OOB_NET_ENABLE", "1")).assert_none_logged("NCCL WARN");
}

#[test]
fn a_new_communicator_works_after_an_abort() {
    passes(&fabric(1, |_| {}), braid().steps(ABORT_STEPS)).assert_all_logged("== abort ok");
}

/// Puts with signals go through NCCL's own RMA, between transfers on the job's network.
#[track_caller]
fn works_beside_builtin_rma(job: Job) {
    let fabric = fabric(1, |_| {});
    // GIN's default on mlx5 programs the NIC directly, which the fake cannot play. Type 2 is its proxy.
    let job = job.env("NCCL_GIN_TYPE", "2");
    let outcome = passes(&fabric, job.steps("init window put allreduce put sendrecv unwindow destroy"));
    outcome.assert_all_logged("RMA/Plugin: Assigned plugin RMA_IB_PROXY");
    outcome.assert_all_logged("GIN/Plugin: Assigned plugin RMA_IB_PROXY type 2");
    for host in HOSTS {
        assert!(fabric.report(host).requests.atomics >= 8, "{host} did not signal through its NIC");
    }
}

#[test]
fn nccls_own_rma_and_gin_work_beside_braid() {
    works_beside_builtin_rma(braid());
}

#[test]
fn stock_ib_works_beside_the_same_rma_and_gin() {
    works_beside_builtin_rma(stock());
}
