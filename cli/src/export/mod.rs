//! `braid export`: a job's figures as metrics.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use prost::Message;
use ureq::http::Uri;

use crate::job::Input;
use crate::records::{Limits, Records};
use crate::text;

mod metrics;
mod otlp;
mod prometheus;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Give a job's figures to Prometheus or OpenTelemetry
///
/// It prints them, writes them to a file, or posts them to a collector. It never listens on a port.
#[derive(clap::Args)]
#[command(after_long_help = "Examples:
  For node_exporter's textfile collector:
    braid export DIR --every 15 --output /var/lib/node_exporter/braid.prom

  To an OpenTelemetry collector on this host:
    braid export DIR --every 15 --endpoint http://localhost:4318")]
pub struct Options {
    #[command(flatten)]
    input: Input,

    /// The metrics' format [default: prometheus, or otlp with --endpoint]
    #[arg(long, short)]
    format: Option<Format>,

    /// Short for --format otlp-json
    #[arg(long, conflicts_with = "format")]
    json: bool,

    /// Replace this file, in one step
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Post OTLP over plain HTTP. A URL with no path gets /v1/metrics
    #[arg(long, value_name = "URL", value_parser = parse_endpoint, conflicts_with = "output")]
    endpoint: Option<Uri>,

    /// Export again at this interval, until interrupted. A failure after the first is only reported
    #[arg(long, value_name = "SECONDS", value_parser = text::parse_period)]
    every: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// Prometheus's text format
    Prometheus,
    /// An OTLP request, in protobuf
    Otlp,
    /// The same as one line of JSON
    OtlpJson,
}

pub fn run(options: &Options) -> Result<()> {
    let format = match options.format {
        Some(format) => format,
        None if options.json => Format::OtlpJson,
        None if options.endpoint.is_some() => Format::Otlp,
        None => Format::Prometheus,
    };
    let is_posted = options.endpoint.is_some();
    ensure!(
        !is_posted || format != Format::Prometheus,
        "--endpoint takes OTLP; for Prometheus, use --output"
    );
    let is_shown = !is_posted && options.output.is_none() && std::io::IsTerminal::is_terminal(&stdout());
    ensure!(!is_shown || format != Format::Otlp, "protobuf is not for a terminal; use --output or --json");
    let Some(period) = options.every else {
        return export(options, format, &options.input.read()?).map(drop);
    };
    let mut records = Records::new(&options.input.directory, Limits::USUAL);
    records.settle()?;
    while records.logs().next().is_none() {
        eprintln!("Waiting for records in {}", options.input.directory.display());
        thread::sleep(period);
        records.settle()?;
    }
    let mut is_read = export(options, format, &records)?;
    while is_read {
        thread::sleep(period);
        match records.settle().and_then(|()| export(options, format, &records)) {
            Ok(still) => is_read = still,
            Err(error) => eprintln!("warning: {error:#}"),
        }
    }
    Ok(())
}

/// Tells whether anyone is still reading.
fn export(options: &Options, format: Format, records: &Records) -> Result<bool> {
    let metrics = metrics::gather(records, &options.input.jobs(records)?)?;
    let (kind, bytes) = match format {
        Format::Prometheus => ("text/plain", prometheus::render(&metrics).into_bytes()),
        Format::Otlp => ("application/x-protobuf", otlp::request(&metrics).encode_to_vec()),
        Format::OtlpJson => {
            ("application/json", (serde_json::to_string(&otlp::request(&metrics))? + "\n").into())
        }
    };
    match (&options.endpoint, &options.output) {
        (Some(url), _) => post(url, kind, &bytes).with_context(|| format!("could not post to {url}"))?,
        (_, Some(path)) => {
            replace(path, &bytes).with_context(|| format!("could not write {}", path.display()))?
        }
        _ => {
            let written = stdout().write_all(&bytes).and_then(|()| stdout().flush());
            let is_read = written.is_ok();
            return text::unless_closed(written).map(|()| is_read).context("could not print");
        }
    }
    Ok(true)
}

fn parse_endpoint(text: &str) -> Result<Uri> {
    let url: Uri = text.parse()?;
    ensure!(
        url.scheme_str() == Some("http"),
        "it must start with http://. For TLS, post to a collector on this host, and let that forward"
    );
    match url.path_and_query().is_none_or(|path| path == "/") {
        true => Ok(format!("{}/v1/metrics", text.trim_end_matches('/')).parse()?),
        false => Ok(url),
    }
}

fn post(url: &Uri, kind: &str, bytes: &[u8]) -> Result<()> {
    let request = ureq::post(url).config().timeout_global(Some(TIMEOUT)).max_redirects(0).build();
    let status = request.content_type(kind).send(bytes)?.status();
    ensure!(status.is_success(), "http status: {status}");
    Ok(())
}

/// A scraper never sees half a file.
fn replace(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    // A link, a device or a pipe must stay what it is.
    if path.symlink_metadata().is_ok_and(|it| !it.is_file()) {
        return fs::write(path, bytes);
    }
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let replaced = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    replaced.inspect_err(|_| drop(fs::remove_file(&partial)))
}
