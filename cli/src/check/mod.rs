//! `braid check`: any plugin, against what NCCL expects of it.
//!
//! This process never opens the plugin. `subject` finds its tables, `child` runs each case apart, and the cases are
//! in `net`, `one_sided` and `profiler`.

mod case;
mod child;
mod memory;
mod net;
mod one_sided;
mod profiler;
mod properties;
mod report;
mod subject;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::text;
use case::{Case, Verdict};
use report::{CaseReport, Report, TableReport};
use subject::Subject;

/// Test a net, RMA, GIN or profiler plugin against NCCL's contract
///
/// Every table that the library exports is called as NCCL would call it, with all ranks on this host. Each case
/// runs in a process of its own, so a crash or a hang fails that case alone. A failure states the rule it broke.
///
/// The plugin reads its variables as it would in a job. No GPU or NIC is needed; without a CUDA driver, the cases on
/// device memory are reported as skipped.
///
/// The exit code is 0 if cases ran and none failed, 2 for a wrong command line, and otherwise 1.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  All four of Braid's libraries:
    braid check braid

  One case of your own plugin, with all that it logs:
    braid check target/release/libnccl_net_mine.so --only net-v12/data --verbose

  NCCL's own TCP transport:
    braid check nccl:socket --nccl /usr/lib/libnccl.so.2")]
pub struct Options {
    /// A file, a plugin as NCCL_NET_PLUGIN and the like name it, or `nccl:socket`, `nccl:ib` or `nccl:rma`
    #[arg(value_name = "LIB", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    library: String,

    /// Run only the cases whose name, such as net-v12/data, holds one of these
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    only: Vec<String>,

    /// The device of the sender, and of rank 0
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    send_device: usize,

    /// The device of the receiver, and of the other ranks
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    recv_device: usize,

    /// The NCCL library for `nccl:` tables, and for a GIN plugin that asks which release is calling
    #[arg(long, value_name = "FILE", default_value = "libnccl.so.2")]
    nccl: String,

    /// The CUDA driver, or a stand-in for it
    #[arg(long, value_name = "FILE", default_value = "libcuda.so.1")]
    cuda: String,

    /// How long one case may take
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = text::parse_period)]
    timeout: Duration,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    /// Show all that the plugin logs and prints, and not just its last words in a failure
    #[arg(long, short)]
    verbose: bool,
}

/// Runs the cases and prints the report.
pub fn run(options: &Options) -> Result<ExitCode> {
    let subjects = subject::find(options)?;
    let mut tables = Vec::new();
    for subject in &subjects {
        tables.extend(check_table(subject)?);
    }
    let names = text::list(subjects.iter().map(Subject::name));
    ensure!(
        !tables.is_empty(),
        "no case matches --only. Names look like net-v12/data, and the tables are {names}"
    );
    let report = Report::new(tables);
    if options.json { text::print_json(&report) } else { text::print(&report) }?;
    Ok(if report.is_success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn check_table(subject: &Subject) -> Result<Option<TableReport>> {
    let options = subject.options;
    let name = |case: &Case| format!("{}/{}", subject.name(), case.name);
    let is_wanted =
        |case: &&Case| options.only.is_empty() || options.only.iter().any(|text| name(case).contains(text));
    let cases: Vec<_> = subject.cases().into_iter().filter(is_wanted).collect();
    if cases.is_empty() {
        return Ok(None);
    }
    let show = |line: &dyn std::fmt::Display| if options.json { Ok(()) } else { text::print(line) };
    let mut table = TableReport::new(subject);
    show(&table)?;
    let has_others = cases.len() > 1;
    for case in cases {
        let report = CaseReport::new(name(case), case, case.run_apart(subject)?, options.verbose);
        show(&report)?;
        let is_dead_end = has_others && case.name == case::LOAD && report.verdict != Verdict::Passed;
        table.cases.push(report);
        if is_dead_end {
            show(&"  The table's other cases need this one, and were not run.\n")?;
            break;
        }
    }
    Ok(Some(table))
}
