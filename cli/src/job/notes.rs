//! What the records lack, and why. Every output shows these.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Job;
use crate::records::{self, Log, Records};
use crate::text::{self, DIM, count};

/// The terminal shows this many. JSON has all.
const SHOWN: usize = 30;

#[derive(Clone, Serialize)]
pub struct Note {
    /// `file`, `dropped`, `unrecorded`, `cut_short`, `left_out`, `times`, `window` or `absent`.
    pub kind: &'static str,
    pub text: String,
}

pub fn gather(records: &Records, jobs: &[Job<'_>]) -> Vec<Note> {
    let mut notes: Vec<_> =
        records.flaws().map(|flaw| Note { kind: "file", text: records::describe(flaw) }).collect();
    for job in jobs {
        let prefix = if jobs.len() > 1 { format!("Job {}: ", job.number) } else { String::new() };
        let all = [losses(job), gaps(job), absences(job)].into_iter().flatten();
        notes.extend(
            all.map(|(kind, text)| Note { kind, text: format!("{prefix}{}.", text::capital(&text)) }),
        );
    }
    notes
}

pub fn to_text(notes: &[Note]) -> String {
    let mut lines: String = notes.iter().take(SHOWN).map(|note| text::wrap("note: ", &note.text)).collect();
    if notes.len() > SHOWN {
        lines += &format!("note: `braid report --json` has {} more.\n", notes.len() - SHOWN);
    }
    if lines.is_empty() { lines } else { format!("\n{DIM}{lines}{DIM:#}") }
}

type Notes = Vec<(&'static str, String)>;

/// The ranks of these logs' processes, or their hosts if they have none.
fn whose<'a>(job: &Job<'_>, logs: impl IntoIterator<Item = &'a Log>) -> String {
    let (processes, hosts): (BTreeSet<_>, BTreeSet<_>) =
        logs.into_iter().map(|log| (log.source.process, &log.source.host)).unzip();
    let ranks = job.ranks.iter().filter(|rank| processes.contains(&rank.log.source.process));
    let ranks: Vec<_> = ranks.map(|rank| rank.number).collect();
    if ranks.is_empty() { text::list(hosts) } else { text::ranks(ranks) }
}

fn losses(job: &Job<'_>) -> Notes {
    let mut notes = Notes::new();
    let mut note = |kind, of: fn(&Log) -> u64, noun: &str, fate: &str| {
        let logs = || job.logs.iter().copied().filter(|log| of(log) > 0);
        if let Some(total) = logs().map(of).reduce(u64::saturating_add) {
            notes.push((kind, format!("{} {fate}, on {}", count(total, noun), whose(job, logs()))));
        }
    };
    let error = job.logs.iter().map(|log| &log.losses.last_error).find(|error| !error.is_empty());
    let failed = error.map_or("failed".into(), |error| format!("failed ({error})"));
    note("dropped", |log| log.losses.operations, "operation", "dropped from the records");
    note("dropped", Log::trimmed, "older operation", "dropped to keep the files within their size");
    note("dropped", |log| log.losses.others, "other record", "dropped");
    note("dropped", |log| log.losses.write_errors, "write", &failed);
    note("dropped", |log| log.losses.stale_handles, "event", "dropped for a stale or foreign handle");
    note("left_out", |log| log.losses.foreign_events, "proxy operation", "done for other processes (PXN)");
    note(
        "left_out",
        Log::impossible,
        "operation",
        "with impossible GPU times left out of all times and bandwidths",
    );
    notes
}

fn gaps(job: &Job<'_>) -> Notes {
    let mut notes = Notes::new();
    for group in job.groups.iter().take_while(|group| group.size == job.groups[0].size) {
        let missing = group.unrecorded();
        if !missing.is_empty() {
            notes.push((
                "unrecorded",
                format!("there are no records of {}{}", text::ranks(missing), job.on(group)),
            ));
            break;
        }
    }
    let mut note = |kind, holds: fn(&Log) -> bool, text: fn(String) -> String| {
        let logs: Vec<_> =
            job.logs.iter().copied().filter(|log| !log.members.is_empty() && holds(log)).collect();
        notes.extend((!logs.is_empty()).then(|| (kind, text(whose(job, logs)))));
    };
    note(
        "cut_short",
        |log| !log.has_ended() && !log.is_alive(),
        |who| format!("the records of {who} are cut short: killed, or cut off from this directory"),
    );
    note(
        "times",
        |log| !log.kernel_events,
        |who| {
            format!(
                "kernel events are off on {who}, which hides run times and can hide replays of CUDA graphs"
            )
        },
    );
    note("window", |log| log.is_windowed, |who| format!("only the latest operations of {who} are compared"));
    notes
}

fn absences(job: &Job<'_>) -> Notes {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for &log in &job.logs {
        for absence in log.absences.values() {
            by_reason.entry((absence.metric, absence.reason.trim_end_matches('.'))).or_default().push(log);
        }
    }
    let note = |((metric, reason), logs)| {
        ("absent", format!("no figures for {metric} on {}: {reason}", whose(job, logs)))
    };
    by_reason.into_iter().map(note).collect()
}
