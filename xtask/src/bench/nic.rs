//! Doorbells, work requests and completions.

use anyhow::Result;
use braid_suites::costs::nic::{COUNTS, per_message};
use braid_suites::costs::work::IN_FLIGHT;

pub const ROWS: [&str; 3] = ["1-strand", "4-strands", "lone-message"];

pub fn run(rows: &[&str]) -> Result<()> {
    println!("{:14}{:10}{:>14}{:>14}{:>14}", "row", "table", COUNTS[0], COUNTS[1], COUNTS[2]);
    for &row in rows {
        let (strands, in_flight) =
            (if row == ROWS[1] { 4 } else { 1 }, if row == ROWS[2] { 1 } else { IN_FLIGHT });
        for (table, name) in ["braid", "nccl:ib"].into_iter().enumerate() {
            let [doorbells, requests, completions] = per_message(table, strands, in_flight)?;
            println!("{row:14}{name:10}{doorbells:14.2}{requests:14.2}{completions:14.2}");
        }
    }
    Ok(())
}
