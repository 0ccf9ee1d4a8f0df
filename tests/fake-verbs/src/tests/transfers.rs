use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::Gid;

#[test]
fn each_opcode_moves_its_bytes_on_both_link_layers() {
    for fabric in [roce(), fabric_of(Device::infiniband("nic", 1), Device::infiniband("nic", 2))] {
        let (a, b) = connected(&fabric, |_| {});
        for (seed, opcode) in
            (1..).zip([IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND, IBV_WR_RDMA_READ])
        {
            let (from, to) = if opcode == IBV_WR_RDMA_READ { (&b, &a) } else { (&a, &b) };
            from.buffer.fill(0, BYTES - 3, seed);
            b.receive(BYTES);
            assert_eq!(a.perform(&b, opcode, BYTES - 3), IBV_WC_SUCCESS);
            to.buffer.check(0, BYTES - 3, seed).unwrap();
        }
        let (written, sent) = (b.completion(), b.completion());
        assert_eq!(
            (written.opcode, unsafe { written.__bindgen_anon_1.imm_data }),
            (IBV_WC_RECV_RDMA_WITH_IMM, 0x1234)
        );
        assert_eq!((sent.opcode, sent.byte_len as usize, sent.wr_id), (IBV_WC_RECV, BYTES - 3, 9));
        let report = fabric.report("a/nic:1");
        assert_eq!(
            [report.bytes_sent, report.bytes_received],
            [3, 1].map(|times| times * (BYTES as u64 - 3))
        );
        assert_eq!((report.doorbells, report.completions, report.requests.reads), (4, 4, 1));
        fabric.assert_no_violations();
    }
}

#[test]
fn a_message_waits_for_a_receive_as_long_as_rnr_retry_allows() {
    let fabric = roce();
    let (a, b) = connected(&fabric, |_| {});
    a.post(&b, IBV_WR_RDMA_WRITE_WITH_IMM, 0);
    assert!(a.poll().is_none() && fabric.report("b").receiver_not_ready > 0);
    b.receive(0);
    assert_eq!(a.completion().status, IBV_WC_SUCCESS);
    let (a, b) = connected(&fabric, |attr| attr.rnr_retry = 2);
    assert_eq!(a.perform(&b, IBV_WR_SEND, 0), IBV_WC_RNR_RETRY_EXC_ERR);
}

#[test]
fn device_memory_shows_a_write_only_after_a_read_through_the_same_nic() {
    let b = Host::new("b", [Device::roce("nic", "192.0.2.11")]).with(|host| host.needs_flush = true);
    let fabric = Fabric::new([Host::new("a", [Device::roce("nic", "192.0.2.10")]), b]);
    let (a, mut b) = connected(&fabric, |_| {});
    b.buffer = Buffer::device(BYTES).unwrap();
    b.mr = b.register(ALL_ACCESS);
    a.buffer.fill(0, BYTES, 1);
    assert_eq!(a.perform(&b, IBV_WR_RDMA_WRITE, BYTES), IBV_WC_SUCCESS);
    assert!(b.buffer.words().iter().all(|word| word.load(Relaxed) == 0));
    let flusher = End::new(&fabric, "b");
    let mut target = End::new(&fabric, "b");
    target.buffer = b.buffer.clone();
    target.mr = target.register(ALL_ACCESS);
    assert_eq!((flusher.connect(&target, |_| {}), target.connect(&flusher, |_| {})), (0, 0));
    assert_eq!(flusher.perform(&target, IBV_WR_RDMA_READ, 1), IBV_WC_SUCCESS);
    b.buffer.check(0, BYTES, 1).unwrap();
}

#[test]
fn adaptive_routing_places_the_end_of_a_write_first() {
    let fabric = roce();
    fabric.adaptive_routing(true);
    fabric.limit_rate("a", Some(1_000_000));
    let (a, b) = connected(&fabric, |_| {});
    a.buffer.fill(0, BYTES, 1);
    a.post(&b, IBV_WR_RDMA_WRITE, BYTES);
    let landed = |word: usize| b.buffer.words()[word].load(Relaxed) != 0;
    braid_host::wait("the last word", || Ok(landed(BYTES / 8 - 1).then_some(()))).unwrap();
    assert!(!landed(0));
    fabric.limit_rate("a", None);
    a.completion();
    b.buffer.check(0, BYTES, 1).unwrap();
}

#[test]
fn only_routable_roce_v2_crosses_a_router() {
    let fabric = fabric_of(Device::roce("nic", "192.0.2.10"), Device::roce("nic", "198.51.100.10"));
    assert_eq!(End::new(&fabric, "a").connect(&End::new(&fabric, "b"), |_| {}), libc::ETIMEDOUT);
    fabric.route_between_subnets(true);
    for (index, status) in [(3, IBV_WC_SUCCESS), (2, IBV_WC_RETRY_EXC_ERR)] {
        let (a, b) = connected(&fabric, |attr| {
            impatient(attr);
            attr.ah_attr.grh.sgid_index = index;
        });
        assert_eq!(a.perform(&b, IBV_WR_RDMA_WRITE, 8), status);
    }
}

#[test]
fn infiniband_drops_packets_without_the_partition_or_a_required_header() {
    let tenant = |lid| Device::infiniband("nic", lid).with_port(|port| port.pkeys = vec![0x7fff, 0x8001]);
    let fabric = fabric_of(tenant(1), tenant(2).with_port(|port| port.grh_required = true));
    for (pkey_index, global, status) in
        [(1, 1, IBV_WC_SUCCESS), (0, 1, IBV_WC_RETRY_EXC_ERR), (1, 0, IBV_WC_RETRY_EXC_ERR)]
    {
        let (a, b) = (End::new(&fabric, "a"), End::new(&fabric, "b"));
        for (end, peer, global) in [(&a, &b, global), (&b, &a, 1)] {
            let adjust = |attr: &mut ibv_qp_attr| {
                impatient(attr);
                (attr.pkey_index, attr.ah_attr.is_global) = (pkey_index, global);
            };
            assert_eq!(end.connect(peer, adjust), 0);
        }
        assert_eq!(a.perform(&b, IBV_WR_RDMA_WRITE, 8), status);
    }
}

#[test]
fn a_queue_pair_falls_silent_when_its_gid_moves() {
    let fabric = roce();
    let (a, b) = connected(&fabric, impatient);
    fabric.set_gids("a", [Gid::v2("192.0.2.10")]);
    assert_eq!(a.event().event_type, IBV_EVENT_GID_CHANGE);
    assert_eq!(a.perform(&b, IBV_WR_RDMA_WRITE, 8), IBV_WC_RETRY_EXC_ERR);
    assert_eq!(End::new(&fabric, "a").connect(&b, |_| {}), libc::ENODATA);
}
