//! Braid on real libibverbs and the kernel's Soft-RoCE, in the lab guest.

use braid_rig::lab::{Guest, network};
use braid_rig::nccl::Job;
use braid_suites::Process;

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
        let rail = network::rails(1).unwrap().remove(0);
        let outcome = job().over(&rail).run().unwrap();
        outcome.assert_all_logged("Using network Braid");
        // NCCL's own RMA warns that a software device has no PCI path.
        assert!(outcome.lines_with("NCCL WARN").all(|line| line.contains("ncclIbGetPciPath")), "{outcome}");
        for device in &rail.devices {
            let packets = [device.sent_packets().unwrap(), device.received_packets().unwrap()];
            assert!(packets.iter().all(|count| count * PACKET_BYTES >= NET_STEPS_BYTES), "{packets:?}");
        }
    });
}
