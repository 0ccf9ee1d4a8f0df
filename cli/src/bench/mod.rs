//! `braid bench`: net tables side by side on this host.

mod measure;
mod report;
mod subject;

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use braid_host::log;
use clap::{ValueEnum, value_parser};

use measure::Work;
use report::{Report, RowReport};
use subject::{Subject, Table};

/// Compare net plugins and NCCL's own transports on this host
///
/// Each table connects to itself, with a thread at each end. The tables take turns in every round, so that
/// noise falls on all alike. Data is checked before and after each timed part. Figures are medians over
/// the rounds, with their quartiles; a ratio above 1 means faster than the peer. CPU is the whole
/// process's for one message or round trip. It includes waiting, since both ends poll as NCCL does.
///
/// The tables read NCCL's and their own variables as they would in a job. No GPU is needed.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  Braid's TCP beside NCCL's:
    NCCL_SOCKET_IFNAME=lo BRAID_TRANSPORT=tcp braid bench

  Braid beside NCCL's verbs transport, from one NIC to another:
    braid bench braid nccl:ib --send-device 0 --recv-device 1

  Two builds of a plugin, on one row:
    braid bench ./new.so ./old.so --row latency --json")]
pub struct Options {
    /// `nccl:socket`, `nccl:ib`, or a plugin as NCCL_NET_PLUGIN names it. The last is the peer
    #[arg(value_name = "TABLE", default_values = ["braid", "nccl:socket"])]
    tables: Vec<Table>,

    /// The NCCL library for `nccl:` tables. It needs its symbol table, which NVIDIA's wheels keep
    #[arg(long, value_name = "FILE", default_value = "libnccl.so.2")]
    nccl: PathBuf,

    /// Measure only these rows [default: all]
    #[arg(long = "row", value_name = "ROW", value_delimiter = ',')]
    rows: Vec<Row>,

    /// Each table's device at the sending end
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    send_device: usize,

    /// Each table's device at the receiving end
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    recv_device: usize,

    /// Samples of each table in each row
    #[arg(long, value_name = "COUNT", default_value_t = 21, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,

    /// About how long one sample takes
    #[arg(long, value_name = "MS", default_value_t = 100, value_parser = value_parser!(u64).range(1..=60_000))]
    sample_ms: u64,

    /// Print the report as JSON, with every sample
    #[arg(long)]
    json: bool,

    /// Print all that the plugins log, and not just their warnings
    #[arg(long, short)]
    verbose: bool,
}

/// One thing to measure.
#[derive(Clone, Copy, ValueEnum)]
enum Row {
    /// Half a round trip of 8 bytes, over two one-way connections as in NCCL
    Latency,
    /// Messages of 4 KiB a second, with 8 in flight
    Rate,
    /// Bytes a second in messages of 512 KiB, with 8 in flight
    #[value(name = "bandwidth-512k")]
    Bandwidth512K,
    /// Bytes a second in messages of 4 MiB, with 8 in flight
    #[value(name = "bandwidth-4m")]
    Bandwidth4M,
}

impl Row {
    fn name(self) -> String {
        self.to_possible_value().expect("no row is hidden").get_name().to_owned()
    }

    fn work(self) -> Work {
        match self {
            Self::Latency => Work::RoundTrips { size: 8 },
            Self::Rate => Work::Stream { size: 4 << 10 },
            Self::Bandwidth512K => Work::Stream { size: 512 << 10 },
            Self::Bandwidth4M => Work::Stream { size: 4 << 20 },
        }
    }

    fn unit(self) -> &'static str {
        match self {
            Self::Latency => "us",
            Self::Rate => "kmsg/s",
            Self::Bandwidth512K | Self::Bandwidth4M => "MB/s",
        }
    }

    /// The figure, in [`Row::unit`], when one message or round trip takes `seconds`.
    fn figure(self, seconds: f64) -> f64 {
        match self {
            Self::Latency => seconds / 2.0 * 1e6,
            Self::Rate => 1e-3 / seconds,
            Self::Bandwidth512K | Self::Bandwidth4M => self.work().size() as f64 * 1e-6 / seconds,
        }
    }
}

/// Measures and prints.
pub fn run(options: &Options) -> Result<()> {
    log::echo(options.verbose);
    let report = measure_all(options);
    if !options.verbose {
        log::warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    }
    let report = report?;
    let text = if options.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    std::io::stdout().write_all(text.as_bytes()).context("could not print the report")
}

fn measure_all(options: &Options) -> Result<Report> {
    let open = |table| Subject::open(table, &options.nccl, [options.send_device, options.recv_device]);
    let mut subjects = options.tables.iter().map(open).collect::<Result<Vec<_>>>()?;
    let rows = if options.rows.is_empty() { Row::value_variants() } else { &options.rows };
    let rows = rows.iter().map(|&row| measure_row(row, &mut subjects, options)).collect::<Result<_>>()?;
    let tables = subjects.into_iter().map(|subject| subject.about).collect();
    Ok(Report { tables, rounds: options.rounds, rows })
}

fn measure_row(row: Row, subjects: &mut [Subject], options: &Options) -> Result<RowReport> {
    let failed = |subject: &Subject| format!("{} failed in row {}", subject.about.table, row.name());
    let length = Duration::from_millis(options.sample_ms);
    let counts = subjects
        .iter_mut()
        .map(|subject| row.work().calibrate(subject, length).with_context(|| failed(subject)))
        .collect::<Result<Vec<_>>>()?;
    let mut seconds = vec![Vec::new(); subjects.len()];
    let mut cpu = seconds.clone();
    for round in 0..usize::from(options.rounds) {
        // The order rotates, so that no table always runs on the caches that another left.
        for index in (0..subjects.len()).map(|turn| (round + turn) % counts.len()) {
            let subject = &mut subjects[index];
            let cost = row.work().cost(subject, counts[index]).with_context(|| failed(subject))?;
            seconds[index].push(cost.time.as_secs_f64() / counts[index] as f64);
            cpu[index].push(cost.cpu.as_secs_f64() / counts[index] as f64);
        }
    }
    Ok(RowReport::new(row, subjects.iter().map(|subject| subject.about.table.clone()), &seconds, &cpu))
}
