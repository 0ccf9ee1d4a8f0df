//! Stock NCCL's ring all-reduce between two ranks, over Braid and over its own transport.

use anyhow::Result;
use braid_rig::nccl::Job;
use braid_suites::gin;

use super::spread::{in_turns, print_beside};

pub const ROWS: [&str; 2] = ["tcp", "verbs"];
const ROUNDS: usize = 5;
const SIZES: [usize; 3] = [1 << 10, 256 << 10, 16 << 20];

pub fn run(rows: &[&str]) -> Result<()> {
    for &row in rows {
        let (rig, peer) =
            if row == "tcp" { ("loopback TCP", "Socket") } else { ("the fake verbs library", "IB") };
        println!("Microseconds for one all-reduce on {rig}");
        let [ours, theirs] = in_turns(ROUNDS, |is_braid| measure(peer, is_braid));
        let results =
            [ours.into_iter().collect::<Result<Vec<_>>>()?, theirs.into_iter().collect::<Result<_>>()?];
        for (index, bytes) in SIZES.into_iter().enumerate() {
            let samples = results.each_ref().map(|all| all.iter().map(|times| times[index]).collect());
            print_beside(&format!("{} KiB", bytes >> 10), peer, &samples);
        }
    }
    Ok(())
}

/// A job fails unless it uses the network that it names.
fn measure(peer: &str, is_braid: bool) -> Result<[f64; 3]> {
    let fabric = (peer == "IB").then(|| gin::fabric_of(2, gin::plain, |_| ()));
    let (transport, length) = if fabric.is_some() { ("rdma", "1") } else { ("tcp", "4") };
    let mut job = if is_braid {
        Job::on_braid(2, 1).env("BRAID_TRANSPORT", transport)
    } else {
        Job::on_builtin(peer, 2, 1)
    };
    if let Some(fabric) = &fabric {
        job = gin::on(fabric, 2, job);
    }
    let outcome = job.steps("init time-allreduce destroy").env("SIM_ITERS", length).run()?;
    Ok(SIZES.map(|bytes| outcome.figures(&format!("all-reduce of {bytes}:"), "us")[0]))
}
