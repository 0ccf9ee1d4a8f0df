//! The rows on healthy wires.

use std::time::Duration;

use anyhow::{Result, ensure};
use braid_suites::transfer::{Table, now};

use super::{Paths, megabytes, name, show_odd_warnings, verdict};

const SIZE: usize = 256 << 10;
const STEADY: Duration = Duration::from_secs(2);
const WARM_UP: Duration = Duration::from_secs(1);
const ROUNDS: usize = 3;

const BOND_MBITS: [u32; 2] = [32, 32];
/// Time for Braid to find strands that the bond hashes apart.
const BOND_WARM_UP: Duration = Duration::from_secs(4);
const BOND_RUNS: usize = 10;
const BOND_TARGET: f64 = 1.8;

/// How far a wire's share of the bytes may be from its share of the speed.
const SHARE_TOLERANCE: f64 = 0.05;

struct Run {
    /// In MB/s of payload, after the warm-up and with it.
    steady: f64,
    whole: f64,
    /// The most that a wire's share was off, after the warm-up.
    imbalance: f64,
}

fn measure(paths: &Paths, mbits: &[u32], table: Table, warm_up: Duration) -> Result<Run> {
    let at_start = paths.carried()?;
    let mut transfer = paths.start(table, SIZE);
    std::thread::sleep(warm_up);
    let (warm, when_warm) = (now(), paths.carried()?);
    transfer.run_for(STEADY);
    let (carried, arrivals) = (paths.carried_since(&when_warm)?, transfer.arrivals.clone());
    paths.finish(&mut transfer, &at_start)?;

    // From one arrival to another, so that no message counts in part.
    let first = arrivals.partition_point(|&arrival| arrival < warm);
    ensure!(first + 1 < arrivals.len(), "{} stalled on healthy wires\n{}", name(table), transfer.text());
    let last = arrivals.len() - 1;
    let rate = |messages: usize, since| {
        (messages * SIZE) as f64 / 1e6 / arrivals[last].abs_diff(since).as_secs_f64()
    };
    let (steady, whole) = (rate(last - first, arrivals[first]), rate(last + 1, transfer.start));
    let (all_bytes, all_mbits) = (carried.iter().sum::<u64>() as f64, f64::from(mbits.iter().sum::<u32>()));
    let offsets = carried
        .iter()
        .zip(mbits)
        .map(|(&bytes, &mbit)| bytes as f64 / all_bytes - f64::from(mbit) / all_mbits);
    println!(
        "  {:8} steady {steady:5.2} MB/s, whole run {whole:5.2} MB/s; while steady the wires carried {}",
        name(table),
        megabytes(&carried)
    );
    show_odd_warnings(&transfer, 0);
    Ok(Run { steady, whole, imbalance: offsets.map(f64::abs).fold(0.0, f64::max) })
}

fn introduce(what: &str, paths: &mut Paths, mbits: &[u32], warm_up: Duration) -> Result<()> {
    println!(
        "{what} of {mbits:?} Mbit/s, {} KiB messages; steady is the {STEADY:?} after {warm_up:?} of warm-up",
        SIZE >> 10
    );
    paths.set_rates(mbits)
}

fn sorted(runs: &[Run], figure: fn(&Run) -> f64) -> Vec<f64> {
    let mut figures: Vec<_> = runs.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures
}

fn is_balanced(runs: &[Run]) -> bool {
    let worst = runs.iter().map(|run| run.imbalance).fold(0.0, f64::max);
    verdict(
        &format!(
            "a wire's share of Braid's bytes is at most {:.1} points from its share of the speed",
            worst * 100.0
        ),
        &format!("{:.0}", SHARE_TOLERANCE * 100.0),
        worst <= SHARE_TOLERANCE,
    )
}

/// Braid's worst run is held against the better of stock's two, one before and one after.
pub fn bond(paths: &mut Paths) -> Result<bool> {
    introduce("one connection on a hashing bond", paths, &BOND_MBITS, BOND_WARM_UP)?;
    let run = |table| measure(paths, &BOND_MBITS, table, BOND_WARM_UP);
    let before = run(Table::Stock)?;
    let braid = (0..BOND_RUNS).map(|_| run(Table::Braid)).collect::<Result<Vec<_>>>()?;
    let stock = [before, run(Table::Stock)?];
    let worst = |figure| sorted(&braid, figure)[0] / sorted(&stock, figure)[1];
    let (steady, whole) = (worst(|run| run.steady), worst(|run| run.whole));
    let figure = format!(
        "the worst of {BOND_RUNS} runs is {steady:.2} times stock when steady ({whole:.2} over a whole run)"
    );
    Ok(verdict(&figure, &format!("{BOND_TARGET} when steady"), steady >= BOND_TARGET) & is_balanced(&braid))
}

/// The tables take turns, and their medians are compared.
pub fn rails(paths: &mut Paths, mbits: &[u32], target: f64) -> Result<bool> {
    introduce(if mbits.len() > 1 { "fused rails" } else { "one rail" }, paths, mbits, WARM_UP)?;
    let (mut braid, mut stock) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        stock.push(measure(paths, mbits, Table::Stock, WARM_UP)?);
        braid.push(measure(paths, mbits, Table::Braid, WARM_UP)?);
    }
    let median = |runs| sorted(runs, |run| run.steady)[ROUNDS / 2];
    let ratio = median(&braid) / median(&stock);
    let fast = verdict(
        &format!("the steady median is {ratio:.3} times stock"),
        &target.to_string(),
        ratio >= target,
    );
    Ok(fast & (mbits.len() == 1 || is_balanced(&braid)))
}
