//! Runs anyone's plugins under stock NCCL, on two ranks with no GPU, and checks the data.

use anyhow::{Context, Result};
use braid_rig::nccl::Job;

const USAGE: &str = "usage: under-nccl NETWORK [VARIABLE=VALUE]... [STEP]...
NETWORK is the name of the net table that NCCL must use. The steps are in docs/testing.md.";

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let network =
        arguments.next().filter(|name| !name.starts_with('-') && !name.contains('=')).context(USAGE)?;
    let (variables, steps): (Vec<_>, Vec<_>) = arguments.partition(|argument| argument.contains('='));
    let job = Job::on(&network, 2, 1).env("NCCL_NET", &network);
    let job = job.envs(variables.iter().filter_map(|variable| variable.split_once('=')));
    let outcome = if steps.is_empty() { job } else { job.steps(&steps.join(" ")) }.run()?;
    println!("{}Both ranks passed every step on {network}.", outcome.logs[0]);
    Ok(())
}
