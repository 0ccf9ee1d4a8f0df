//! The rows in which the first wire is silently lost.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_rig::lab::network::Cut;
use braid_suites::Process;
use braid_suites::transfer::{Table, Transfer, now};

use super::{Paths, megabytes, name, show_odd_warnings, verdict};

const SIZE: usize = 16 << 10;
const MBITS: [u32; 2] = [32, 32];
const RUNS: usize = 3;
const WARM_UP: Duration = Duration::from_secs(1);
/// More messages than were in flight at a cut, or could hide in a wire's queue.
const FLOWING: usize = 32;
/// A second pause would show within this time.
const WATCH: Duration = Duration::from_millis(1500);
/// How long to wait for a table that has stopped.
const PATIENCE: Duration = Duration::from_secs(5);
const FAILOVER_PATIENCE: Duration = Duration::from_secs(40);

const PAUSE_TARGET: Duration = Duration::from_millis(250);
const TCP_TARGET: Duration = Duration::from_secs(1);
const RETURN_TARGET: Duration = Duration::from_secs(5);
/// The last is long enough for Braid to retry at its slowest.
const ABSENCES: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(8)];

/// Each end may tell of a loss, and of a return.
const LINES_PER_EVENT: usize = 2;

fn introduce(what: &str, paths: &mut Paths) -> Result<()> {
    println!("{what}; rails of {} Mbit/s, {} KiB messages", MBITS[0], SIZE >> 10);
    paths.set_rates(&MBITS)
}

/// A transfer that has data on every wire, and the wires' counts before it.
fn warm(paths: &Paths, table: Table) -> Result<(Transfer, Vec<u64>)> {
    let at_start = paths.carried()?;
    let mut transfer = paths.start(table, SIZE);
    transfer.run_for(WARM_UP);
    let carried = paths.carried_since(&at_start)?;
    let all_in_use = carried.iter().all(|&bytes| bytes >= (FLOWING * SIZE) as u64);
    ensure!(all_in_use, "before the cut the wires carried only {}\n{}", megabytes(&carried), transfer.text());
    Ok((transfer, at_start))
}

/// The longest time without an arrival, from the last one before `since` to the latest.
fn longest_pause(transfer: &Transfer, since: Duration) -> Duration {
    let pauses = transfer.arrivals.windows(2).filter(|pair| pair[1] >= since).map(|pair| pair[1] - pair[0]);
    pauses.max().unwrap_or_default()
}

fn fate(transfer: &Transfer, cut_at: Duration) -> String {
    match &transfer.error {
        Some((when, error)) => format!("failed {:.1?} after the cut: {error}", *when - cut_at),
        None => format!("hung with no error, and was ended {:.1?} after the cut", now() - cut_at),
    }
}

/// Cuts the first wire under a transfer, and gives the longest pause if the transfer then ends well.
fn lose(paths: &mut Paths, table: Table, cut: Cut, patience: Duration) -> Result<Option<Duration>> {
    let (mut transfer, at_start) = warm(paths, table)?;
    let cut_at = now();
    paths.wires[0].cut(cut)?;
    let (in_effect, at_cut) = (now(), paths.carried()?);
    transfer.run_for(WATCH);
    let flows = |it: &Transfer| Ok(it.arrivals.iter().rev().nth(FLOWING).is_some_and(|&at| at > in_effect));
    let outcome = if transfer.run_until(patience - WATCH, flows)? {
        let pause = longest_pause(&transfer, cut_at);
        paths.finish(&mut transfer, &at_start)?;
        let (carried, on_tcp) = (paths.carried_since(&at_cut)?, transfer.strand_bytes("TCP"));
        println!(
            "  {:8} longest pause {pause:.1?}; after the cut the wires carried {}, and TCP {}",
            name(table),
            megabytes(&carried),
            megabytes(&[on_tcp])
        );
        let elsewhere = carried[1..].iter().sum::<u64>() + on_tcp;
        ensure!(elsewhere >= (FLOWING * SIZE) as u64, "no other path carried the messages");
        show_odd_warnings(&transfer, LINES_PER_EVENT);
        Some(pause)
    } else {
        println!("  {:8} {}", name(table), fate(&transfer, cut_at));
        show_odd_warnings(&transfer, 0);
        None
    };
    drop(transfer);
    paths.wires[0].restore(cut)?;
    Ok(outcome)
}

