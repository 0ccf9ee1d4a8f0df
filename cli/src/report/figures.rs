//! A report's figures. The fields' names are those of `braid report --json`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use braid_record::{Change, Function, StrandState};
use serde::Serialize;

use crate::job::lateness::{self, Lateness, Measures};
use crate::job::notes::{self, Note};
use crate::job::wires::{self, End, Port, Route};
use crate::job::{Job, Rank, hardware};
use crate::records::{Counter, Ledger, Log, Nanos, Records, Tally, nanos, seconds};
use crate::why::Answer;

#[derive(Serialize)]
pub struct Report<'a> {
    /// Those on record. Each rank's part counts as one, here and below.
    pub collectives: u64,
    pub point_to_point: u64,
    pub dropped: u64,
    /// All that NCCL enqueued, whether recorded, dropped or unfinished.
    pub enqueued: u64,
    /// The clock of every operation's time.
    clock: &'static str,
    pub seconds: f64,
    pub why: Answer,
    pub operations: Vec<OperationRow>,
    pub ranks: Vec<RankRow<'a>>,
    pub unfinished: Vec<Unfinished>,
    pub strands: Vec<StrandRow<'a>>,
    pub failovers: Vec<FailoverRow<'a>>,
    pub hardware: Vec<DeviceRow<'a>>,
    pub notes: Vec<Note>,
}

/// Only operations with a sound kernel time add to the times and bandwidths.
#[derive(Serialize)]
pub struct Times {
    pub count: u64,
    pub timed: u64,
    pub total_seconds: Option<f64>,
    pub longest_seconds: Option<f64>,
    pub bus_bytes_per_second: Option<f64>,
    pub best_bus_bytes_per_second: Option<f64>,
}

/// One function on communicators of one width, with sizes within a power of two.
#[derive(Serialize)]
pub struct OperationRow {
    pub function: &'static str,
    pub ranks: u32,
    pub min_bytes: u64,
    pub max_bytes: u64,
    #[serde(flatten)]
    pub times: Times,
}

#[derive(Serialize)]
pub struct RankRow<'a> {
    pub job: usize,
    pub rank: u32,
    pub host: &'a str,
    pub pid: u32,
    #[serde(flatten)]
    pub times: Times,
    pub mean_lateness_seconds: Option<f64>,
    pub mean_wait_seconds: Option<f64>,
    operations: Vec<OperationRow>,
}

#[derive(Serialize)]
pub struct Unfinished {
    pub job: usize,
    pub rank: u32,
    pub operation: String,
    pub stage: &'static str,
    pub seconds: f64,
}

#[derive(Serialize)]
pub struct StrandRow<'a> {
    pub job: usize,
    #[serde(skip)]
    pub name: String,
    pub from: Port<'a>,
    pub to: Port<'a>,
    pub lane: u32,
    pub plugin: &'static str,
    pub transport: &'static str,
    pub state: &'static str,
    #[serde(skip)]
    pub is_down: bool,
    pub bytes: u64,
    pub bytes_per_second_while_busy: Option<f64>,
    pub losses: u64,
    pub resent_bytes: u64,
    /// Seconds into the report, and bytes a second from then on.
    #[serde(skip)]
    pub traffic: Vec<(f64, f64)>,
}

#[derive(Serialize)]
pub struct FailoverRow<'a> {
    #[serde(skip)]
    pub name: String,
    pub seconds: f64,
    from: Port<'a>,
    to: Port<'a>,
    pub change: &'static str,
    pub text: String,
}

#[derive(Serialize)]
pub struct DeviceRow<'a> {
    pub link: &'static str,
    pub host: &'a str,
    pub device: &'a str,
    pub sent_bytes: f64,
    pub received_bytes: f64,
    pub sent_bytes_per_second: f64,
    pub received_bytes_per_second: f64,
    pub faults: BTreeMap<&'a str, u64>,
}

fn sum(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

impl<'a> Report<'a> {
    pub fn new(records: &Records, jobs: &'a [Job<'a>]) -> Result<Self> {
        let measures: Vec<_> = jobs.iter().map(lateness::measure_all).collect();
        let logs = || jobs.iter().flat_map(|job| job.logs.iter().copied());
        let members = || logs().flat_map(|log| log.members.values());
        let recorded = |point_to_point| {
            let tallies = members().flat_map(|member| &member.tallies);
            sum(tallies.filter(|it| it.0.0.is_point_to_point() == point_to_point).map(|it| it.1.count))
        };
        let origin = jobs.iter().map(|job| job.span()[0]).min().unwrap_or(0);
        let name = |job: usize, route: &Route<'_>| {
            if jobs.len() > 1 { format!("job {job}: {route}") } else { route.to_string() }
        };
        let routes: Vec<_> = jobs
            .iter()
            .flat_map(|job| wires::routes(job).into_iter().map(|it| (it.0, it.1, job.number)))
            .collect();
        let mut failovers: Vec<_> =
            routes.iter().flat_map(|it| failover_rows(&name(it.2, &it.0), it.0, &it.1, origin)).collect();
        failovers.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(Self {
            collectives: recorded(false),
            point_to_point: recorded(true),
            dropped: sum(logs().map(Log::dropped)),
            enqueued: sum(members().flat_map(|member| member.ledgers.values()).map(Ledger::count)),
            clock: "gpu",
            seconds: seconds(jobs.iter().map(|job| job.span()[1]).fold(origin, Nanos::max) - origin),
            why: Answer::from_measures(jobs, &measures)?,
            operations: operation_rows(jobs.iter().flat_map(|job| &job.ranks)),
            ranks: jobs.iter().zip(&measures).flat_map(|(job, measures)| rank_rows(job, measures)).collect(),
            unfinished: jobs.iter().flat_map(unfinished).collect(),
            strands: routes
                .iter()
                .map(|(route, ends, job)| strand_row(*job, name(*job, route), *route, ends, origin))
                .collect(),
            failovers,
            hardware: hardware::devices(jobs).into_iter().map(device_row).collect(),
            notes: notes::gather(records, jobs),
        })
    }

    /// Leaves only one rank in the rows of operations and of ranks.
    pub fn narrow(&mut self, jobs: &[Job<'_>], rank: u32) -> Result<()> {
        self.ranks.retain(|row| row.rank == rank);
        ensure!(!self.ranks.is_empty(), "there are no records of rank {rank}");
        self.operations =
            operation_rows(jobs.iter().flat_map(|job| &job.ranks).filter(|it| it.number == rank));
        Ok(())
    }
}

