//! The writer inside a job. It is bounded, counts what it cannot write, and never fails its caller.

mod files;
mod place;
mod scribe;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use braid_ffi::process::monotonic;

pub use place::{Place, process_identity};
pub use scribe::{Occasion, Scribe, Witness};

use crate::block::Block;
use crate::{Absence, Function, Losses, Metric, Nanos, Plugin, Record, Source, StrandState};
use files::Files;

/// The clock of a [`Source`].
#[derive(Clone, Copy)]
pub struct Clock {
    offset: Nanos,
}

impl Clock {
    pub fn start() -> Self {
        let wall =
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().try_into().unwrap_or(0_u64);
        Self { offset: wall.wrapping_sub(monotonic()) }
    }

    pub fn now(self) -> Nanos {
        monotonic().wrapping_add(self.offset)
    }
}

/// What a record speaks of, if it stands until the next on that subject. A new file repeats them in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Depth,
    Communicator(u32),
    Total(u32, Function, Option<u32>, bool),
    Strand(u32),
    Sample(u32),
    Absence(Metric, String),
}

impl Subject {
    fn of(record: &Record) -> Option<Self> {
        Some(match record {
            Record::Depth(_) => Self::Depth,
            Record::Communicator(it) => Self::Communicator(it.key),
            Record::Total(it) => Self::Total(it.communicator, it.function, it.peer, it.copy_engine),
            Record::Strand(it) => Self::Strand(it.key),
            Record::StrandSample(it) => Self::Sample(it.strand),
            Record::Absence(it) => Self::Absence(it.metric, it.device.clone()),
            _ => return None,
        })
    }
}

/// While nothing can be written, so many records on closed things are kept for when it can.
const MOST_STANDING: usize = 1 << 16;

/// One series, as it is being written.
pub struct Journal {
    source: Source,
    clock: Clock,
    files: Files,
    block: Block,
    /// What the block holds that would be lost with it: operations, and others that are not said again.
    pending: (u64, u64),
    standing: BTreeMap<Subject, Record>,
    /// Whether a block was lost since all that stands was last said.
    has_gap: bool,
    /// The witness adds its own.
    pub losses: Losses,
    losses_written: Losses,
    has_warned: bool,
}

