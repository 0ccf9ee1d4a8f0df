//! What a stream of signalled puts makes of a bond, and of losing its rail.
//!
//! Every run is a fresh pair of processes that checks every byte and every signal.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use braid_rig::lab::network::{self, Bond, Cut, Device, Rail, Wire};
use braid_suites::Process;
use braid_suites::rma::stream::{Load, Stream, WINDOW};
use braid_suites::rma::{Kind, Table};
use braid_suites::transfer::now;

use super::{name, tables};
use crate::bench::paths::{judge, megabytes, verdict};

const MBIT: u32 = 32;
const BOND_SIZE: usize = 256 << 10;
/// Time for Braid to find strands that the bond hashes apart.
const BOND_WARM_UP: Duration = Duration::from_secs(4);
const STEADY: Duration = Duration::from_secs(2);
const BOND_RUNS: usize = 5;
const BOND_TARGET: f64 = 1.8;

const LOSS_SIZE: usize = 16 << 10;
const LOSS_RUNS: usize = 3;
/// How long to wait for NCCL's transport, which has no other path. Braid gets far longer, so that a busy machine
/// shows as a long pause and not as an endless one.
const STOCK_PATIENCE: Duration = Duration::from_secs(5);
const PAUSE_TARGET: Duration = Duration::from_secs(1);

pub fn inside(rows: &[&str]) -> Result<()> {
    let (mut rails, mut bond) = (network::rails(2)?, network::bond()?);
    let wires = rails.iter_mut().map(|rail| &mut rail.wire).chain(&mut bond.members);
    wires.into_iter().try_for_each(|wire| wire.set_rate(Some(MBIT)))?;
    for &row in rows {
        print!("\n{row}: ");
        match row {
            "bond" => on_bond(&bond)?,
            "loss-of-requests" => pauses(&mut rails, Cut::SilentFrom(0), "what the sender sends")?,
            "loss-of-acks" => pauses(&mut rails, Cut::SilentFrom(1), "what the target sends")?,
            "loss-both-ways" => pauses(&mut rails, Cut::Silent, "everything")?,
            _ => bail!("there is no row `{row}`"),
        }
    }
    Ok(())
}

/// The sender, rank 1, gets the first device of each pair.
fn start(table: &Table, size: usize, pairs: &[&[Device; 2]]) -> Stream {
    let at = |side: usize| {
        let devices = network::selection(pairs.iter().map(|pair| &pair[side]));
        Process::new().env("BRAID_TRANSPORT", "rdma").env("NCCL_IB_HCA", devices)
    };
    Stream::start(&[at(1), at(0)], table.clone(), Load { size, kinds: [Kind::Host; 2], varied: false })
}

fn carried<'a>(wires: impl IntoIterator<Item = &'a Wire>, earlier: [u64; 2]) -> Result<[u64; 2]> {
    let now = wires.into_iter().map(Wire::carried).collect::<Result<Vec<_>>>()?;
    Ok([now[0] - earlier[0], now[1] - earlier[1]])
}

/// In MB/s of payload, from one arrival to another so that no message counts in part.
fn rate(bond: &Bond, table: &Table) -> Result<f64> {
    let mut stream = start(table, BOND_SIZE, &[&bond.devices]);
    stream.run_for(BOND_WARM_UP);
    let (first, when_warm) = (stream.arrivals[0].len(), carried(&bond.members, [0; 2])?);
    stream.run_for(STEADY);
    let (on_wires, steady) = (carried(&bond.members, when_warm)?, &stream.arrivals[0][first..]);
    ensure!(steady.len() > WINDOW, "{} stalled on healthy wires", name(table));
    let bytes = ((steady.len() - 1) * BOND_SIZE) as f64;
    ensure!(on_wires.iter().sum::<u64>() as f64 >= 0.8 * bytes, "the puts did not cross the wires");
    let rate = bytes / 1e6 / (steady[steady.len() - 1] - steady[0]).as_secs_f64();
    println!("  {:8} {rate:5.2} MB/s; the wires carried {}", name(table), megabytes(&on_wires));
    stream.finish();
    Ok(rate)
}

/// Braid's worst run is held against the better of stock's two, one before and one after.
fn on_bond(bond: &Bond) -> Result<()> {
    let size = BOND_SIZE >> 10;
    println!(
        "a hashing bond of 2 x {MBIT} Mbit/s, {size} KiB puts, for {STEADY:?} after {BOND_WARM_UP:?} of warm-up"
    );
    let [braid, stock] = tables();
    let before = rate(bond, &stock)?;
    let rates = (0..BOND_RUNS).map(|_| rate(bond, &braid)).collect::<Result<Vec<_>>>()?;
    let ratio = rates.into_iter().fold(f64::MAX, f64::min) / before.max(rate(bond, &stock)?);
    let figure = format!("the worst of {BOND_RUNS} runs is {ratio:.2} times stock");
    verdict(&figure, &BOND_TARGET.to_string(), ratio >= BOND_TARGET);
    Ok(())
}

/// Cuts the first rail under a stream, and gives the longest pause if the stream then ends well.
fn lose(rails: &mut [Rail], table: &Table, cut: Cut) -> Result<Option<Duration>> {
    let wires = |rails: &[Rail], earlier| carried(rails.iter().map(|rail| &rail.wire), earlier);
    let at_start = wires(rails, [0; 2])?;
    let mut stream = start(table, LOSS_SIZE, &[&rails[0].devices, &rails[1].devices]);
    stream.deliver(16 * WINDOW)?;
    ensure!(
        wires(rails, at_start)?[0] >= (16 * WINDOW * LOSS_SIZE) as u64,
        "the first rail is not the one in use"
    );
    let cut_at = now();
    rails[0].wire.cut(cut)?;
    let at_cut = wires(rails, [0; 2])?;
    let patience = if matches!(table, Table::Stock(_)) { STOCK_PATIENCE } else { braid_host::PATIENCE };
    let pause = stream.delivers_within(32 * WINDOW, patience).then(|| stream.longest_pause(cut_at));
    if let Some(pause) = pause {
        stream.finish();
        let after = megabytes(&wires(rails, at_cut)?);
        println!("  {:8} longest pause {pause:.1?}; after the cut the wires carried {after}", name(table));
    } else {
        println!("  {:8} stopped, and was ended {patience:?} after the cut", name(table));
    }
    rails[0].wire.restore(cut)?;
    Ok(pause)
}

fn pauses(rails: &mut [Rail], cut: Cut, lost: &str) -> Result<()> {
    println!(
        "of two unfused rails of {MBIT} Mbit/s, the one in use silently drops {lost}; {} KiB puts",
        LOSS_SIZE >> 10
    );
    let [braid, stock] = tables();
    lose(rails, &stock, cut)?;
    let pauses = (0..LOSS_RUNS).map(|_| lose(rails, &braid, cut)).collect::<Result<Vec<_>>>()?;
    judge("pause", pauses, PAUSE_TARGET);
    Ok(())
}
