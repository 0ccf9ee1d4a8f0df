//! What one connection makes of several paths, and of losing them.
//!
//! Every run is a fresh pair of processes that checks every byte. The wires are slow enough to be the limit.

mod outages;
mod rates;

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use braid_rig::lab::Guest;
use braid_rig::lab::network::{self, Cut, Device, Wire};
use braid_rig::{build, wheel};
use braid_suites::Process;
use braid_suites::transfer::{Setup, Table, Transfer};

pub use outages::judge;

pub const GROUP: &str = "paths";
pub const ROWS: [&str; 10] = [
    "bond",
    "unequal-rails",
    "equal-rails",
    "single-rail",
    "loss-of-data",
    "loss-of-replies",
    "loss-both-ways",
    "stock-failover",
    "only-rail",
    "return",
];

/// Boots the guest, which prints the rows as it measures them.
pub fn run(rows: &[&str]) -> Result<()> {
    build::staged_net_plugin()?;
    wheel::libnccl(wheel::NCCL_VERSION)?;
    let mut command = Command::new(env::current_exe()?);
    command.args(super::inside_arguments(GROUP, rows));
    Guest::new().timeout(Duration::from_secs(1200)).live().output(&command).map(drop)
}

/// Runs in the guest.
pub fn inside(rows: &[&str]) -> Result<()> {
    let (devices, mut wires): (Vec<_>, Vec<_>) =
        network::rails(2)?.into_iter().map(|rail| (rail.devices, rail.wire)).unzip();
    let mut bond = network::bond()?;
    let mut missed = Vec::new();
    for &row in rows {
        print!("{row}: ");
        let (devices, wires) = match row {
            "bond" => (vec![&bond.devices], &mut bond.members[..]),
            "single-rail" | "only-rail" => (vec![&devices[0]], &mut wires[..1]),
            _ => (devices.iter().collect(), &mut wires[..]),
        };
        let paths = &mut Paths { devices, wires, process: Process::new().env("BRAID_TRANSPORT", "rdma") };
        let met = match row {
            "bond" => rates::bond(paths)?,
            "unequal-rails" => rates::rails(paths, &[64, 16], 2.0)?,
            "equal-rails" => rates::rails(paths, &[32, 32], 0.97)?,
            "single-rail" => rates::rails(paths, &[64], 0.97)?,
            "loss-of-data" => outages::one_of_two(paths, Cut::SilentFrom(0))?,
            "loss-of-replies" => outages::one_of_two(paths, Cut::SilentFrom(1))?,
            "loss-both-ways" => outages::one_of_two(paths, Cut::Silent)?,
            "stock-failover" => outages::stock_failover(paths).map(|()| true)?,
            "only-rail" => outages::only_rail(paths)?,
            "return" => outages::rail_returns(paths)?,
            _ => bail!("there is no row `{row}`"),
        };
        missed.extend((!met).then_some(row));
        println!();
    }
    match missed.is_empty() {
        true => println!("No target was missed."),
        false => println!("Targets were MISSED in: {}", missed.join(", ")),
    }
    Ok(())
}

/// What a row runs on.
struct Paths<'a> {
    devices: Vec<&'a [Device; 2]>,
    wires: &'a mut [Wire],
    process: Process,
}

impl Paths<'_> {
    fn set_rates(&mut self, mbits: &[u32]) -> Result<()> {
        self.wires.iter_mut().zip(mbits).try_for_each(|(wire, &mbit)| wire.set_rate(Some(mbit)))
    }

    fn start(&self, table: Table, size: usize) -> Transfer {
        Transfer::start(&self.process, Setup { table, size, fused: true }, &self.devices)
    }

    /// Each wire's count of bytes towards the receiver.
    fn carried(&self) -> Result<Vec<u64>> {
        self.wires.iter().map(Wire::carried).collect()
    }

    fn carried_since(&self, earlier: &[u64]) -> Result<Vec<u64>> {
        Ok(self.carried()?.iter().zip(earlier).map(|(now, earlier)| now - earlier).collect())
    }

    /// Ends a transfer, and checks that all of it crossed the wires, but for what Braid counts on TCP.
    fn finish(&self, transfer: &mut Transfer, at_start: &[u64]) -> Result<()> {
        transfer.finish()?;
        let (on_wires, on_tcp) =
            (self.carried_since(at_start)?.iter().sum::<u64>(), transfer.strand_bytes("TCP"));
        let payload = transfer.bytes();
        ensure!(
            on_wires + on_tcp >= payload,
            "{payload} bytes arrived, but only {on_wires} crossed the wires"
        );
        Ok(())
    }
}

fn name(table: Table) -> &'static str {
    match table {
        Table::Braid => "braid",
        Table::Stock => "nccl:ib",
    }
}

/// Such as `1.2 + 3.4 MB`.
pub fn megabytes(counts: &[u64]) -> String {
    let each: Vec<_> = counts.iter().map(|&bytes| format!("{:.1}", bytes as f64 / 1e6)).collect();
    format!("{} MB", each.join(" + "))
}

/// Shows Braid's warnings, unless they are as many as the row's faults explain.
fn show_odd_warnings(transfer: &Transfer, expected: usize) {
    let warnings: Vec<_> = transfer.log.iter().filter(|line| line.warning).collect();
    if transfer.setup.table == Table::Braid && warnings.len() > expected {
        warnings.iter().for_each(|line| println!("      {}", line.text));
    }
}

pub fn verdict(figure: &str, target: &str, met: bool) -> bool {
    println!("  {figure}; target {target}: {}", if met { "met" } else { "MISSED" });
    met
}
