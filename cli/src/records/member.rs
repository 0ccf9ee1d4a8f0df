//! One rank of one communicator, and its operations.

use std::collections::BTreeMap;

use braid_record::{Algorithm, Communicator, Datatype, Function, Operation, Stage, Total};

use super::{Nanos, SECOND, nanos};

const MOST_ABANDONED: usize = 64;
/// A GPU's clock is set against the host's anew in each stretch of about a second.
const STRETCH_BITS: u32 = 30;

/// What a sequence number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Counter {
    pub function: Function,
    /// Of a send or a receive.
    pub peer: Option<u32>,
    pub copy_engine: bool,
}

impl Counter {
    pub fn of(operation: &Operation) -> Self {
        let Operation { function, peer, algorithm, .. } = *operation;
        let peer = peer.filter(|_| function.is_point_to_point());
        Self { function, peer, copy_engine: algorithm == Algorithm::CopyEngine }
    }

    /// Whether no rank can finish before every rank has started.
    pub fn synchronizes(self) -> bool {
        matches!(self.function, Function::AllReduce | Function::AllGather | Function::ReduceScatter)
    }
}

/// An operation, as far as ranks are compared by it. Millions are held at once.
#[derive(Clone, Copy)]
pub struct Op {
    pub sequence: u64,
    /// On the host's clock.
    pub entered: Nanos,
    /// On the GPU's clock.
    pub gpu_start: Nanos,
    /// Negative if unknown.
    run: Nanos,
    pub bytes: u64,
    pub root: u32,
    pub datatype: Datatype,
}

impl Op {
    pub fn of(operation: &Operation) -> Option<Self> {
        Some(Self {
            sequence: operation.sequence?,
            entered: entered(operation),
            gpu_start: nanos(operation.gpu_start.unwrap_or(0)),
            run: run_time(operation).unwrap_or(-1),
            bytes: operation.bytes(),
            root: operation.peer.filter(|_| operation.function.has_root()).unwrap_or(0),
            datatype: operation.datatype,
        })
    }

    pub fn run_time(&self) -> Option<Nanos> {
        (self.run >= 0).then_some(self.run)
    }
}

fn entered(operation: &Operation) -> Nanos {
    nanos(operation.enqueued.or(operation.called).unwrap_or(0))
}

/// The kernel's time, unless it is zero or far longer than the host saw the operation last.
pub fn run_time(operation: &Operation) -> Option<Nanos> {
    let lasted = nanos(operation.stop_seen?) - entered(operation);
    operation.run_time().map(nanos).filter(|&run| run > 0 && run <= lasted + SECOND + lasted / 1000)
}

/// The size as nccl-tests counts it, from the size of one rank's part.
pub fn message_bytes(function: Function, bytes: u64, ranks: u32) -> u64 {
    match function {
        Function::AllGather | Function::ReduceScatter => bytes.saturating_mul(ranks.into()),
        _ => bytes,
    }
}

/// The bytes that cross each rank's link, from the size of one rank's part.
pub fn bus_bytes(function: Function, bytes: u64, ranks: u32) -> f64 {
    let others = 1.0 - 1.0 / f64::from(ranks.max(1));
    let factor = match function {
        Function::AllReduce => 2.0 * others,
        Function::AllGather | Function::ReduceScatter => others,
        _ => 1.0,
    };
    factor * message_bytes(function, bytes, ranks) as f64
}

/// Sums over operations. Only those with a sound kernel time add to the times and rates.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub count: u64,
    pub sizes: Option<(u64, u64)>,
    pub timed: u64,
    pub nanos: f64,
    pub longest: Nanos,
    pub bus_bytes: f64,
    /// In bytes a nanosecond.
    pub best_rate: f64,
}

impl Tally {
    pub fn merge(&mut self, other: &Self) {
        self.sizes = self.sizes.into_iter().chain(other.sizes).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        self.count += other.count;
        self.timed += other.timed;
        self.nanos += other.nanos;
        self.longest = self.longest.max(other.longest);
        self.bus_bytes += other.bus_bytes;
        self.best_rate = self.best_rate.max(other.best_rate);
    }

    /// In bytes a second.
    pub fn bus_bandwidth(&self) -> Option<f64> {
        (self.timed > 0).then(|| self.bus_bytes / self.nanos * 1e9)
    }
}

#[derive(Default)]
pub struct Ledger {
    /// By sequence number. Dropped and older ones are missing.
    pub ops: Vec<Op>,
    /// These two hold even when records were dropped.
    pub enqueued: u64,
    pub bytes: u64,
}

impl Ledger {
    pub fn count(&self) -> u64 {
        self.enqueued.max(self.ops.len() as u64)
    }
}

#[derive(Default)]
pub struct Member {
    pub about: Communicator,
    pub ledgers: BTreeMap<Counter, Ledger>,
    /// By function, and by the bits in the message's size.
    pub tallies: BTreeMap<(Function, u32), Tally>,
    /// Those that finished with times that cannot be true.
    pub impossible: u64,
    pub has_graphs: bool,
    /// When an operation last finished, or was enqueued with no end to follow.
    pub last_progress: Nanos,
    /// The longest kernel times, longest first.
    pub longest: [Nanos; 3],
    pub(super) open: Vec<Operation>,
    abandoned: Vec<Operation>,
    /// Host time less GPU time, by stretch.
    offsets: BTreeMap<Nanos, Nanos>,
}

