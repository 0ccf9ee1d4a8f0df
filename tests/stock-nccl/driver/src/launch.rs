//! Starts the ranks, prints each line of theirs after `[RANK] `, and ends them all when one fails.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use crate::{Plan, rendezvous, steps};

pub const RANK_VARIABLE: &str = "SIM_RANK";
/// How long the other ranks get to say what they saw of a failure, unless `SIM_GRACE_MS` is set.
const LAST_WORDS_MS: u64 = 300;

pub fn run(plan: &Plan, arguments: &[String]) -> Result<()> {
    let shared = rendezvous::create()?;
    std::thread::scope(|scope| {
        let mut ranks = Ranks(Vec::new());
        for rank in 0..plan.ranks() {
            let (reader, writer) = std::io::pipe()?;
            ranks.0.push(command(plan, rank, writer)?.args(arguments).stdin(shared.try_clone()?).spawn()?);
            scope.spawn(move || forward(rank, reader));
        }
        ranks.wait(plan.deadline)
    })
}

fn command(plan: &Plan, rank: usize, log: PipeWriter) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env(RANK_VARIABLE, rank.to_string()).env("SIM_NDEV", plan.ranks_per_node.to_string());
    command.env("NCCL_HOSTID", format!("node{}", rank / plan.ranks_per_node));
    let own = plan.rank_variables.iter().filter(|(owner, ..)| *owner == rank);
    command.envs(own.map(|(_, name, value)| (name, value))).stdout(log.try_clone()?).stderr(log);
    // SAFETY: both are plain system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            Ok(())
        });
    }
    Ok(command)
}

fn forward(rank: usize, log: PipeReader) {
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        println!("[{rank}] {}", String::from_utf8_lossy(&line));
    }
}

struct Ranks(Vec<Child>);

impl Ranks {
    fn wait(&mut self, deadline: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            let mut running = Vec::new();
            for (rank, child) in self.0.iter_mut().enumerate() {
                match child.try_wait()? {
                    None => running.push(rank),
                    Some(status) if status.success() => {}
                    Some(status) => {
                        let grace = steps::setting("SIM_GRACE_MS")?.unwrap_or(LAST_WORDS_MS);
                        std::thread::sleep(Duration::from_millis(grace));
                        bail!("rank {rank} ended with {status}");
                    }
                }
            }
            if running.is_empty() {
                return Ok(());
            }
            ensure!(
                start.elapsed() < deadline,
                "timed out after {deadline:?}, with ranks {running:?} running"
            );
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
