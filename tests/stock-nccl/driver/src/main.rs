//! Starts ranks of stock NCCL on the CUDA double. Each runs the same steps through NCCL's public API and
//! checks every byte that it receives. It knows nothing of plugins: NCCL loads what the environment names.
//!
//! `braid_rig::nccl::Job` prepares the doubles and the environment, and reads the output.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

mod launch;
mod library;
mod rank;
mod rendezvous;
mod steps;

struct Plan {
    libnccl: String,
    nodes: usize,
    ranks_per_node: usize,
    deadline: Duration,
    /// A rank, and the name and value of one of its variables.
    rank_variables: Vec<(usize, String, String)>,
    steps: Vec<(&'static str, steps::Step)>,
}

impl Plan {
    fn parse(arguments: &[String]) -> Result<Self> {
        let [libnccl, nodes, ranks_per_node, seconds, rest @ ..] = arguments else {
            bail!("usage: nccl-driver LIBNCCL NODES RANKS_PER_NODE SECONDS [RANK:NAME=VALUE]... STEP...");
        };
        let mut plan = Self {
            libnccl: libnccl.clone(),
            nodes: nodes.parse().context("NODES")?,
            ranks_per_node: ranks_per_node.parse().context("RANKS_PER_NODE")?,
            deadline: Duration::from_secs(seconds.parse().context("SECONDS")?),
            rank_variables: Vec::new(),
            steps: Vec::new(),
        };
        for argument in rest {
            let Some((rank, variable)) = argument.split_once(':') else {
                plan.steps.push(steps::named(argument)?);
                continue;
            };
            let rank = rank.parse().ok().filter(|&rank| rank < plan.ranks());
            let rank = rank.with_context(|| format!("{argument} names no rank of this job"))?;
            let (name, value) =
                variable.split_once('=').with_context(|| format!("{argument} has no value"))?;
            plan.rank_variables.push((rank, name.into(), value.into()));
        }
        ensure!(
            (1..=steps::MOST_RANKS).contains(&plan.ranks()),
            "a job has 1 to {} ranks",
            steps::MOST_RANKS
        );
        ensure!(!plan.steps.is_empty(), "a job needs at least one step");
        Ok(plan)
    }

    fn ranks(&self) -> usize {
        self.nodes * self.ranks_per_node
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = Plan::parse(&arguments).and_then(|plan| match std::env::var(launch::RANK_VARIABLE) {
        Ok(index) => rank::run(&plan, index.parse()?),
        Err(_) => launch::run(&plan, &arguments),
    });
    result.map_or_else(|error| fail(&error), |()| ExitCode::SUCCESS)
}

fn fail(error: &anyhow::Error) -> ! {
    println!("FAILED: {error:#}");
    // SAFETY: `_exit` has no preconditions. NCCL's exit handlers could wait for work that will never end.
    unsafe { libc::_exit(1) }
}
