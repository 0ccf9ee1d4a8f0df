//! The `braid` command. It runs outside any job, and loads plugins only into its own process.
//!
//! Each subcommand is a module with `Options` and `run`. Those that read records stand on `job`, which stands on
//! `records`. `launch` starts jobs, `nccl` finds the NCCL that they would use, and `text` is for all.

mod bench;
mod check;
mod completions;
mod doctor;
mod export;
mod job;
mod launch;
mod nccl;
mod ping;
mod record;
mod records;
mod report;
mod run;
mod text;
mod top;
mod trace;
mod why;

use std::process::{ExitCode, Termination};

use clap::{CommandFactory, Parser};

/// Check a cluster, run NCCL jobs on Braid, and find out who stalls or slows them
#[derive(Parser)]
#[command(name = "braid", version)]
enum Command {
    Doctor(doctor::Options),
    Ping(ping::Options),
    Run(run::Options),
    Env(run::EnvOptions),
    Record(record::Options),
    Why(why::Options),
    Report(report::Options),
    Trace(trace::Options),
    Top(top::Options),
    Export(export::Options),
    Bench(bench::Options),
    Check(check::Options),
    Completions(completions::Options),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Doctor(options) => finish(doctor::run(&options)),
        Command::Ping(options) => finish(ping::run(&options)),
        Command::Run(options) => finish(run::run(&options)),
        Command::Env(options) => finish(run::print(&options)),
        Command::Record(options) => finish(record::run(&options)),
        Command::Why(options) => finish(why::run(&options)),
        Command::Report(options) => finish(report::run(&options)),
        Command::Trace(options) => finish(trace::run(&options)),
        Command::Top(options) => finish(top::run(&options)),
        Command::Export(options) => finish(export::run(&options)),
        Command::Bench(options) => finish(bench::run(&options)),
        Command::Check(options) => finish(check::run(&options)),
        Command::Completions(options) => finish(completions::run(&options, Command::command())),
    }
}

/// A subcommand gives `()`, or an exit code of its own.
fn finish(outcome: anyhow::Result<impl Termination>) -> ExitCode {
    outcome.map(Termination::report).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