impl From<Tally> for Times {
    fn from(tally: Tally) -> Self {
        let if_timed = |value| (tally.timed > 0).then_some(value);
        Self {
            count: tally.count,
            timed: tally.timed,
            total_seconds: if_timed(tally.nanos / 1e9),
            longest_seconds: if_timed(seconds(tally.longest)),
            bus_bytes_per_second: tally.bus_bandwidth(),
            best_bus_bytes_per_second: if_timed(tally.best_rate * 1e9),
        }
    }
}

fn operation_rows<'a>(ranks: impl IntoIterator<Item = &'a Rank<'a>>) -> Vec<OperationRow> {
    let mut tallies = BTreeMap::<_, Tally>::new();
    for member in ranks.into_iter().flat_map(|rank| &rank.members) {
        for (&(function, size), tally) in &member.tallies {
            tallies.entry((function, member.about.ranks, size)).or_default().merge(tally);
        }
    }
    let row = |((function, ranks, _), tally): ((Function, _, _), Tally)| {
        let (min_bytes, max_bytes) = tally.sizes.unwrap_or_default();
        OperationRow { function: function.name(), ranks, min_bytes, max_bytes, times: tally.into() }
    };
    tallies.into_iter().map(row).collect()
}

fn rank_rows<'a>(job: &'a Job<'a>, measures: &Measures<'_>) -> Vec<RankRow<'a>> {
    let row = |(rank, lateness): (&'a Rank<'a>, Lateness)| {
        let mean = |total: f64| (lateness.compared > 0).then(|| total / lateness.compared as f64 / 1e9);
        RankRow {
            job: job.number,
            rank: rank.number,
            host: &rank.log.source.host,
            pid: rank.log.source.pid,
            times: rank.tally().into(),
            mean_lateness_seconds: mean(lateness.late),
            mean_wait_seconds: mean(lateness.waited),
            operations: operation_rows([rank]),
        }
    };
    job.ranks.iter().zip(lateness::by_rank(job, measures)).map(row).collect()
}

/// The oldest on each rank of each communicator.
fn unfinished(job: &Job<'_>) -> Vec<Unfinished> {
    let seats = job.groups.iter().flat_map(|group| group.seats.iter().map(move |seat| (group, seat)));
    let rows = seats.filter_map(|(group, seat)| {
        let operation = seat.member.unfinished().min_by_key(|operation| operation.id)?;
        let (counter, end) =
            (Counter::of(operation), seat.member.about.closed.map_or(seat.log.horizon, nanos));
        Some(Unfinished {
            job: job.number,
            rank: job.ranks[seat.rank].number,
            operation: job.operation(group, counter, operation.sequence.unwrap_or(seat.member.next(counter))),
            stage: operation.stage.name(),
            seconds: seconds((end - nanos(operation.called.or(operation.enqueued)?)).max(0)),
        })
    });
    rows.collect()
}

fn strand_row<'a>(
    job: usize,
    name: String,
    route: Route<'a>,
    ends: &[End<'_>],
    origin: Nanos,
) -> StrandRow<'a> {
    let lasts = || ends.iter().map(|end| &end.strand.last);
    let state = wires::state(ends);
    StrandRow {
        job,
        name,
        from: route.ports[0],
        to: route.ports[1],
        lane: route.lane,
        plugin: route.plugin,
        transport: route.transport.name(),
        state: state.name(),
        is_down: matches!(state, StrandState::Lost | StrandState::Failed),
        bytes: sum(lasts().map(|last| last.bytes)),
        bytes_per_second_while_busy: wires::speed(lasts().map(|last| (last.timed_bytes, nanos(last.busy)))),
        losses: sum(lasts().map(|last| last.losses)),
        resent_bytes: sum(lasts().map(|last| last.resent_bytes)),
        traffic: wires::traffic(ends)
            .into_iter()
            .map(|(time, rate)| (seconds(time - origin), rate))
            .collect(),
    }
}

fn failover_rows<'a>(name: &str, route: Route<'a>, ends: &[End<'_>], origin: Nanos) -> Vec<FailoverRow<'a>> {
    let all = ends.iter().flat_map(|end| end.failovers().map(move |(time, failover)| (end, time, failover)));
    let rows = all.filter(|it| it.2.change != Change::PeerEnded).map(|(end, time, failover)| FailoverRow {
        name: name.into(),
        seconds: seconds(time - origin),
        from: route.ports[0],
        to: route.ports[1],
        change: failover.change.name(),
        text: wires::tell(end, failover),
    });
    rows.collect()
}

fn device_row(device: hardware::Device<'_>) -> DeviceRow<'_> {
    let ([sent, received], rates) = (device.bytes(), device.rates());
    DeviceRow {
        link: device.metric.name(),
        host: device.host,
        device: device.name,
        sent_bytes: sent.round(),
        received_bytes: received.round(),
        sent_bytes_per_second: rates[0],
        received_bytes_per_second: rates[1],
        faults: device.faults,
    }
}
