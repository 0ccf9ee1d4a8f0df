//! `braid why`: a verdict on a job, with its evidence.

use std::fmt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::job::lateness::{self, Measures};
use crate::job::notes::{self, Note};
use crate::job::{Input, Job};
use crate::records::Records;
use crate::text::{self, BAD, BOLD, DIM, DOUBTFUL, GOOD};

mod death;
mod finding;
mod hang;
mod health;
mod link;
mod mismatch;
mod stall;
mod straggler;

pub use finding::{Finding, Verdict};

const FAULT: u8 = 3;
const DOUBT: u8 = 4;
const OTHER_JOBS_SHOWN: usize = 5;

/// Name the rank or link that stalls or slows a job
///
/// The verdict is healthy, hang, mismatch, straggler, link or unknown. Ranks that only wait for another are
/// never named. If the records do not show who is at fault, it says so and names nobody.
///
/// Of several jobs in one directory it judges the latest.
#[derive(clap::Args)]
#[command(after_long_help = "Exit status:
  0  It gave a verdict; with --check, the verdict is healthy
  1  There are no records that it can read
  2  The command line is wrong
  3  With --check: hang, mismatch, straggler or link
  4  With --check: unknown")]
pub struct Options {
    #[command(flatten)]
    input: Input,

    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,

    /// Fail unless the verdict is healthy
    #[arg(long)]
    check: bool,
}

#[derive(Serialize)]
pub struct Judgement {
    #[serde(flatten)]
    pub main: Finding,
    /// Lesser faults of the same job.
    pub also: Vec<Finding>,
    /// The ranks of its widest communicator that left no records.
    unrecorded: Vec<u32>,
    pub job: usize,
    state: &'static str,
    #[serde(skip)]
    pub about: String,
}

#[derive(Serialize)]
pub struct Answer {
    #[serde(flatten)]
    pub judgement: Judgement,
    /// The latest first.
    pub other_jobs: Vec<Judgement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    notes: Option<Vec<Note>>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let records = options.input.read()?;
    let answer = Answer::on(&records, &options.input.jobs(&records)?)?;
    if options.json { text::print_json(&answer) } else { text::print(&answer) }?;
    Ok(match answer.judgement.main.verdict {
        _ if !options.check => ExitCode::SUCCESS,
        Verdict::Healthy => ExitCode::SUCCESS,
        Verdict::Unknown => DOUBT.into(),
        _ => FAULT.into(),
    })
}

impl Answer {
    /// With the notes on the job that was judged.
    pub fn on(records: &Records, jobs: &[Job<'_>]) -> Result<Self> {
        let measures: Vec<_> = jobs.iter().map(lateness::measure_all).collect();
        let mut answer = Self::from_measures(jobs, &measures)?;
        let judged = jobs.iter().position(|job| job.number == answer.judgement.job).unwrap_or(0);
        answer.notes = Some(notes::gather(records, &jobs[judged..=judged]));
        Ok(answer)
    }

    /// Of the jobs that ran alongside the latest, the one with the gravest verdict comes first.
    pub fn from_measures(jobs: &[Job<'_>], measures: &[Measures<'_>]) -> Result<Self> {
        let mut all: Vec<_> = jobs.iter().zip(measures).map(|(job, measures)| judge(job, measures)).collect();
        let profiled = jobs.iter().rfind(|job| !job.ranks.is_empty());
        let [latest_start, _] = profiled.or(jobs.last()).context("there is no job")?.span();
        let gravity = |&at: &usize| {
            let verdict = all[at].main.verdict;
            (verdict.is_fault(), !jobs[at].ranks.is_empty(), verdict)
        };
        let recent = (0..jobs.len()).filter(|&at| jobs[at].span()[1] >= latest_start);
        let judgement = all.remove(recent.max_by_key(gravity).unwrap_or(0));
        all.reverse();
        Ok(Self { judgement, other_jobs: all, notes: None })
    }
}

pub fn judge(job: &Job<'_>, measures: &Measures<'_>) -> Judgement {
    let stalls = stall::find(job);
    let stop = mismatch::of_arguments(job).or_else(|| hang::explain(job, &stalls));
    // A failure takes links down with it, and a slow link makes ranks late.
    let has_stopped = stop.as_ref().is_some_and(|finding| finding.verdict != Verdict::Unknown);
    let links = if has_stopped {
        Vec::new()
    } else {
        [link::down(job), link::slow(job).or_else(|| link::unsteady(job))].into_iter().flatten().collect()
    };
    let mut findings: Vec<_> = stop.into_iter().chain(links).chain(straggler::find(job, measures)).collect();
    let main = if findings.is_empty() { health::assess(job, measures, &stalls) } else { findings.remove(0) };
    let unrecorded = job.groups.first().map(|group| group.unrecorded()).unwrap_or_default();
    Judgement { main, also: findings, unrecorded, job: job.number, state: job.state(), about: job.summary() }
}

impl Verdict {
    pub fn styled(self) -> String {
        let style = match self {
            Self::Healthy => GOOD,
            Self::Unknown => DOUBTFUL,
            _ => BAD,
        };
        format!("{style}{}{style:#}", self.name())
    }
}

impl fmt::Display for Judgement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Finding { verdict, summary, evidence, .. } = &self.main;
        let headline = text::wrap(&format!("{}: ", verdict.name()), summary);
        write!(out, "{}{BOLD}{}{BOLD:#}", verdict.styled(), &headline[verdict.name().len()..])?;
        evidence.iter().try_for_each(|line| out.write_str(&text::wrap("  - ", line)))?;
        let also = |it: &Finding| text::wrap(&format!("also {}: ", it.verdict.name()), &it.summary);
        self.also.iter().try_for_each(|finding| out.write_str(&also(finding)))
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.judgement)?;
        if self.other_jobs.is_empty() {
            writeln!(out, "{DIM}{}.{DIM:#}", self.judgement.about)?;
        } else {
            writeln!(out, "{DIM}Job {}: {}.{DIM:#}", self.judgement.job, self.judgement.about)?;
            writeln!(
                out,
                "\nThe directory holds {}, for --job:",
                text::count(self.other_jobs.len(), "other job")
            )?;
            for other in self.other_jobs.iter().take(OTHER_JOBS_SHOWN) {
                writeln!(out, "  {}  {}: {}", other.job, other.about, other.main.verdict.styled())?;
            }
        }
        out.write_str(&notes::to_text(self.notes.as_deref().unwrap_or_default()))
    }
}
