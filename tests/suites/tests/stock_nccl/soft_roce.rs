//! Braid on real libibverbs and the kernel's Soft-RoCE, in the lab guest.

use braid_rig::lab::network::Cut;
use braid_rig::lab::{Guest, network};
use braid_rig::nccl::Job;
use braid_suites::{Process, drill};

use crate::NET_STEPS_BYTES;

fn job() -> Job {
    // The kernel cannot register memory that the CPU may not touch.
    Job::on_braid(2, 1).envs([("BRAID_TRANSPORT", "rdma"), ("SIM_DEVICE_READABLE", "1")])
}

#[test]
fn rdma_packets_carry_every_byte_between_two_nodes() {
    const PACKET_BYTES: u64 = 4096;
    job().command().unwrap();
    Process::new().run_in(&Guest::new(), (), |(), _| {
        let rails = network::rails(1).unwrap();
        let outcome = job().over(&rails).run().unwrap();
        outcome.assert_all_logged("Using network Braid");
        // NCCL's own RMA warns that a software device has no PCI path.
        assert!(outcome.lines_with("NCCL WARN").all(|line| line.contains("ncclIbGetPciPath")), "{outcome}");
        for device in &rails[0].devices {
            let packets = [device.sent_packets().unwrap(), device.received_packets().unwrap()];
            assert!(packets.iter().all(|count| count * PACKET_BYTES >= NET_STEPS_BYTES), "{packets:?}");
        }
    });
}

#[test]
fn an_all_reduce_loop_stays_right_while_fused_rails_are_cut_and_restored() {
    drill::job().command().unwrap();
    Process::new().run_in(&Guest::new(), (), |(), _| {
        let cuts = [(0, Cut::Silent), (1, Cut::Unplug)];
        let outcome = drill::run(&cuts, |event| println!("{event}")).unwrap();
        for (rank, log) in outcome.logs.iter().enumerate() {
            assert!(log.contains(&format!("rxe{rank}+rxe{} to", 2 + rank)), "rank {rank} sent on no fusion");
            for (rail, _) in cuts {
                let device = format!("strand rxe{}:", 2 * rail + rank);
                let counts: Vec<_> = log.lines().filter(|line| line.contains(&device)).collect();
                let came_back = |line: &&str| !line.contains(" 0 losses") && !line.contains(" 0 returns");
                assert!(counts.iter().any(came_back), "rank {rank} counted no loss and return: {counts:#?}");
            }
        }
    });
}
