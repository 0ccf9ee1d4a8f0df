//! NCCL's built-in transport on the fake. What passes or fails here does so for stock code too.

use braid_fake_verbs::{Device, Steering};

use crate::job::{Job, changed, hosts, infiniband, mixed, plugin_error, rails, roce};
use crate::rank::{Kind, Order, Table};

#[test]
fn stock_nccl_moves_each_kind_of_memory_over_each_kind_of_port() {
    let bond = |address| [Device::bond("mlx5_bond_0", address, 2, Steering::Hash)];
    for hosts in [roce(), infiniband(), hosts(bond("192.0.2.10"), bond("192.0.2.11"))] {
        let mut job = Job::of(Table::Stock, changed(hosts, |host| host.needs_flush = true), [&[]; 2]);
        job.fabric.adaptive_routing(true);
        job.link(0, 0);
        for kind in [Kind::Host, Kind::PeerMemory, Kind::DmaBuf] {
            job.carry(0, kind);
        }
        assert_eq!([job.a.ask(Order::Finish), job.b.ask(Order::Finish)], [Ok(()), Ok(())]);
        assert_eq!(job.fabric.report("*").live.queue_pairs, 0);
    }
}

#[test]
fn stock_nccl_stripes_a_fused_device_with_out_of_order_receives() {
    let settings = [("NCCL_IB_OOO_RQ", "1"), ("NCCL_IB_ADAPTIVE_ROUTING", "1"), ("NCCL_IB_USE_INLINE", "1")];
    let hosts = changed(hosts(rails(2, 10), rails(2, 11)), |host| {
        host.devices.iter_mut().for_each(|device| device.out_of_order_receives = 8192);
    });
    let mut job = Job::of(Table::Stock, hosts, [&settings; 2]);
    job.link_fused(&[0, 1]);
    job.carry(0, Kind::Host);
    assert_eq!(job.seen("a", |pair| (pair.out_of_order, pair.bytes_posted > 0)), [(true, true)]);
}

#[test]
fn stock_nccl_reads_stale_device_memory_when_its_flush_is_off() {
    let settings = [("NCCL_GDR_FLUSH_DISABLE", "1")];
    let mut job = Job::of(Table::Stock, changed(roce(), |host| host.needs_flush = true), [&settings; 2]);
    job.link(0, 0);
    let plan = braid_host::traffic::Plan::new(&[4096], 1);
    let [_, received] = job.try_carry(0, &plan, Kind::PeerMemory);
    assert!(received.unwrap_err().contains("wrong data"));
}

#[test]
fn stock_nccl_fails_with_retry_exceeded_on_a_gid_that_is_not_routed() {
    let settings = [("NCCL_IB_GID_INDEX", "2"), ("NCCL_IB_TIMEOUT", "10")];
    let hosts = hosts(rails(1, 10), [Device::roce("mlx5_0", "198.51.100.10")]);
    let mut job = Job::of(Table::Stock, hosts, [&settings; 2]);
    job.fabric.route_between_subnets(true);
    job.link(0, 0);
    plugin_error::<()>(job.b.ask(Order::Receive(0, mixed(), Kind::Host)));
    assert!(job.fabric.report("b").failed_completions > 0);
}