/// Judges the longest of several times, of which one that is missing never ended.
pub fn judge(what: &str, times: Vec<Option<Duration>>, target: Duration) -> bool {
    let runs = times.len();
    let longest = times.into_iter().try_fold(Duration::ZERO, |longest, time| Some(longest.max(time?)));
    let figure = longest.map_or("endless".into(), |time| format!("{time:.1?}"));
    let met = longest.is_some_and(|time| time < target);
    verdict(&format!("Braid's longest {what} in {runs} runs is {figure}"), &format!("under {target:?}"), met)
}

fn pauses(paths: &mut Paths, cut: Cut, target: Duration) -> Result<bool> {
    lose(paths, Table::Stock, cut, PATIENCE)?;
    let run = |_| lose(paths, Table::Braid, cut, PATIENCE);
    Ok(judge("pause", (0..RUNS).map(run).collect::<Result<_>>()?, target))
}

pub fn one_of_two(paths: &mut Paths, cut: Cut) -> Result<bool> {
    let lost = match cut {
        Cut::SilentFrom(0) => "what the sender sends",
        Cut::SilentFrom(_) => "what the receiver sends",
        _ => "everything",
    };
    introduce(&format!("the first of two fused rails silently drops {lost}"), paths)?;
    pauses(paths, cut, PAUSE_TARGET)
}

pub fn stock_failover(paths: &mut Paths) -> Result<()> {
    // Soft-RoCE takes NCCL's default of 7 retries to mean no limit, so stock would never hear of the loss.
    let settings = [("NCCL_IB_RESILIENCY_PORT_FAILOVER", "1"), ("NCCL_IB_RETRY_CNT", "6")];
    let shown = settings.map(|(name, value)| format!("{name}={value}")).join(" ");
    introduce(&format!("as loss-both-ways, for stock alone, with {shown}"), paths)?;
    paths.process = Process::new().envs(settings);
    lose(paths, Table::Stock, Cut::Silent, FAILOVER_PATIENCE).map(drop)
}

pub fn only_rail(paths: &mut Paths) -> Result<bool> {
    introduce("the only rail silently drops everything, and TCP is allowed, on loopback", paths)?;
    paths.process = Process::new();
    pauses(paths, Cut::Silent, TCP_TARGET)
}

pub fn rail_returns(paths: &mut Paths) -> Result<bool> {
    introduce("the first of two fused rails silently drops everything, and then works again", paths)?;
    time_to_return(paths, Table::Stock, ABSENCES[0])?;
    let times = ABSENCES.iter().map(|&absence| time_to_return(paths, Table::Braid, absence));
    Ok(judge("wait for the rail", times.collect::<Result<_>>()?, RETURN_TARGET))
}

/// From the start of the command that restores the wire, until it has carried [`FLOWING`] messages.
fn time_to_return(paths: &mut Paths, table: Table, absence: Duration) -> Result<Option<Duration>> {
    let (mut transfer, at_start) = warm(paths, table)?;
    let cut_at = now();
    paths.wires[0].cut(Cut::Silent)?;
    thread::sleep(absence);
    let (restored_at, when_restored) = (now(), paths.wires[0].carried()?);
    paths.wires[0].restore(Cut::Silent)?;
    let carries = |_: &Transfer| Ok(paths.wires[0].carried()? - when_restored >= (FLOWING * SIZE) as u64);
    let time = transfer.run_until(2 * RETURN_TARGET, carries)?.then(|| now() - restored_at);
    print!("  {:8} gone for {absence:?}: ", name(table));
    match time {
        Some(time) => {
            let pause = longest_pause(&transfer, cut_at);
            paths.finish(&mut transfer, &at_start)?;
            let carried = megabytes(&paths.carried_since(&at_start)?);
            println!(
                "in use {time:.1?} after its return; longest pause {pause:.1?}; the wires carried {carried}"
            );
        }
        None if transfer.error.is_some() => println!("{}", fate(&transfer, cut_at)),
        None => println!("not in use {:.1?} after its return", now() - restored_at),
    }
    show_odd_warnings(&transfer, 2 * LINES_PER_EVENT);
    Ok(time)
}