impl Journal {
    /// It makes no file until it has something to flush.
    pub fn new(plugin: Plugin, place: Place, clock: Clock) -> Self {
        let started = clock.now();
        let source = Source {
            plugin,
            host: place.host.clone(),
            pid: std::process::id(),
            process: process_identity(),
            started,
            monotonic: started.wrapping_sub(clock.offset),
            boot_id: place::boot_id(),
            part: 0,
            release: env!("CARGO_PKG_VERSION").into(),
        };
        Self {
            source,
            clock,
            files: Files::new(place),
            block: Block::default(),
            pending: (0, 0),
            standing: BTreeMap::new(),
            has_gap: false,
            losses: Losses::default(),
            losses_written: Losses::default(),
            has_warned: false,
        }
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// Where it writes, once it has.
    pub fn directory(&self) -> Option<&Path> {
        self.files.directory.as_deref()
    }

    /// Whether it was ever given a record.
    pub fn is_used(&self) -> bool {
        !self.block.is_empty() || self.directory().is_some() || self.has_gap
    }

    pub fn write(&mut self, record: impl Into<Record>) {
        let record = record.into();
        match (&record, Subject::of(&record)) {
            (Record::Operation(_), _) => self.pending.0 += 1,
            (Record::Beat(_) | Record::Losses(_), _) => {}
            (_, None) => self.pending.1 += 1,
            (_, Some(subject)) => _ = self.standing.insert(subject, record.clone()),
        }
        let now = if self.block.is_empty() { self.clock.now() } else { 0 };
        self.block.push(&record, now);
        if self.block.is_full() {
            self.write_block();
        }
    }

    /// Records that something is not measured, unless it already has for this reason.
    pub fn note_absence(&mut self, metric: Metric, device: &str, reason: &str) {
        let known = self.standing.get(&Subject::Absence(metric, device.into()));
        if !matches!(known, Some(Record::Absence(known)) if known.reason == reason) {
            self.write(Absence {
                time: self.clock.now(),
                metric,
                device: device.into(),
                reason: reason.into(),
            });
        }
    }

    /// Withdraws such a note, so that later files do not repeat it.
    pub fn note_presence(&mut self, metric: Metric, device: &str) {
        self.standing.remove(&Subject::Absence(metric, device.into()));
    }

    /// Gives all that it holds to the kernel, with its losses.
    pub fn flush(&mut self) {
        self.files.look_at_disk();
        self.write_block();
        self.losses.trimmed_operations = self.files.trimmed_operations;
        if self.files.is_squeezed() && self.losses.write_errors == 0 {
            self.losses.last_error = "the disk is nearly full, so fewer records are kept".into();
        }
        if self.losses != self.losses_written {
            self.warn_once();
            self.losses.time = self.clock.now();
            self.losses_written = self.losses.clone();
            self.files.rewrite_status(&self.losses);
            if !self.has_gap {
                self.write(self.losses.clone());
                self.write_block();
            }
        }
        if !self.has_gap || self.standing.len() > MOST_STANDING {
            self.forget_closed();
        }
    }

    fn warn_once(&mut self) {
        let Losses { operations, others, last_error, .. } = &self.losses;
        if self.has_warned || (operations + others == 0 && last_error.is_empty()) {
            return;
        }
        self.has_warned = true;
        let why =
            if last_error.is_empty() { "they come faster than they can be written" } else { last_error };
        let directory = self.directory().unwrap_or(&self.files.place.directories[0]).display();
        log::warn!(
            "some records for {directory} (BRAID_DIR) are lost: {why}. The job goes on, and they are counted"
        );
    }

    fn forget_closed(&mut self) {
        let is_closed = |record: &Record| match record {
            Record::Communicator(it) => it.closed.is_some(),
            Record::StrandSample(it) => it.state == StrandState::Closed,
            _ => false,
        };
        let closed: BTreeMap<_, _> = self.standing.extract_if(.., |_, record| is_closed(record)).collect();
        if !closed.is_empty() {
            self.standing.retain(|subject, _| match *subject {
                Subject::Total(key, ..) => !closed.contains_key(&Subject::Communicator(key)),
                Subject::Strand(key) => !closed.contains_key(&Subject::Sample(key)),
                _ => true,
            });
        }
    }

    fn write_block(&mut self) {
        if self.block.is_empty() {
            return;
        }
        let (operations, others) = std::mem::take(&mut self.pending);
        if let Err(error) = self.catch_up().and_then(|()| self.files.append(self.block.seal(), operations)) {
            self.has_gap = true;
            self.losses.operations += operations;
            self.losses.others += others;
            self.losses.write_errors += 1;
            self.losses.last_error = error.to_string();
        }
        self.block.clear();
    }

    /// Starts a new file if one is due. There, and after a gap, it says again all that stands.
    fn catch_up(&mut self) -> std::io::Result<()> {
        let (mut block, now) = (Block::default(), self.clock.now());
        let is_first = self.directory().is_none();
        if self.files.needs_part() {
            block.push(&self.source.clone().into(), now);
            self.files.begin_part(&self.source, block.seal())?;
            self.source.part += 1;
            block.clear();
        } else if !self.has_gap {
            return Ok(());
        }
        if is_first && !self.has_gap {
            return Ok(());
        }
        let losses = (self.losses_written != Losses::default()).then(|| self.losses_written.clone().into());
        let mut records = self.standing.values().chain(&losses).peekable();
        while let Some(record) = records.next() {
            block.push(record, now);
            if block.is_full() || records.peek().is_none() {
                self.files.append(block.seal(), 0)?;
                block.clear();
            }
        }
        self.files.end_opening();
        self.has_gap = false;
        Ok(())
    }
}
