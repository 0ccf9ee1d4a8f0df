use std::collections::BTreeSet;

use super::*;
use crate::Steering;

fn bonded(steering: Steering) -> Fabric {
    fabric_of(Device::bond("nic", "192.0.2.10", 2, steering), Device::bond("nic", "192.0.2.11", 2, steering))
}

/// The members that a write on the newest queue pair leaves by and arrives at.
fn members(fabric: &Fabric, a: &End, b: &End) -> (usize, usize) {
    assert_eq!(a.perform(b, IBV_WR_RDMA_WRITE, 8), IBV_WC_SUCCESS);
    fabric.report("a").queue_pairs.last().unwrap().members.unwrap()
}

#[test]
fn affinity_is_dealt_in_turn_can_be_set_and_avoids_a_dead_member() {
    let fabric = bonded(Steering::Affinity);
    for dealt in [0, 1, 0] {
        let (a, b) = connected(&fabric, |_| {});
        assert_eq!(members(&fabric, &a, &b).0, dealt);
    }
    let (a, b) = connected(&fabric, |_| {});
    assert_eq!(unsafe { fake_mlx5dv_modify_qp_lag_port(a.qp, 1) }, 0);
    assert_eq!(members(&fabric, &a, &b).0, 0);
    fabric.set_up("a/nic#0", false);
    assert_eq!(members(&fabric, &a, &b).0, 1);
    let (mut set, mut active) = (0, 0);
    assert_eq!(
        (unsafe { fake_mlx5dv_query_qp_lag_port(a.qp, &mut set, &mut active) }, set, active),
        (0, 1, 2)
    );
    assert_eq!(["a/nic#0", "a/nic#1"].map(|member| fabric.report(member).bytes_sent), [24, 16]);
}

#[test]
fn affinity_set_early_is_refused_lost_or_unsupported() {
    for (steering, errno) in [
        (Steering::Affinity, libc::EINVAL),
        (Steering::AffinityLostAtRts, 0),
        (Steering::FixedAffinity, libc::EOPNOTSUPP),
    ] {
        let fabric = bonded(steering);
        let (a, b) = (End::new(&fabric, "a"), End::new(&fabric, "b"));
        assert_eq!(unsafe { fake_mlx5dv_modify_qp_lag_port(a.qp, 2) }, errno);
        assert_eq!((a.connect(&b, |_| {}), b.connect(&a, |_| {})), (0, 0));
        assert_eq!(members(&fabric, &a, &b).0, 0);
    }
}

#[test]
fn the_two_ends_hash_the_source_port_independently() {
    let fabric = bonded(Steering::Hash);
    let (a, b) = connected(&fabric, |attr| attr.ah_attr.grh.flow_label = 0x4_0123);
    assert_eq!(fabric.report("a").queue_pairs[0].udp_source_port, 0xc133);
    let drawn = (0xc000..0xc040).map(|port| {
        assert_eq!(unsafe { fake_mlx5dv_modify_qp_udp_sport(a.qp, port) }, 0);
        members(&fabric, &a, &b)
    });
    assert_eq!(drawn.collect::<BTreeSet<_>>().len(), 4);
}
