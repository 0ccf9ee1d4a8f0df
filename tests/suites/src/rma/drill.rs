//! Stock NCCL's signalled puts on two unfused rails in the lab guest, while the rail in use loses packets.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_rig::lab::network::{Cut, Rail};
use braid_rig::nccl::{Job, Outcome, Running};

/// Both ranks put, so what one end sends is its own requests and the acknowledgements of the other's.
pub const CUTS: [Cut; 3] = [Cut::SilentFrom(0), Cut::SilentFrom(1), Cut::Silent];
const WORDS: u64 = 4096;
/// What a rail must carry to count as in use: more than probes, or what was queued on it.
const IN_USE: u64 = 16 * 4 * WORDS;

/// A job on Braid's net and RMA plugins.
pub fn job(nodes: usize, ranks_per_node: usize) -> Job {
    Job::on_braid(nodes, ranks_per_node).envs(SETTINGS)
}

/// Select Braid's RMA plugin, NCCL's GIN proxy over it, and the collectives that use no kernel.
pub const SETTINGS: [(&str, &str); 3] =
    [("NCCL_RMA_PLUGIN", "braid"), ("NCCL_GIN_TYPE", "2"), ("NCCL_CTA_POLICY", "2")];

/// Two nodes on Soft-RoCE. Ask for its command before booting the guest.
pub fn guest_job() -> Job {
    // The kernel cannot register memory that the CPU may not touch.
    job(2, 1).envs([("BRAID_TRANSPORT", "rdma"), ("SIM_DEVICE_READABLE", "1"), ("NCCL_IB_MERGE_NICS", "0")])
}

/// Makes each of [`CUTS`] in turn. It fails unless the job passes, and the wires show each failover and return.
pub fn run(rails: &mut [Rail]) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let end = folder.path().join("end");
    let job = guest_job().steps("init loop-put destroy").over(rails).env("SIM_COUNT", WORDS.to_string());
    let mut running = job.env("SIM_UNTIL", end.to_string_lossy()).start()?;
    while !running.next_line(Duration::from_secs(1))?.is_some_and(|line| line.contains("loop-put: running")) {
    }
    let home = await_traffic(&mut running, rails, |_| true)?;
    for cut in CUTS {
        rails[home].wire.cut(cut)?;
        await_traffic(&mut running, rails, |rail| rail != home)?;
        rails[home].wire.restore(cut)?;
        await_traffic(&mut running, rails, |rail| rail == home)?;
    }
    std::fs::write(end, "")?;
    running.finish()?.passed()
}

/// Waits until one of the `wanted` rails has carried puts both ways, and gives its number.
fn await_traffic(running: &mut Running, rails: &[Rail], wanted: impl Fn(usize) -> bool) -> Result<usize> {
    let counters = || rails.iter().map(|rail| rail.wire.ends[0].counters()).collect::<Result<Vec<_>>>();
    let (before, start) = (counters()?, Instant::now());
    loop {
        while running.next_line(Duration::from_millis(50))?.is_some() {}
        let moved = counters()?.into_iter().zip(&before).map(|(now, &then)| now - then);
        let in_use = moved.map(|moved| moved.sent_bytes.min(moved.received_bytes) >= IN_USE);
        if let Some((rail, _)) = in_use.enumerate().find(|&(rail, in_use)| in_use && wanted(rail)) {
            return Ok(rail);
        }
        ensure!(start.elapsed() < Duration::from_secs(180), "the puts did not move to the rail they should");
    }
}
