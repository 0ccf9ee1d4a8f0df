//! Records of jobs that never ran, for what no rig can stage: many hosts, skewed clocks and exact figures.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use braid_record::{
    Algorithm, Beat, Communicator, Datatype, Depth, End, Ending, Function, Level, Nanos, Operation, Plugin,
    Protocol, Record, Source, Stage, Strand, Total, Transport, Writer,
};

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000 * MILLISECOND;
/// When every job starts.
pub const START: Nanos = 1_700_000_000 * SECOND;
/// What ranks compute between all-reduces.
const PAUSE: Nanos = 2 * MILLISECOND;
/// How long a job that is stuck goes on recording.
const LINGER: Nanos = 15 * SECOND;

/// A loop of all-reduces, with each rank on a host of its own, `node<rank>`.
#[derive(Clone, Debug)]
pub struct Loop {
    pub ranks: u32,
    pub operations: u64,
    /// The sizes in bytes, which are taken in turn.
    pub sizes: Vec<u64>,
    /// A rank, and how late it comes to each.
    pub late: Option<(u32, Nanos)>,
    /// How far each host's clock is ahead of the one before.
    pub skew: Nanos,
    /// If given, one more all-reduce never ends, and all ranks but these enter it.
    pub stuck_without: Option<Vec<u32>>,
}

impl Default for Loop {
    fn default() -> Self {
        Self { ranks: 4, operations: 641, sizes: vec![1 << 20], late: None, skew: 0, stuck_without: None }
    }
}

/// How long an all-reduce takes once all have come: 20 us, and 10 GB/s.
pub fn transfer_time(bytes: u64) -> Nanos {
    20_000 + bytes / 10
}

pub fn source(plugin: Plugin, rank: u32, started: Nanos) -> Source {
    let (host, boot_id) = (format!("node{rank}"), format!("boot{rank}"));
    Source { plugin, host, pid: 4242, process: process(rank), started, boot_id, ..Source::default() }
}

fn process(rank: u32) -> u64 {
    1000 + u64::from(rank)
}

/// The sending end of an RDMA strand to `peer`, between ports of this name.
pub fn strand(key: u32, peer: u32, nics: [&str; 2]) -> Strand {
    Strand {
        key,
        link: peer,
        transport: Transport::Rdma,
        sending: true,
        nic: nics[0].into(),
        peer_nic: nics[1].into(),
        peer_host: format!("node{peer}"),
        peer_pid: 4242,
        peer_process: process(peer),
        nominal_mbps: 100_000,
        ..Strand::default()
    }
}

/// Writes one file, whose first record is its source. The file looks old, so no reader waits for it to grow.
pub fn write(directory: &Path, records: Vec<Record>) -> Result<()> {
    let mut records = records.into_iter();
    let Some(Record::Source(source)) = records.next() else { return Ok(()) };
    let mut writer = Writer::create(directory, &source)?;
    records.try_for_each(|record| writer.write(record))?;
    writer.flush()?;
    Ok(File::open(writer.path())?.set_modified(SystemTime::now() - Duration::from_secs(3600))?)
}

impl Loop {
    pub fn write(&self, directory: &Path) -> Result<()> {
        (0..self.ranks).try_for_each(|rank| write(directory, self.records(rank)))
    }

    /// The time at which the records end, by rank 0's clock.
    pub fn end(&self) -> Nanos {
        let last = (0..self.operations).map(|sequence| self.round(sequence)).sum::<Nanos>();
        START + last + if self.stuck_without.is_some() { LINGER } else { PAUSE }
    }

    fn bytes(&self, sequence: u64) -> u64 {
        self.sizes[usize::try_from(sequence).unwrap_or(0) % self.sizes.len()]
    }

    fn round(&self, sequence: u64) -> Nanos {
        PAUSE + self.late.map_or(0, |late| late.1) + transfer_time(self.bytes(sequence))
    }

    /// What the profiler of `rank` would write.
    pub fn records(&self, rank: u32) -> Vec<Record> {
        let ahead = self.skew * u64::from(rank);
        let mut about = Communicator {
            key: 1,
            id: 0xb4a1d,
            rank,
            ranks: self.ranks,
            nodes: self.ranks,
            opened: START + ahead,
            gpu: format!("GPU-{rank}"),
            ..Communicator::default()
        };
        let depth = Depth {
            time: about.opened,
            level: Level::Operations,
            kernel_events: true,
            interface: 6,
            mask: 0,
        };
        let mut records =
            vec![source(Plugin::Profiler, rank, about.opened).into(), depth.into(), about.clone().into()];
        let mut now = START;
        for sequence in 0..self.operations {
            records.push(self.operation(rank, sequence, now).into());
            now += self.round(sequence);
        }
        let enters = self.stuck_without.as_ref().is_some_and(|absent| !absent.contains(&rank));
        let last = self.operation(rank, self.operations, now);
        let open = Vec::from_iter(enters.then_some(Operation {
            stage: Stage::Running,
            stop_seen: None,
            gpu_stop: None,
            ..last
        }));
        let (open_count, time) = (open.len() as u64, self.end() + ahead);
        let enqueued = self.operations + open_count;
        let bytes = (0..enqueued).map(|sequence| self.bytes(sequence)).sum();
        records.push(
            Total { communicator: 1, function: Function::AllReduce, enqueued, bytes, ..Total::default() }
                .into(),
        );
        records.push(Beat { time, open_count, open, open_spans: Vec::new() }.into());
        if self.stuck_without.is_none() {
            about.closed = Some(time);
            records.extend([about.into(), End { time, how: Ending::Closed }.into()]);
        }
        records
    }

    /// `now` is when the one before ended.
    fn operation(&self, rank: u32, sequence: u64, now: Nanos) -> Operation {
        let late = self.late.filter(|late| late.0 == rank).map_or(0, |late| late.1);
        let (start, stop) = (now + PAUSE + late, now + self.round(sequence));
        let host = |time: Nanos| Some(time + self.skew * u64::from(rank));
        // Each GPU's clock has an origin of its own.
        let gpu = |time: Nanos| Some(time - START + 77 * SECOND * u64::from(rank + 1));
        Operation {
            id: sequence + 1,
            communicator: 1,
            function: Function::AllReduce,
            stage: Stage::Finished,
            sequence: Some(sequence),
            count: self.bytes(sequence) / 4,
            datatype: Datatype::Float32,
            algorithm: Algorithm::Ring,
            protocol: Protocol::Simple,
            channels: 2,
            called: host(start - 9_000),
            enqueued: host(start - 5_000),
            start_seen: host(start + 2_000),
            stop_seen: host(stop + 2_000),
            gpu_start: gpu(start),
            gpu_stop: gpu(stop),
            ..Operation::default()
        }
    }
}
