//! Records put together: which processes are one job, who is which rank, and one clock for all.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::records::{Counter, Limits, Log, Member, Nanos, Op, Records, Tally};
use crate::text;

mod clock;
mod gather;
pub mod hardware;
pub mod lateness;
pub mod notes;
pub mod wires;

pub use clock::Clock;
pub use gather::gather;

/// A rank count from a file sets no loop or allocation beyond this.
const MOST_RANKS: u32 = 1 << 20;

/// Which records to read.
#[derive(clap::Args)]
pub struct Input {
    /// A directory of records, from any number of hosts, finished or still being written
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,

    /// Only this job, if the directory holds several. They count from 1, oldest first
    #[arg(long, value_name = "N")]
    pub job: Option<usize>,
}

impl Input {
    pub fn read(&self) -> Result<Records> {
        Records::read(&self.directory, Limits::USUAL)
    }

    pub fn jobs<'a>(&self, records: &'a Records) -> Result<Vec<Job<'a>>> {
        let mut jobs = gather(records);
        if let Some(number) = self.job {
            let held = text::count(jobs.len(), "job");
            jobs.retain(|job| job.number == number);
            ensure!(!jobs.is_empty(), "there is no job {number}: the directory holds {held}");
        }
        Ok(jobs)
    }
}

/// Processes that share communicators or links.
pub struct Job<'a> {
    pub number: usize,
    pub logs: Vec<&'a Log>,
    /// For each log.
    pub clocks: Vec<Clock>,
    /// By number.
    pub ranks: Vec<Rank<'a>>,
    /// The widest first.
    pub groups: Vec<Group<'a>>,
}

/// A GPU of a process, in all its communicators.
pub struct Rank<'a> {
    /// Its rank in the widest of them.
    pub number: u32,
    pub log: &'a Log,
    pub log_index: usize,
    /// The widest first.
    pub members: Vec<&'a Member>,
}

/// A communicator, with those of its ranks that left records.
pub struct Group<'a> {
    pub id: u64,
    pub name: &'a str,
    pub size: u32,
    /// By their rank in it.
    pub seats: Vec<Seat<'a>>,
}

#[derive(Clone, Copy)]
pub struct Seat<'a> {
    /// An index into the job's ranks.
    pub rank: usize,
    pub log: &'a Log,
    pub member: &'a Member,
}

impl Job<'_> {
    /// A rank's time on the job's clock.
    pub fn time(&self, rank: usize, own: Nanos) -> Nanos {
        self.clocks[self.ranks[rank].log_index].convert(own)
    }

    /// The time up to which a rank's records are whole.
    pub fn horizon(&self, rank: usize) -> Nanos {
        self.time(rank, self.ranks[rank].log.horizon)
    }

    pub fn span(&self) -> [Nanos; 2] {
        let times =
            |of: fn(&Log) -> Nanos| self.logs.iter().zip(&self.clocks).map(move |it| it.1.convert(of(it.0)));
        let start = times(Log::started).min().unwrap_or(0);
        [start, times(|log| log.horizon).fold(start, Nanos::max)]
    }

    pub fn is_running(&self) -> bool {
        self.logs.iter().any(|log| log.is_alive())
    }

    pub fn state(&self) -> &'static str {
        match self.logs.iter().all(|log| log.has_ended() || log.members.is_empty()) {
            _ if self.is_running() => "running",
            true => "finished",
            false => "cut short",
        }
    }

    /// "4 ranks on 2 hosts, 3.10 s, finished".
    pub fn summary(&self) -> String {
        let hosts: BTreeSet<_> = self.logs.iter().map(|log| &log.source.host).collect();
        let [start, stop] = self.span();
        let (ranks, hosts) = (text::count(self.ranks.len(), "rank"), text::count(hosts.len(), "host"));
        format!("{ranks} on {hosts}, {}, {}", text::time(stop - start), self.state())
    }

    /// "ranks 0, 1 and 3".
    pub fn name(&self, ranks: impl IntoIterator<Item = usize>) -> String {
        text::ranks(ranks.into_iter().map(|rank| self.ranks[rank].number))
    }

    /// "rank 2 (node1, pid 77)" or "ranks 2 and 3 (node1)".
    pub fn locate(&self, ranks: &[usize]) -> String {
        let source = |&rank: &usize| &self.ranks[rank].log.source;
        let place = match ranks {
            [only] => format!("{}, pid {}", source(only).host, source(only).pid),
            _ => text::list(ranks.iter().map(|rank| &source(rank).host).collect::<BTreeSet<_>>()),
        };
        format!("{} ({place})", self.name(ranks.iter().copied()))
    }

    pub fn ranks_of(&self, process: u64) -> impl Iterator<Item = usize> {
        (0..self.ranks.len()).filter(move |&rank| self.ranks[rank].log.source.process == process)
    }

    /// " on communicator X", if there are several.
    pub fn on(&self, group: &Group<'_>) -> String {
        if self.groups.len() > 1 { format!(" on communicator {}", group.label()) } else { String::new() }
    }

    /// "AllReduce #641". Numbers are NCCL's, and count from 0.
    pub fn operation(&self, group: &Group<'_>, counter: Counter, sequence: u64) -> String {
        let peer = counter.peer.map(|peer| {
            let way = if counter.function == braid_record::Function::Send { "to" } else { "from" };
            format!(" {way} rank {}", group.seat(peer).map_or(peer, |seat| self.ranks[seat.rank].number))
        });
        format!("{} #{sequence}{}{}", counter.function, peer.unwrap_or_default(), self.on(group))
    }
}

