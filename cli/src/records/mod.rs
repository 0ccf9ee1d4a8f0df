//! A directory of records, read into bounded memory and kept up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use braid_record::{Flaw, Reader, Series};

use crate::text::{self, Progress};

mod links;
mod log;
mod member;

pub use links::{Flow, Interval, Mark, Strand};
pub use log::Log;
pub use member::{Counter, Ledger, Member, Op, Tally, bus_bytes, message_bytes};

/// A length of time, or a time since the Unix epoch. It is signed, since clocks are compared.
pub type Nanos = i64;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000 * MILLISECOND;

/// Four beats: a process that writes nothing for this long is taken to have stopped.
const PULSE: Duration = Duration::from_secs(2);
/// Files that are older are not worth waiting for.
const STALE: Duration = Duration::from_secs(60);
const MOST_THREADS: usize = 8;

/// A time from a file, small enough that differences cannot overflow.
pub fn nanos(time: u64) -> Nanos {
    time.min((1 << 62) - 1).cast_signed()
}

pub fn seconds(time: Nanos) -> f64 {
    time as f64 / 1e9
}

/// How much is kept for comparing ranks and for plots. Counts and sums always cover everything.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The latest operations, of all processes together.
    pub operations: usize,
    /// For each strand and each device. More are merged.
    pub samples: usize,
}

impl Limits {
    pub const USUAL: Self = Self { operations: 12_000_000, samples: 128 };
}

pub struct Records {
    pub directory: PathBuf,
    limits: Limits,
    series: BTreeMap<PathBuf, (Reader, Log)>,
    left_out: BTreeSet<PathBuf>,
}

impl Records {
    /// Reads nothing yet.
    pub fn new(directory: &Path, limits: Limits) -> Self {
        Self { directory: directory.into(), limits, series: BTreeMap::new(), left_out: BTreeSet::new() }
    }

    /// Never reads the series with these stems.
    pub fn without(self, left_out: BTreeSet<PathBuf>) -> Self {
        Self { left_out, ..self }
    }

    /// [`Records::settle`], once. It fails if there is nothing to read.
    pub fn read(directory: &Path, limits: Limits) -> Result<Self> {
        let mut records = Self::new(directory, limits);
        records.settle()?;
        if records.logs().next().is_none() {
            let flaws: String =
                records.flaws().take(20).map(|flaw| format!("\n  {}", describe(flaw))).collect();
            bail!(
                "{} holds no records. A job writes them under `braid record`, or with \
                 NCCL_PROFILER_PLUGIN=braid{flaws}",
                text::tame(&directory.display().to_string())
            );
        }

        Ok(records)
    }

    /// Reads what was written since the last time.
    pub fn refresh(&mut self, show_progress: bool) -> Result<()> {
        let mut found = braid_record::list(&self.directory)
            .with_context(|| format!("could not read the directory {}", self.directory.display()))?;
        found.retain(|series| !self.left_out.contains(&series.stem));
        let sizes = found.iter().flat_map(|series| &series.files).filter_map(|file| file.metadata().ok());
        let bytes = if show_progress { sizes.map(|file| file.len()).sum() } else { 0 };
        let progress = Progress::new("Reading records", bytes, show_progress);
        let profilers = found.iter().filter(|it| it.stem.extension().is_some_and(|kind| kind == "profiler"));
        let share = Limits { operations: self.limits.operations / profilers.count().max(1), ..self.limits };
        for series in found {
            let entry = self.series.entry(series.stem.clone());
            entry.or_insert_with(|| (Reader::new(&series), Log::new(series.clone()))).1.series =
                series.clone();
        }
        let unread = Mutex::new(self.series.values_mut());
        let next = || unread.lock().ok()?.next();
        thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS)) {
                scope.spawn(|| {
                    std::iter::from_fn(next).for_each(|(from, log)| log.read(from, share, &progress))
                });
            }
        });
        Ok(())
    }

    /// Reads all that is there, and finds out which processes are still writing.
    ///
    /// Hosts' clocks may differ from ours, so only a file that grows shows that its writer lives.
    pub fn settle(&mut self) -> Result<()> {
        self.refresh(self.series.is_empty())?;
        let in_doubt = |log: &Log| !log.has_ended() && !log.is_alive() && is_fresh(&log.series);
        let start = Instant::now();
        while self.logs().any(in_doubt) && start.elapsed() < PULSE {
            thread::sleep(PULSE / 10);
            self.refresh(false)?;
        }
        Ok(())
    }

    pub fn logs(&self) -> impl Iterator<Item = &Log> {
        self.series.values().map(|(_, log)| log).filter(|log| log.has_source())
    }

    pub fn flaws(&self) -> impl Iterator<Item = &Flaw> {
        self.series.values().flat_map(|(_, log)| &log.flaws)
    }
}

pub fn describe(flaw: &Flaw) -> String {
    text::tame(&flaw.to_string())
}

fn is_fresh(series: &Series) -> bool {
    let modified = series.files.last().and_then(|file| file.metadata().and_then(|it| it.modified()).ok());
    modified.is_some_and(|time| time.elapsed().unwrap_or_default() < STALE)
}
