//! Signalled puts beside NCCL's built-in RMA transport, in the lab guest.

mod instructions;
mod paths;

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use braid_rig::lab::Guest;
use braid_suites::rma::Table;

pub const GROUP: &str = "rma";
const INSTRUCTIONS: &str = "instructions";
pub const ROWS: [&str; 5] = [INSTRUCTIONS, "bond", "loss-of-requests", "loss-of-acks", "loss-both-ways"];

/// Braid's, then NCCL's.
fn tables() -> [Table; 2] {
    [Table::staged(), Table::stock()]
}

fn name(table: &Table) -> &'static str {
    if matches!(table, Table::Stock(_)) { "nccl:ib" } else { "braid" }
}

/// Boots a guest under callgrind for the counts, and another for the other rows.
pub fn run(rows: &[&str]) -> Result<()> {
    tables();
    let (counts, others): (Vec<&str>, Vec<&str>) = rows.iter().partition(|&&row| row == INSTRUCTIONS);
    if !counts.is_empty() {
        instructions::run(&super::inside_arguments(GROUP, &counts))?;
    }
    if !others.is_empty() {
        let mut command = Command::new(env::current_exe()?);
        command.args(super::inside_arguments(GROUP, &others));
        Guest::new().timeout(Duration::from_secs(1200)).live().output(&command)?;
    }
    Ok(())
}

/// Runs in the guest.
pub fn inside(rows: &[&str]) -> Result<()> {
    if rows == [INSTRUCTIONS] { instructions::inside() } else { paths::inside(rows) }
}
