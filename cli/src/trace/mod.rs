//! `braid trace`: every rank on one timeline, for Perfetto.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::job::notes::{self, Note};
use crate::job::{Input, Job, hardware, wires};
use crate::records::{Limits, Nanos, Records, seconds};
use crate::text::{self, Progress};
use crate::why::Answer;

mod perfetto;
mod timeline;

use perfetto::Writer;

/// Write one Perfetto trace of all ranks
///
/// Open it at ui.perfetto.dev. Clocks are aligned from the collectives themselves, and the bound on the error is
/// printed and is in the trace. It also holds traffic by strand, failovers, and NIC, NVLink and C2C throughput.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    input: Input,

    /// Where to write it
    #[arg(long, short, value_name = "FILE", default_value = "braid.pftrace")]
    output: PathBuf,

    /// Say what was written, and each clock's offset and error, as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Summary {
    file: String,
    slices: u64,
    /// The largest of the ranks' errors. None if some rank could not be aligned.
    clock_error_seconds: Option<f64>,
    clocks: Vec<ClockRow>,
    notes: Vec<Note>,
}

#[derive(Serialize)]
struct ClockRow {
    job: usize,
    rank: u32,
    /// What was added to its clock, at the end of its records.
    offset_seconds: f64,
    error_seconds: Option<f64>,
}

pub fn run(options: &Options) -> Result<()> {
    let records = Records::read(&options.input.directory, Limits { samples: 4096, ..Limits::USUAL })?;
    let jobs = options.input.jobs(&records)?;
    let (notes, answer) = (notes::gather(&records, &jobs), Answer::on(&records, &jobs)?);
    let finding = &answer.judgement.main;
    let alignment = alignment(&jobs);
    let mut remarks = vec![format!("{}: {}", finding.verdict.name(), finding.summary), alignment.clone()];
    remarks.extend(notes.iter().map(|note| note.text.clone()));
    let file = options.output.display().to_string();
    let slices = File::create(&options.output).and_then(|out| write(&jobs, &remarks, BufWriter::new(out)));
    let slices = slices.with_context(|| format!("could not write {file}"))?;
    if !options.json {
        let wrote =
            format!("Wrote {file}, with {}. Open it at ui.perfetto.dev.", text::count(slices, "slice"));
        return text::print(format!("{wrote}\n{}{}", text::wrap("", &alignment), notes::to_text(&notes)));
    }
    let clocks: Vec<_> = jobs.iter().flat_map(clock_rows).collect();
    let clock_error_seconds =
        clocks.iter().try_fold(0.0, |most: f64, row| Some(most.max(row.error_seconds?)));
    text::print_json(&Summary { file, slices, clock_error_seconds, clocks, notes })
}

fn clock_rows<'a>(job: &'a Job<'a>) -> impl Iterator<Item = ClockRow> {
    job.ranks.iter().enumerate().map(|(at, rank)| ClockRow {
        job: job.number,
        rank: rank.number,
        offset_seconds: seconds(job.horizon(at) - rank.log.horizon),
        error_seconds: job.clocks[rank.log_index].error.map(seconds),
    })
}

fn alignment(jobs: &[Job<'_>]) -> String {
    let errors =
        || jobs.iter().flat_map(|job| job.ranks.iter().map(|it| (it.number, job.clocks[it.log_index].error)));
    let loose: Vec<_> = errors().filter(|it| it.1.is_none()).map(|it| it.0).collect();
    let aligned = match errors().filter_map(|it| it.1).max() {
        Some(error @ 1..) => format!(
            "Clocks are aligned from the collectives, with an error of at most {}.",
            text::time(error)
        ),
        _ if loose.is_empty() => "All ranks share one clock, so there is no error of alignment.".into(),
        _ => "Clocks could not be aligned.".into(),
    };
    if loose.is_empty() {
        return aligned;
    }
    format!("{aligned} The error is unknown for {}, with no timed collective to go by.", text::ranks(loose))
}

/// Gives the number of slices.
fn write(jobs: &[Job<'_>], remarks: &[String], mut out: impl Write) -> io::Result<u64> {
    let start = jobs.iter().map(|job| job.span()[0]).min().unwrap_or(0);
    let stop = jobs.iter().map(|job| job.span()[1]).fold(start, Nanos::max);
    let mut trace = Writer::new(&mut out, start);
    let about = trace.track(None, "About this trace")?;
    for (remark, line) in remarks.iter().zip(1..) {
        let track = trace.track(Some(about), &format!("note {line}"))?;
        trace.slice(track, remark, [start, stop], Vec::new())?;
    }
    let progress =
        Progress::new("Writing the trace", jobs.iter().map(|job| job.logs.len() as u64).sum(), true);
    let mut slices = 0;
    for job in jobs {
        let prefix = if jobs.len() > 1 { format!("Job {}: ", job.number) } else { String::new() };
        let ranks = trace.track(None, &format!("{prefix}Ranks"))?;
        slices += timeline::write(&mut trace, ranks, job, &progress)?;
        write_strands(&mut trace, job, &format!("{prefix}Strands"))?;
    }
    write_hardware(&mut trace, jobs)?;
    out.flush().map(|()| slices)
}

fn write_strands(trace: &mut Writer<impl Write>, job: &Job<'_>, title: &str) -> io::Result<()> {
    let routes = wires::routes(job);
    let Some(group) = (!routes.is_empty()).then(|| trace.track(None, title)).transpose()? else {
        return Ok(());
    };
    for (route, ends) in routes {
        let counter = trace.counter(group, &format!("{route} ({})", route.plugin), "B/s")?;
        wires::traffic(&ends).into_iter().try_for_each(|(time, rate)| trace.value(counter, time, rate))?;
        if ends.iter().any(|end| !end.strand.failovers.is_empty()) {
            let track = trace.track(Some(group), &format!("{route}: failovers"))?;
            for end in &ends {
                end.failovers()
                    .try_for_each(|(time, it)| trace.instant(track, &wires::tell(end, it), time))?;
            }
        }
    }
    Ok(())
}

fn write_hardware(trace: &mut Writer<impl Write>, jobs: &[Job<'_>]) -> io::Result<()> {
    let mut groups = BTreeMap::new();
    for device in hardware::devices(jobs) {
        let group = match groups.get(&device.metric) {
            Some(&group) => group,
            None => *groups.entry(device.metric).or_insert(trace.track(None, device.metric.name())?),
        };
        for (way, verb) in ["sent", "received"].into_iter().enumerate() {
            let name = format!("{} {verb}: {} on {}", device.metric, device.name, device.host);
            let counter = trace.counter(group, &name, "B/s")?;
            for it in &device.intervals {
                trace.value(counter, it.start, it.bytes[way] / seconds(it.stop - it.start))?;
            }
            device.intervals.last().map_or(Ok(()), |last| trace.value(counter, last.stop, 0.0))?;
        }
    }
    Ok(())
}
