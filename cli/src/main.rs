//! The `braid` command. It runs outside any job, and loads plugins only into its own process.
//!
//! Each subcommand is a module with `Options` and `run`. Those that read records stand on `job`, which stands on
//! `records`. `launch` starts jobs, and `text` is for all.

mod bench;
mod check;
mod export;
mod job;
mod launch;
mod record;
mod records;
mod report;
mod text;
mod top;
mod trace;
mod why;

use std::process::{ExitCode, Termination};

use clap::Parser;

/// Find out who stalls or slows an NCCL job, and measure its network plugins
#[derive(Parser)]
#[command(name = "braid", version)]
enum Command {
    Record(record::Options),
    Why(why::Options),
    Report(report::Options),
    Trace(trace::Options),
    Top(top::Options),
    Export(export::Options),
    Bench(bench::Options),
    Check(check::Options),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Record(options) => finish(record::run(&options)),
        Command::Why(options) => finish(why::run(&options)),
        Command::Report(options) => finish(report::run(&options)),
        Command::Trace(options) => finish(trace::run(&options)),
        Command::Top(options) => finish(top::run(&options)),
        Command::Export(options) => finish(export::run(&options)),
        Command::Bench(options) => finish(bench::run(&options)),
        Command::Check(options) => finish(check::run(&options)),
    }
}

/// A subcommand gives `()`, or an exit code of its own.
fn finish(outcome: anyhow::Result<impl Termination>) -> ExitCode {
    outcome.map(Termination::report).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