impl Rank<'_> {
    /// Of all its operations.
    pub fn tally(&self) -> Tally {
        let mut all = Tally::default();
        self.members.iter().flat_map(|member| member.tallies.values()).for_each(|tally| all.merge(tally));
        all
    }
}

impl<'a> Group<'a> {
    pub fn label(&self) -> String {
        if self.name.is_empty() { format!("{:016x}", self.id) } else { format!("\"{}\"", self.name) }
    }

    pub fn seat(&self, rank: u32) -> Option<Seat<'a>> {
        self.seats.binary_search_by_key(&rank, |seat| seat.member.about.rank).ok().map(|at| self.seats[at])
    }

    /// Its own numbers for the ranks that left no records.
    pub fn unrecorded(&self) -> Vec<u32> {
        (0..self.size.min(MOST_RANKS)).filter(|&rank| self.seat(rank).is_none()).collect()
    }

    /// What its collectives are counted by.
    pub fn counters(&self) -> BTreeSet<Counter> {
        let of = |seat: &Seat<'a>| {
            seat.member.ledgers.keys().copied().chain(seat.member.unfinished().map(Counter::of))
        };
        self.seats.iter().flat_map(of).filter(|counter| !counter.function.is_point_to_point()).collect()
    }

    /// The seats whose sequence numbers can be compared with each other, with kernel events and without.
    pub fn cohorts(&self) -> BTreeMap<bool, Vec<Seat<'a>>> {
        let mut cohorts = BTreeMap::<_, Vec<_>>::new();
        for &seat in self.seats.iter().filter(|seat| seat.is_comparable_with(seat)) {
            cohorts.entry(seat.log.kernel_events).or_default().push(seat);
        }
        cohorts
    }
}

impl Seat<'_> {
    /// NCCL counts a graph's replays only with kernel events, and without them shows only some.
    pub fn is_comparable_with(&self, other: &Self) -> bool {
        match (self.log.kernel_events, other.log.kernel_events) {
            (false, false) => !self.member.has_graphs && !other.member.has_graphs,
            (ours, theirs) => ours == theirs,
        }
    }
}

/// Shows `visit` each operation in turn, as every seat that recorded it saw it. Seats are given by index.
pub fn each_operation<'a>(seats: &[Seat<'a>], counter: Counter, mut visit: impl FnMut(&[(usize, &'a Op)])) {
    let mut rests: Vec<_> = seats.iter().map(|seat| seat.member.ops(counter)).collect();
    let mut column = Vec::new();
    while let Some(sequence) = rests.iter().filter_map(|rest| rest.first()).map(|op| op.sequence).min() {
        column.clear();
        for (seat, rest) in rests.iter_mut().enumerate() {
            if let Some((op, later)) = rest.split_first().filter(|(op, _)| op.sequence == sequence) {
                column.push((seat, op));
                *rest = later;
            }
        }
        visit(&column);
    }
}

/// The middle value, or the upper of the two. It reorders `values`.
pub fn median<T: Ord + Copy>(values: &mut [T]) -> Option<T> {
    (!values.is_empty()).then(|| *values.select_nth_unstable(values.len() / 2).1)
}
