//! What hardware may do and Soft-RoCE never does.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::*;
use crate::Flow;

const ADD: u32 = IBV_WR_ATOMIC_FETCH_AND_ADD;
/// Far longer than the few calls that a test makes within it.
const LONG: Duration = Duration::from_secs(60);

/// Host `b` has two NICs.
fn fabric_with(change: impl FnOnce(&mut Host)) -> Fabric {
    let b = Host::new("b", [Device::roce("nic", "192.0.2.11"), Device::roce("other", "192.0.2.12")]);
    Fabric::new([Host::new("a", [Device::roce("nic", "192.0.2.10")]), b.with(change)])
}

/// A connection from `a` to the memory of `target`, through NIC `nic` of `b`.
fn another_way_to(fabric: &Fabric, target: &End, nic: usize) -> (End, End) {
    let (a, mut b) = (End::new(fabric, "a"), End::on_device(fabric, "b", nic));
    b.buffer = target.buffer.clone();
    b.mr = b.register(ALL_ACCESS);
    assert_eq!((a.connect(&b, |_| {}), b.connect(&a, |_| {})), (0, 0));
    (a, b)
}

#[test]
fn an_acknowledged_write_to_host_memory_shows_only_when_verbs_promises_it() {
    let fabric = fabric_with(|host| host.hides_writes = true);
    let (a, b) = connected(&fabric, |_| {});
    let [same_nic, other_nic] = [0, 1].map(|nic| another_way_to(&fabric, &b, nic));
    let read = |(a, b): (&End, &End)| a.perform(b, IBV_WR_RDMA_READ, 1);
    let send = |(a, b): (&End, &End)| b.receive(0).cast_unsigned() | a.perform(b, IBV_WR_SEND, 0);
    let cases: [(&dyn Fn() -> u32, bool); 4] = [
        (&|| read((&other_nic.0, &other_nic.1)), false),
        (&|| read((&same_nic.0, &same_nic.1)), true),
        (&|| send((&same_nic.0, &same_nic.1)), false),
        (&|| send((&a, &b)), true),
    ];
    for (seed, (follow, shows)) in (1..).zip(cases) {
        a.buffer.fill(0, 64, seed);
        assert_eq!(a.perform(&b, IBV_WR_RDMA_WRITE, 64), IBV_WC_SUCCESS);
        assert_eq!(follow(), IBV_WC_SUCCESS);
        assert_eq!(b.buffer.check(0, 64, seed).is_ok(), shows, "case {seed}");
    }
}

#[test]
fn adds_are_lost_between_two_nics_or_a_nic_and_the_cpu_but_not_within_one_nic() {
    for (second_nic, total) in [(Some(0), 10), (Some(1), 5), (None, 5)] {
        let fabric = fabric_with(|host| host.atomic_gap = LONG);
        let (a, b) = connected(&fabric, |_| {});
        let second = second_nic.map(|nic| another_way_to(&fabric, &b, nic));
        a.post(&b, ADD, 8);
        match &second {
            Some((a, b)) => a.post(b, ADD, 8),
            None => drop(b.buffer.words()[0].fetch_add(5, Relaxed)),
        }
        assert!(a.poll().is_none());
        // Deregistering waits for the NIC.
        for end in second.iter().map(|pair| &pair.1).chain([&b]) {
            unsafe { fake_ibv_dereg_mr(end.mr) };
        }
        assert_eq!(b.buffer.words()[0].load(Relaxed), total);
    }
}

#[test]
fn a_slow_atomic_is_visible_once_it_completes() {
    let fabric = fabric_with(|host| host.atomic_gap = Duration::from_millis(2));
    let (a, b) = connected(&fabric, |_| {});
    for total in [5, 10, 15] {
        assert_eq!((a.perform(&b, ADD, 8), b.buffer.words()[0].load(Relaxed)), (IBV_WC_SUCCESS, total));
    }
}

#[test]
fn no_more_reads_are_in_flight_than_max_rd_atomic() {
    let fabric = roce();
    let (a, b) = connected(&fabric, |attr| (attr.max_rd_atomic, attr.max_dest_rd_atomic) = (3, 3));
    fabric.flow("b", "a", Flow::Hold);
    (0..DEPTH).for_each(|_| a.post(&b, IBV_WR_RDMA_READ, 8));
    fabric.restore("b");
    (0..DEPTH).for_each(|_| assert_eq!(a.completion().status, IBV_WC_SUCCESS));
    assert_eq!(fabric.report("a").queue_pairs[0].peak_fetches, 3);
}

#[test]
fn a_delayed_device_or_queue_pair_is_overtaken() {
    let delays: [fn(&Fabric, &End); 2] = [
        |fabric, _| fabric.delay("b/nic", LONG),
        |fabric, a| fabric.delay_queue_pair("a", unsafe { (*a.qp).qp_num }, LONG),
    ];
    for delay in delays {
        let fabric = fabric_with(|_| {});
        let (a, b) = connected(&fabric, |_| {});
        let (fast, target) = another_way_to(&fabric, &b, 1);
        delay(&fabric, &a);
        a.post(&b, ADD, 8);
        assert_eq!(fast.perform(&target, ADD, 8), IBV_WC_SUCCESS);
        assert_eq!((a.poll().is_some(), b.buffer.words()[0].load(Relaxed)), (false, 5));
    }
}

#[test]
fn packets_keep_their_order_when_a_delay_ends() {
    let fabric = roce();
    let (a, b) = connected(&fabric, |_| {});
    for delay in [20, 0] {
        fabric.delay("b", Duration::from_millis(delay));
        a.post(&b, IBV_WR_RDMA_WRITE, 8);
    }
    assert_eq!([a.completion().status, a.completion().status], [IBV_WC_SUCCESS; 2]);
    assert_eq!(fabric.report("b").bytes_received, 16);
}

#[test]
fn a_cut_can_lose_only_requests_or_only_answers() {
    for (flow, total) in [(Flow::DropRequests, 0), (Flow::DropAnswers, 5)] {
        let fabric = roce();
        let (a, b) = connected(&fabric, impatient);
        fabric.flow_both_ways("b", flow);
        assert_eq!((a.perform(&b, ADD, 8), b.buffer.words()[0].load(Relaxed)), (IBV_WC_RETRY_EXC_ERR, total));
    }
}
