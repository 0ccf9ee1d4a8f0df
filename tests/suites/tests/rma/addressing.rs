//! One-sided queue pairs get the addresses, classes and limits that the net plugin's do.

use std::collections::BTreeSet;

use braid_fake_verbs::{Call, Device, Install};
use braid_host::one_sided::Caller;
use braid_host::rma::{Config, Context, ONE_CONTEXT};
use braid_suites::Channel;
use braid_suites::rma::{Kind, Rank};

use crate::operations::{everything, exercise};
use crate::rig::{Rig, assert_refused, changed, hosts};

fn briefly(traffic_class: i32, parent: &mut Channel) {
    exercise(&mut Rank::join(parent), Config { traffic_class, ..ONE_CONTEXT }, [Kind::Device; 2], &[4096]);
}

#[test]
fn f09_rails_that_cannot_reach_each_other_fail_with_both_addresses_and_a_hint() {
    let rig =
        Rig::fake(hosts(2, 2)).env("NCCL_IB_MQP_RETRY_CNT", "2").env("NCCL_IB_MQP_RETRY_SLEEP_MSEC", "10");
    rig.run((), |(), parent| {
        let mut rank = Rank::join(parent);
        let crossed = rank.connect(rank.index, Caller::Gin).and_then(|team| Context::new(&team, ONE_CONTEXT));
        assert_refused(
            crossed,
            &["10.0.0.1", "10.0.1.2", "mlx5_0", "mlx5_1", "node-0", "node-1", "NCCL_CROSS_NIC=0"],
        );
        exercise(&mut rank, ONE_CONTEXT, [Kind::Host; 2], &[8]);
    });
}

#[test]
fn f09_a_passing_fault_is_retried() {
    let rig = Rig::fake(hosts(2, 1));
    rig.fabric().fail("*", Call::ModifyQpToRtr, libc::ETIMEDOUT, 1);
    rig.run(-1, briefly);
}

#[test]
fn f11_the_route_header_and_the_partition_reach_every_queue_pair() {
    for demands in [[false, false], [true, true], [true, false]] {
        let hosts = changed(hosts(2, 1), |rank, host| {
            host.devices = vec![Device::infiniband("mlx5_0", [1, 2][rank]).with_port(|port| {
                (port.grh_required, port.pkeys) = (demands[rank], vec![0x7fff, 0x8001]);
            })];
        });
        let rig = Rig::fake(hosts).env("NCCL_IB_PKEY", "1");
        rig.run(-1, briefly);
        for pair in rig.queue_pairs("*") {
            assert!(pair.pkey_index == 1 && pair.dlid != 0, "{pair:?}");
            assert!(pair.loopback || pair.global == demands.contains(&true), "{pair:?}");
        }
    }
}

#[test]
fn f14_the_one_sided_class_wins_over_the_general_one_and_that_over_the_config() {
    let (general, fifo) = (("NCCL_IB_TC", "106"), ("NCCL_IB_FIFO_TC", "192"));
    let cases: [(&[_], i32, u8); 6] = [
        (&[("NCCL_GIN_IB_TC", "136"), general, fifo], 96, 136),
        (&[general, fifo], 96, 106),
        (&[], 96, 96),
        (&[], -1, 0),
        (&[], i32::MIN, 0),
        (&[], 256, 0),
    ];
    for (settings, configured, class) in cases {
        let rig =
            Rig::fake(changed(hosts(2, 1), |_, host| host.devices[0].ports[0].traffic_class = Some(236)));
        let rig = settings.iter().fold(rig, |rig, (name, value)| rig.env(name, value));
        rig.run(configured, briefly);
        // Both ends of a queue pair send payload, since one answers gets.
        let pairs = rig.queue_pairs("*").into_iter().filter(|pair| !pair.loopback);
        assert_eq!(
            BTreeSet::from_iter(pairs.map(|pair| pair.traffic_class)),
            [class].into(),
            "{settings:?}, {configured}"
        );
    }
}

#[test]
fn f15_a_plain_roce_card_works_without_mlx5_ece_atomics_or_much_room() {
    for (inline, depth) in [(96, 32_768), (0, 256)] {
        let hosts = changed(hosts(2, 1), |_, host| {
            host.libmlx5 = Install::Absent;
            let nic = &mut host.devices[0];
            (nic.name, nic.ports[0].lid) = ("rocep1s0f0".into(), 1);
            (nic.mlx5, nic.atomics, nic.ece, nic.max_inline) = (false, false, None, inline);
            (nic.max_qp_wr, nic.max_cqe, nic.max_sge, nic.max_rd_atomic) = (depth, 4 * depth, 1, 1);
        });
        let rig = Rig::fake(hosts);
        assert_eq!(rig.run([Kind::Device; 2], everything).warnings(), [""; 0]);
        assert_eq!(rig.fabric().report("*").requests.atomics, 0);
    }
}
