//! Stock NCCL's all-reduce loop on two fused rails in the lab guest, with rails cut and restored under it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_rig::lab::network::{self, Cut, Rail};
use braid_rig::nccl::{Job, Outcome, Running};
use tempfile::NamedTempFile;

/// The all-reduces in the loop, and the size of each.
pub const ROUNDS: usize = 160;
pub const BYTES: usize = 256 << 10;

/// Each step waits for its effect, while the loop has a fixed length. So the rails are slow until the last step is
/// done: the loop would last 40 s on them.
const MBIT: u32 = 4;
/// What a rail must carry to count as in use: more than probes, or what was queued on it.
const IN_USE: u64 = 2 * BYTES as u64;

/// NCCL fuses a node's two devices by itself, as neither has a PCI path. But it then files the fusion where its own
/// search does not look, unless the name is already in the topology.
const TOPOLOGY: &str = r#"<system version="1"><cpu numaid="-1"><nic>
<net name="rxe0+rxe2"/><net name="rxe1+rxe3"/>
</nic></cpu></system>"#;

/// The job. Ask for its command before booting the guest.
pub fn job() -> Job {
    let job = Job::on_braid(2, 1).steps("init loop-allreduce destroy").env("BRAID_TRANSPORT", "rdma");
    // The kernel cannot register memory that the CPU may not touch.
    let job = job.env("SIM_DEVICE_READABLE", "1");
    job.env("SIM_ITERS", ROUNDS.to_string()).env("SIM_COUNT", (BYTES / 4).to_string())
}

/// [`job`] on two rails, and the file that names their fusion, which must outlive it.
pub fn fused(rails: &[Rail]) -> Result<(Job, NamedTempFile)> {
    let topology = NamedTempFile::new()?;
    std::fs::write(&topology, TOPOLOGY)?;
    Ok((job().over(rails).env("NCCL_TOPO_FILE", topology.path().to_string_lossy()), topology))
}

/// Braid's part of a line of NCCL's log. NCCL's own lines about the plugin are not Braid's.
pub fn braid_says(line: &str) -> Option<&str> {
    let message = ["NCCL INFO ", "NCCL WARN "].iter().find_map(|level| line.split_once(level))?.1;
    message.starts_with("Braid: ").then_some(message)
}

/// Whether `message` is the line in which Braid says what it found.
pub fn is_start_up(message: &str) -> bool {
    message.starts_with("Braid: version ")
}

/// Makes the rails, and runs the job with each cut in turn on the rail of that number.
///
/// It fails unless the job passes, and the log and the wires show each failover and each return. `narrate` hears
/// of each step, and of what Braid tells rank 0's user.
pub fn run(cuts: &[(usize, Cut)], narrate: fn(&str)) -> Result<Outcome> {
    let mut rails = network::rails(2)?;
    rails.iter_mut().try_for_each(|rail| rail.wire.set_rate(Some(MBIT)))?;
    let (job, _topology) = fused(&rails)?;
    let running = job.start()?;
    let mut drill = Drill { rails, running, narrate, started: false, warnings: Vec::new() };
    drill.await_traffic(&[0, 1])?;
    narrate("The loop is running on both rails.");
    for &(rail, cut) in cuts {
        let device = format!("path {}:", drill.rails[rail].devices[0].name);
        let how = if cut == Cut::Unplug { "Unplugging" } else { "Silently dropping the packets of" };
        narrate(&format!("{how} rail {rail}."));
        drill.warnings.clear();
        drill.rails[rail].wire.cut(cut)?;
        drill.await_warning(&format!("lost {device}"))?;
        drill.await_traffic(&[1 - rail])?;
        narrate(&format!("The loop goes on over rail {}. Restoring rail {rail}.", 1 - rail));
        drill.warnings.clear();
        drill.rails[rail].wire.restore(cut)?;
        drill.await_warning(&format!("has {device}"))?;
        drill.await_traffic(&[0, 1])?;
        narrate("The loop is running on both rails again.");
    }
    drill.rails.iter_mut().try_for_each(|rail| rail.wire.set_rate(None))?;
    drill.running.finish()?.passed()
}

struct Drill {
    rails: Vec<Rail>,
    running: Running,
    narrate: fn(&str),
    started: bool,
    /// Braid's on rank 0, since the last step.
    warnings: Vec<String>,
}

impl Drill {
    fn await_warning(&mut self, text: &str) -> Result<()> {
        let logged = |drill: &Self| Ok(drill.warnings.iter().any(|line| line.contains(text)));
        self.follow_log(logged).with_context(|| format!("waiting for Braid to log `{text}`"))
    }

    fn await_traffic(&mut self, rails: &[usize]) -> Result<()> {
        let counts = |drill: &Self| -> Result<Vec<_>> {
            rails.iter().map(|&rail| drill.rails[rail].wire.carried()).collect()
        };
        let before = counts(self)?;
        let in_use =
            |drill: &Self| Ok(counts(drill)?.iter().zip(&before).all(|(now, then)| now - then >= IN_USE));
        self.follow_log(in_use).with_context(|| format!("waiting for traffic on the rails {rails:?}"))
    }

    fn follow_log(&mut self, until: impl Fn(&Self) -> Result<bool>) -> Result<()> {
        const PATIENCE: Duration = Duration::from_secs(180);
        let start = Instant::now();
        while !until(self)? {
            ensure!(start.elapsed() < PATIENCE, "nothing came of {PATIENCE:?}");
            while let Some(line) = self.running.next_line(Duration::from_millis(50))? {
                let Some(message) = line.strip_prefix("[0] ").and_then(braid_says) else { continue };
                let is_warning = line.contains("NCCL WARN");
                // What a rank receives on, the other sends on: the lines about one way are enough to show.
                let is_news = is_warning && !message.starts_with("Braid: receiving");
                if is_news || (is_start_up(message) && !std::mem::replace(&mut self.started, true)) {
                    (self.narrate)(&format!("  rank 0: {message}"));
                }
                self.warnings.extend(is_warning.then(|| message.to_owned()));
            }
        }
        Ok(())
    }
}
