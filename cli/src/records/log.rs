//! What one library of one process recorded.

use std::collections::BTreeMap;
use std::time::Instant;

use braid_record::{Absence, Beat, Flaw, FlawKind, Losses, Metric, Reader, Record, Series, Source, Span};

use super::{Flow, Limits, Member, Nanos, PULSE, Strand, nanos};
use crate::text::{Progress, tame};

/// One file can be damaged in any number of places.
const MOST_FLAWS: usize = 8;

/// Every name in it is safe to print.
pub struct Log {
    pub series: Series,
    /// Of the oldest file that was read.
    pub source: Source,
    pub kernel_events: bool,
    /// The time up to which the records are whole.
    pub horizon: Nanos,
    pub losses: Losses,
    pub flaws: Vec<Flaw>,
    pub members: BTreeMap<u32, Member>,
    pub open_spans: Vec<Span>,
    pub strands: BTreeMap<u32, Strand>,
    pub flows: BTreeMap<(Metric, String), Flow>,
    pub absences: BTreeMap<(Metric, String), Absence>,
    /// Whether older operations were let go, to stay within the limit.
    pub is_windowed: bool,
    has_source: bool,
    ended: bool,
    grew: Option<Instant>,
    kept: usize,
}

impl Log {
    pub(super) fn new(series: Series) -> Self {
        Self {
            series,
            source: Source::default(),
            kernel_events: false,
            horizon: 0,
            losses: Losses::default(),
            flaws: Vec::new(),
            members: BTreeMap::new(),
            open_spans: Vec::new(),
            strands: BTreeMap::new(),
            flows: BTreeMap::new(),
            absences: BTreeMap::new(),
            is_windowed: false,
            has_source: false,
            ended: false,
            grew: None,
            kept: 0,
        }
    }

    pub(super) fn has_source(&self) -> bool {
        self.has_source
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn is_alive(&self) -> bool {
        !self.ended && self.grew.is_some_and(|time| time.elapsed() < 2 * PULSE)
    }

    pub fn state(&self) -> &'static str {
        match self.ended {
            true => "finished",
            false if self.is_alive() => "running",
            false => "cut short",
        }
    }

    /// Operations that finished with times that cannot be true.
    pub fn impossible(&self) -> u64 {
        self.members.values().map(|member| member.impossible).sum()
    }

    /// Whether something that the records do not mention can be taken not to have happened.
    pub fn is_whole(&self) -> bool {
        let is_hole = |flaw: &Flaw| !matches!(flaw.kind, FlawKind::Cut { .. });
        self.losses.write_errors == 0 && !self.flaws.iter().any(is_hole)
    }

    /// Operations that were in files which had gone before they could be read.
    pub fn trimmed(&self) -> u64 {
        if self.source.part == 0 { 0 } else { self.losses.trimmed_operations }
    }

    pub fn dropped(&self) -> u64 {
        self.losses.operations.saturating_add(self.trimmed())
    }

    pub fn started(&self) -> Nanos {
        nanos(self.source.started)
    }

    pub(super) fn read(&mut self, reader: &mut Reader, limits: Limits, progress: &Progress) {
        const STRIDE: usize = 1 << 16;
        let before = self.has_source.then_some(self.horizon);
        loop {
            let start = reader.bytes_read();
            let taken = reader.by_ref().take(STRIDE).map(|item| self.take(item, limits)).count();
            progress.advance(reader.bytes_read() - start);
            if taken < STRIDE {
                break;
            }
        }
        self.members.values_mut().for_each(Member::put_in_order);
        if before.is_some_and(|before| self.horizon > before) {
            self.grew = Some(Instant::now());
            // The cut was a block that was still being written.
            self.flaws.retain(|flaw| !matches!(flaw.kind, FlawKind::Cut { .. }));
        }
    }

    #[inline]
    fn take(&mut self, item: Result<Record, Flaw>, limits: Limits) {
        match item {
            Ok(Record::Operation(operation)) => {
                let Some(member) = self.members.get_mut(&operation.communicator) else { return };
                member.add(&operation);
                self.kept += 1;
                if self.kept > limits.operations.max(self.members.len()) {
                    self.members.values_mut().for_each(Member::forget_older_half);
                    (self.kept, self.is_windowed) = (self.kept / 2, true);
                }
            }
            Ok(record) => self.take_other(record, limits),
            Err(flaw) if self.flaws.len() < MOST_FLAWS && !self.flaws.contains(&flaw) => {
                self.flaws.push(flaw)
            }
            Err(_) => {}
        }
    }

    fn take_other(&mut self, record: Record, limits: Limits) {
        match record {
            Record::Source(source) if !self.has_source => {
                self.source = Source { host: tame(&source.host), ..source };
                (self.has_source, self.horizon) = (true, self.started());
            }
            Record::Depth(depth) => self.kernel_events = depth.kernel_events,
            Record::Beat(beat) => self.beat(beat),
            Record::End(end) => (self.ended, self.horizon) = (true, self.horizon.max(nanos(end.time))),
            Record::Losses(losses) => self.losses = Losses { last_error: tame(&losses.last_error), ..losses },
            Record::Absence(absence) => {
                let absence =
                    Absence { device: tame(&absence.device), reason: tame(&absence.reason), ..absence };
                self.absences.insert((absence.metric, absence.device.clone()), absence);
            }
            Record::Communicator(about) => {
                self.ended &= about.closed.is_some();
                let member = self.members.entry(about.key).or_default();
                member.about =
                    braid_record::Communicator { name: tame(&about.name), gpu: tame(&about.gpu), ..about };
            }
            Record::Total(total) => {
                self.members.entry(total.communicator).and_modify(|member| member.count(&total));
            }
            Record::Strand(about) => self.strands.entry(about.key).or_default().describe(about),
            Record::StrandSample(sample) => {
                self.strands.entry(sample.strand).and_modify(|strand| strand.add(sample, limits.samples));
            }
            Record::Failover(failover) => {
                self.strands.entry(failover.strand).and_modify(|strand| strand.note(failover));
            }
            Record::Throughput(sample) => {
                let key = (sample.metric, tame(&sample.device));
                if self.absences.get(&key).is_some_and(|absence| absence.time < sample.stop) {
                    self.absences.remove(&key);
                }
                self.flows.entry(key).or_default().add(&sample, limits.samples);
            }
            Record::Source(_) | Record::Operation(_) | Record::Span(_) => {}
        }
    }

    fn beat(&mut self, beat: Beat) {
        self.ended &= nanos(beat.time) <= self.horizon;
        self.horizon = self.horizon.max(nanos(beat.time));
        self.open_spans = beat.open_spans;
        self.members.values_mut().for_each(|member| member.open.clear());
        for operation in beat.open {
            self.members.entry(operation.communicator).and_modify(|member| member.open.push(operation));
        }
    }
}
