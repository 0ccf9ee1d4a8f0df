//! The `braid` command. It runs outside any job, and loads plugins only into its own process.

mod bench;

use std::process::ExitCode;

use clap::Parser;

/// Tools for NCCL's network plugins.
#[derive(Parser)]
#[command(name = "braid", version)]
enum Command {
    Bench(bench::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(options) => bench::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
