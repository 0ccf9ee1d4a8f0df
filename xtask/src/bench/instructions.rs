//! What a message costs the thread that calls the table, in user-space instructions at both ends.
//!
//! Only the table's data calls are counted, with what they call in the provider and libc: set-up, a warm-up
//! and this program's own code are left out. The wire is left to fall quiet between steps, so no call is
//! a poll that came too early, and the count does not depend on timing.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_rig::lab::network;
use braid_suites::costs::callgrind::{self, Counts};
use braid_suites::costs::nic::{libraries, open};
use braid_suites::costs::work::{self, Bench, IN_FLIGHT};

pub const GROUP: &str = "instructions";
pub const ROWS: [&str; 5] = work::ROWS;

fn repeats(row: &str) -> usize {
    Bench::repeats(if row == "lone-message" { 1 } else { IN_FLIGHT })
}

/// Boots the guest, and prints the counts.
pub fn run(rows: &[&str]) -> Result<()> {
    let libraries = libraries()?;
    let counts = Counts::take(GROUP, &super::inside_arguments(GROUP, rows))?;
    println!(
        "{:14}{:10}{:>8}{:>14}{:>20}{:>14}",
        "row", "table", "total", "its library", "provider and libc", "of IB"
    );
    for (index, row) in rows.iter().enumerate() {
        let cost = |table: usize| -> Result<[f64; 2]> {
            let instructions = counts.of(2 * index + table, &libraries[table])?;
            Ok(instructions.map(|instructions| instructions as f64 / repeats(row) as f64))
        };
        let (braid, stock) = (cost(0)?, cost(1)?);
        for (table, [own, others]) in [("braid", braid), ("nccl:ib", stock)] {
            let (total, ratio) = (own + others, (own + others) / (stock[0] + stock[1]));
            println!("{row:14}{table:10}{total:8.0}{own:14.0}{others:20.0}{ratio:14.2}");
        }
    }
    println!("\nFor callgrind_annotate, these lines are part.1, part.2, ... in {}", counts.folder.display());
    Ok(())
}

/// Runs under callgrind in the guest, and ends a part for each row and table.
pub fn inside(rows: &[&str]) -> Result<()> {
    let rail = network::rails(1)?.remove(0);
    let contexts = [open(0)?, open(1)?];
    for &row in rows {
        for context in &contexts {
            let before = rail.devices[1].received_packets()?;
            Bench { context, devices: [0, 1], settle: &|| settle(&rail) }.run(row)?;
            let (name, packets) = (context.net().name(), rail.devices[1].received_packets()? - before);
            ensure!(
                packets >= repeats(row) as u64 || row.starts_with("idle"),
                "{name} sent only {packets} RDMA packets"
            );
            callgrind::end_part();
        }
    }
    Ok(())
}

/// Waits until no packet has crossed for a while.
pub fn settle(rail: &network::Rail) -> Result<()> {
    let mut last = None;
    loop {
        let now = Some(rail.wire.ends[0].counters()?);
        if std::mem::replace(&mut last, now) == now {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(5));
    }
}
