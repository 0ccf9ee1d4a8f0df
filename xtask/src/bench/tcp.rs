//! `braid bench` on loopback, plain and with each flow capped.
//!
//! A connection keeps the pace that its congestion control settled on, so each row is run on several.

use std::process::Command;

use anyhow::{Context, Result};
use braid_rig::{build, process, wheel};
use braid_suites::{Process, shaping};
use serde_json::Value;

use super::spread::Spread;

pub const ROWS: [&str; 5] = ["latency", "rate", "bandwidth-512k", "bandwidth-4m", CAPPED];
const CAPPED: &str = "capped";
pub const LINK_MBPS: u32 = 2000;

pub fn run(rows: &[&str]) -> Result<()> {
    for &row in rows {
        // A child cannot build, so this comes first in any case.
        let mut braid = bench(row, "30")?;
        let reports = match row {
            CAPPED => (0..3).map(|_| capped()).collect(),
            _ => (0..11).map(|_| process::output(&mut braid)).collect::<Result<Vec<_>>>()?,
        };
        let reports = reports.iter().map(|it| serde_json::from_str(it)).collect::<Result<Vec<Value>, _>>()?;
        print(row, &reports).context("braid bench gave no figures")?;
    }
    Ok(())
}

fn capped() -> String {
    let mut child = Process::new().unshare(&["net"]).spawn((), |(), parent| {
        shaping::cap_flows(LINK_MBPS, LINK_MBPS / 4);
        parent.send(&process::output(&mut bench("bandwidth-512k", "500").unwrap()).unwrap());
    });
    let report = child.recv();
    child.join();
    report
}

fn bench(row: &str, sample_ms: &str) -> Result<Command> {
    let mut braid = process::command(build::staged_command()?);
    build::staged_net_plugin()?;
    braid.env("BRAID_TRANSPORT", "tcp").env("LD_LIBRARY_PATH", build::plugin_folder());
    braid.args(["bench", "braid", "nccl:socket", "--json", "--rounds", "5", "--sample-ms", sample_ms]);
    braid.args(["--row", row, "--nccl"]).arg(wheel::libnccl(wheel::NCCL_VERSION)?);
    Ok(braid)
}

fn print(row: &str, reports: &[Value]) -> Option<()> {
    let spread = |place: &str| {
        let place = format!("/rows/0/results/{place}/median");
        reports.iter().map(|it| it.pointer(&place)?.as_f64()).collect::<Option<Vec<_>>>().map(Spread::of)
    };
    let unit = reports.first()?.pointer("/rows/0/unit")?.as_str()?;
    match row {
        CAPPED => println!("{row}: 512 KiB on a link of {LINK_MBPS} Mbit/s, each flow capped at a quarter"),
        _ => println!("{row}"),
    }
    for (what, ours, theirs, ratio, of) in
        [(unit, "0", "1", "0/ratio", "speed"), ("CPU us", "0/cpu_us", "1/cpu_us", "0/cpu_ratio", "CPU")]
    {
        let (ours, theirs, ratio) = (spread(ours)?, spread(theirs)?, spread(ratio)?);
        println!("  {what:7} Braid {ours:31} Socket {theirs:31} {of} ratio {ratio}");
    }
    Some(())
}
