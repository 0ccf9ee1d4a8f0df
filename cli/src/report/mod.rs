//! `braid report`: times, bandwidths and traffic, as text, JSON or a page.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::job::{Input, notes};
use crate::text::{self, BOLD, count};

mod figures;
mod page;
mod plot;
mod plots;
pub mod tables;

pub use figures::Report;

/// Time and bus bandwidth by operation, size and rank
///
/// Times are kernel times on each GPU's own clock, and include waiting for late ranks. Sizes and bus bandwidth
/// are counted as nccl-tests counts them. Traffic by strand, failovers, and NIC, NVLink and C2C throughput follow.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    input: Input,

    /// Write one self-contained page with plots [default: braid-report.html; - for standard output]
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "braid-report.html")]
    html: Option<PathBuf>,

    /// Print every figure as JSON
    #[arg(long)]
    json: bool,

    /// Show only this rank's operations by size
    #[arg(long, value_name = "RANK")]
    rank: Option<u32>,

    /// Show every row, and not just the first of each table
    #[arg(long)]
    all: bool,
}

const ROWS: usize = 32;

pub fn run(options: &Options) -> Result<()> {
    let records = options.input.read()?;
    let jobs = options.input.jobs(&records)?;
    let mut report = Report::new(&records, &jobs)?;
    if let Some(rank) = options.rank {
        report.narrow(&jobs, rank)?;
    }
    let rows = if options.all { usize::MAX } else { ROWS };
    match &options.html {
        Some(path) if path.as_os_str() == "-" => return text::print(page::render(&report, rows)),
        Some(path) => {
            let written = std::fs::write(path, page::render(&report, rows));
            written.with_context(|| format!("could not write {}", path.display()))?;
            eprintln!("Wrote {}", path.display());
        }
        None if !options.json => return text::print(Text { report: &report, rows }),
        None => {}
    }
    if options.json { text::print_json(&report) } else { Ok(()) }
}

impl Report<'_> {
    /// "4 ranks on 2 hosts, 3.10 s, finished", or how many jobs there are.
    pub fn about(&self) -> String {
        match self.why.other_jobs.len() {
            0 => self.why.judgement.about.clone(),
            others => format!("{} together; --job chooses one", count(others + 1, "job")),
        }
    }

    pub fn totals(&self) -> String {
        let collectives = count(self.collectives, "collective");
        let transfers =
            (self.point_to_point > 0).then(|| count(self.point_to_point, "point-to-point operation"));
        let recorded = text::list([Some(collectives), transfers].into_iter().flatten());
        format!("{recorded} recorded over all ranks, {} dropped", text::number(self.dropped))
    }
}

struct Text<'a> {
    report: &'a Report<'a>,
    rows: usize,
}

impl fmt::Display for Text<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { report, rows } = *self;
        let finding = &report.why.judgement.main;
        writeln!(out, "{BOLD}{}{BOLD:#}\n{}", report.about(), report.totals())?;
        writeln!(out, "{}: {}", finding.verdict.styled(), finding.summary)?;
        tables::all(report, rows).iter().try_for_each(|table| write!(out, "{table}"))?;
        out.write_str(&notes::to_text(&report.notes))
    }
}