impl Member {
    pub fn ops(&self, counter: Counter) -> &[Op] {
        self.ledgers.get(&counter).map_or(&[], |ledger| &ledger.ops)
    }

    pub fn op(&self, counter: Counter, sequence: u64) -> Option<&Op> {
        let ops = self.ops(counter);
        ops.binary_search_by_key(&sequence, |op| op.sequence).ok().map(|at| &ops[at])
    }

    /// What was open at the last beat, or was given up with nothing finishing after it.
    pub fn unfinished(&self) -> impl Iterator<Item = &Operation> {
        self.abandoned.iter().chain(&self.open)
    }

    pub fn open(&self) -> &[Operation] {
        &self.open
    }

    /// The first sequence number that it has not enqueued.
    pub fn next(&self, counter: Counter) -> u64 {
        let open = self.open.iter().filter(|it| Counter::of(it) == counter).filter_map(|it| it.sequence);
        let seen = open.chain(self.ops(counter).last().map(|op| op.sequence)).map(|it| it.saturating_add(1));
        seen.fold(self.ledgers.get(&counter).map_or(0, |ledger| ledger.enqueued), u64::max)
    }

    /// A time of the GPU on the host's clock. It is late by the least delay with which NCCL's proxy saw one.
    pub fn host_time(&self, gpu_time: Nanos) -> Option<Nanos> {
        let (_, offset) = self.offsets.range(..=gpu_time >> STRETCH_BITS).next_back()?;
        Some(gpu_time + offset)
    }

    /// When the kernel ran, on the host's clock.
    pub fn span(&self, op: &Op) -> Option<[Nanos; 2]> {
        let (run, start) = (op.run_time()?, self.host_time(op.gpu_start)?);
        Some([start, start + run])
    }

    pub(super) fn count(&mut self, total: &Total) {
        let Total { function, peer, copy_engine, .. } = *total;
        let ledger = self.ledgers.entry(Counter { function, peer, copy_engine }).or_default();
        (ledger.enqueued, ledger.bytes) = (total.enqueued, total.bytes);
        self.has_graphs |= total.captured > 0;
    }

    pub(super) fn add(&mut self, operation: &Operation) {
        self.open.retain(|open| open.id != operation.id);
        self.has_graphs |= operation.replay;
        if operation.stage != Stage::Abandoned {
            self.abandoned.retain(|abandoned| abandoned.id > operation.id);
            self.last_progress =
                self.last_progress.max(operation.stop_seen.map_or(entered(operation), nanos));
        } else if self.abandoned.len() < MOST_ABANDONED {
            self.abandoned.push(*operation);
        }
        let Some(op) = Op::of(operation) else { return };
        self.ledgers.entry(Counter::of(operation)).or_default().ops.push(op);
        self.tally(operation.function, &op);
        match op.run_time() {
            Some(run) => self.time(operation, op.gpu_start, run),
            None => self.impossible += u64::from(operation.stage == Stage::Finished),
        }
    }

    fn tally(&mut self, function: Function, op: &Op) {
        let bytes = message_bytes(function, op.bytes, self.about.ranks);
        let mut one = Tally { count: 1, sizes: Some((bytes, bytes)), ..Tally::default() };
        if let Some(run) = op.run_time() {
            let (nanos, bus_bytes) = (run as f64, bus_bytes(function, op.bytes, self.about.ranks));
            one = Tally { timed: 1, nanos, longest: run, bus_bytes, best_rate: bus_bytes / nanos, ..one };
        }
        self.tallies.entry((function, u64::BITS - bytes.leading_zeros())).or_default().merge(&one);
    }

    fn time(&mut self, operation: &Operation, gpu_start: Nanos, run: Nanos) {
        if run > self.longest[2] {
            self.longest[2] = run;
            self.longest.sort_unstable_by(|a, b| b.cmp(a));
        }
        let sightings = [(operation.start_seen, gpu_start), (operation.stop_seen, gpu_start + run)];
        for offset in sightings.into_iter().filter_map(|(seen, gpu)| Some(nanos(seen?) - gpu)) {
            let least = self.offsets.entry(gpu_start >> STRETCH_BITS).or_insert(offset);
            *least = offset.min(*least);
        }
    }

    pub(super) fn put_in_order(&mut self) {
        for ledger in self.ledgers.values_mut() {
            ledger.ops.sort_unstable_by_key(|op| op.sequence);
            ledger.ops.shrink_to(ledger.ops.len() + ledger.ops.len() / 16);
        }
    }

    pub(super) fn forget_older_half(&mut self) {
        self.ledgers.values_mut().for_each(|ledger| drop(ledger.ops.drain(..ledger.ops.len() / 2)));
    }
}
