//! The `braid` command as users run it: on records of stock NCCL on the CPU, and on synthetic ones.

mod damage;
mod export;
mod page;
mod record;
mod report;
mod stock_nccl;
mod top;
mod trace;
mod verdicts;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use braid_record::Record;
use braid_rig::readers::{self, perfetto};
use braid_rig::{build, process};
use braid_suites::synthetic::{self, Loop};
use serde_json::{Value, json};
use tempfile::TempDir;

fn braid() -> Command {
    let mut braid = process::command(build::staged_command().unwrap());
    braid.env("NO_PROXY", "*").env("no_proxy", "*");
    braid
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    // The terminal's lines are broken between words.
    let joined = text.split_whitespace().collect::<Vec<_>>().join(" ");
    parts.iter().for_each(|part| assert!(joined.contains(part), "`{part}` is not in:\n{text}"));
}

#[track_caller]
fn assert_near(value: &Value, expected: f64, share: f64) {
    let is_near = value.as_f64().is_some_and(|value| (value - expected).abs() <= expected.abs() * share);
    assert!(is_near, "{value} is not within {share} of {expected}");
}

/// A directory of records, and room beside it for what the command writes.
struct Records(TempDir);

impl Records {
    fn new() -> Self {
        let records = Self(tempfile::tempdir().unwrap());
        fs::create_dir(records.path()).unwrap();
        records
    }

    fn of(job: &Loop) -> Self {
        Self::edited(job, |_, _| {})
    }

    /// `edit` gets each rank's records. It clears them to leave no file.
    fn edited(job: &Loop, edit: impl Fn(u32, &mut Vec<Record>)) -> Self {
        let all = Self::new();
        for rank in 0..job.ranks {
            let mut records = job.records(rank);
            edit(rank, &mut records);
            all.add(records);
        }
        all
    }

    fn add(&self, records: Vec<Record>) {
        synthetic::write(&self.path(), records).unwrap();
    }

    fn path(&self) -> PathBuf {
        self.beside("records")
    }

    fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `words` are a subcommand and its flags.
    fn command(&self, words: &str) -> Command {
        let (mut braid, mut words) = (braid(), words.split(' '));
        braid.current_dir(self.0.path()).args(words.next()).arg(self.path()).args(words);
        braid
    }

    #[track_caller]
    fn text(&self, words: &str) -> String {
        process::output(&mut self.command(words)).unwrap()
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{words} --json"))).unwrap()
    }

    /// Gives all that `braid why --json` says.
    #[track_caller]
    fn assert_verdict(&self, verdict: &str, ranks: &[u32]) -> Value {
        let why = self.json("why");
        assert!(
            why["verdict"] == verdict && why["ranks"] == json!(ranks),
            "{why:#}\n{}",
            self.text("report")
        );
        assert!(!why["evidence"].as_array().unwrap().is_empty(), "{why:#}");
        why
    }

    /// Prometheus text that `promtool` has accepted.
    #[track_caller]
    fn metrics(&self) -> String {
        self.text("export --output braid.prom");
        readers::promtool(&self.beside("braid.prom")).unwrap();
        fs::read_to_string(self.beside("braid.prom")).unwrap()
    }

    /// Perfetto's answers on the trace, which it must load without error or loss.
    #[track_caller]
    fn ask_perfetto<const N: usize>(&self, queries: [&str; N]) -> [Vec<Value>; N] {
        self.text("trace");
        perfetto::query(&self.beside("braid.pftrace"), queries).unwrap()
    }

    /// Requires `parts` in every kind of output.
    #[track_caller]
    fn assert_shown_everywhere(&self, parts: &[&str]) {
        self.text("trace");
        let trace = fs::read(self.beside("braid.pftrace")).unwrap();
        assert_has(&String::from_utf8_lossy(&trace), parts);
        let outputs =
            ["why", "why --json", "report", "report --json", "report --html -", "top", "top --json"];
        for words in outputs.into_iter().chain(["trace", "trace --json", "export", "export --json"]) {
            assert_has(&format!("{words}: {}", self.text(words)), parts);
        }
    }
}

/// The value of the one sample of `name` that has all of `labels`.
#[track_caller]
fn sample(metrics: &str, name: &str, labels: &[&str]) -> Value {
    let is_it =
        |line: &&str| line.starts_with(&format!("{name}{{")) && labels.iter().all(|it| line.contains(it));
    let [line] = metrics.lines().filter(is_it).collect::<Vec<_>>()[..] else {
        panic!("not one sample of {name} has {labels:?}:\n{metrics}")
    };
    json!(line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

/// Applies `edit` to each operation, finished or open.
fn each_operation(records: &mut [Record], mut edit: impl FnMut(&mut braid_record::Operation)) {
    for record in records {
        match record {
            Record::Operation(operation) => edit(operation),
            Record::Beat(beat) => beat.open.iter_mut().for_each(&mut edit),
            _ => {}
        }
    }
}
