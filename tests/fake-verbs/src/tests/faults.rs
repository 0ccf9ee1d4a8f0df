use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::*;
use crate::{Call, Flow};

#[test]
fn a_silent_loss_ends_in_retry_exceeded_after_the_timer_and_flushes_the_rest() {
    let fabric = roce();
    let (a, b) = connected(&fabric, |attr| (attr.timeout, attr.retry_cnt) = (12, 2));
    fabric.cut("b");
    let start = Instant::now();
    a.post(&b, IBV_WR_RDMA_WRITE, 8);
    assert_eq!(a.post_with(&b, IBV_WR_RDMA_WRITE, 8, |request, _| request.send_flags = 0), 0);
    assert_eq!([a.completion().status, a.completion().status], [IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR]);
    assert!(start.elapsed() >= Duration::from_nanos(3 * (4096 << 12)));
    assert_eq!(fabric.report("b").bytes_received, 0);
}

#[test]
fn a_lost_acknowledgement_leaves_the_data_delivered_exactly_once() {
    let fabric = roce();
    let (a, b) = connected(&fabric, |attr| attr.timeout = 16);
    fabric.flow("b", "a", Flow::Drop);
    b.receive(0);
    b.receive(0);
    a.post(&b, IBV_WR_RDMA_WRITE_WITH_IMM, 0);
    a.post(&b, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    assert_eq!(b.completion().status, IBV_WC_SUCCESS);
    assert!(a.poll().is_none());
    a.buffer.words()[0].store(99, Relaxed);
    fabric.restore("b");
    assert_eq!([a.completion().status, a.completion().status], [IBV_WC_SUCCESS; 2]);
    assert_eq!([&a, &b].map(|end| end.buffer.words()[0].load(Relaxed)), [0, 5]);
    assert!(b.poll().is_none());
}

#[test]
fn a_held_write_lands_late_unless_the_responder_has_shut_its_end() {
    for shut in [false, true] {
        let fabric = roce();
        let (a, b) = connected(&fabric, impatient);
        fabric.flow("a", "b", Flow::Hold);
        a.buffer.fill(0, 64, 1);
        assert_eq!(a.perform(&b, IBV_WR_RDMA_WRITE, 64), IBV_WC_RETRY_EXC_ERR);
        assert_eq!(unsafe { fake_ibv_destroy_qp(a.qp) }, 0);
        assert!(b.buffer.check(0, 64, 1).is_err());
        if shut {
            assert_eq!(b.modify(Default::default(), IBV_QPS_ERR, IBV_QP_STATE), 0);
        }
        fabric.restore("a");
        assert_eq!(b.buffer.check(0, 64, 1).is_err(), shut);
    }
}

#[test]
fn every_context_hears_of_its_port_and_its_device() {
    let fabric = roce();
    let ends = [End::new(&fabric, "a"), End::new(&fabric, "a")];
    fabric.set_up("a/nic:1", false);
    fabric.set_up("a/nic:1", true);
    fabric.device_fatal("a/nic");
    for end in ends {
        let events =
            [(); 3].map(|()| end.event()).map(|event| (event.event_type, unsafe { event.element.port_num }));
        assert_eq!(
            events,
            [(IBV_EVENT_PORT_ERR, 1), (IBV_EVENT_PORT_ACTIVE, 1), (IBV_EVENT_DEVICE_FATAL, 0)]
        );
        assert_eq!((end.new_pair(|_| {}).is_null(), errno()), (true, libc::EIO));
    }
}

#[test]
fn injected_failures_come_when_and_as_often_as_asked() {
    let fabric = roce();
    let (a, b) = connected(&fabric, |_| {});
    fabric.fail("a", Call::RegMr, libc::ENOMEM, 2);
    assert_eq!([(); 3].map(|()| a.register(ALL_ACCESS).is_null()), [true, true, false]);
    fabric.fail_completion("a", IBV_WC_LOC_PROT_ERR, 1);
    let statuses = [(); 3].map(|()| a.perform(&b, IBV_WR_RDMA_WRITE, 8));
    assert_eq!(statuses, [IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR]);
    fabric.assert_no_violations();
}

#[test]
fn queue_pairs_share_their_ports_rate() {
    let fabric = roce();
    fabric.limit_rate("b", Some(40_000_000));
    let links = [connected(&fabric, |_| {}), connected(&fabric, |_| {})];
    let start = Instant::now();
    links.iter().for_each(|(a, b)| a.post(b, IBV_WR_RDMA_WRITE, BYTES));
    links.iter().for_each(|(a, _)| assert_eq!(a.completion().status, IBV_WC_SUCCESS));
    assert!(start.elapsed().as_secs_f64() >= (2 * 8 * BYTES) as f64 / 40e6);
}
