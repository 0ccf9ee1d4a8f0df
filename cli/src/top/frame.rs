//! One view. The fields' names are those of `braid top --json`.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use crate::job::notes::{self, Note};
use crate::job::wires::{self, Port};
use crate::job::{Job, Rank, hardware};
use crate::records::{Counter, Nanos, Records, SECOND, bus_bytes, nanos, seconds};
use crate::text::{self, BOLD, Table, rate};
use crate::why::{Answer, Judgement};

/// Rates are over this much of the latest records.
const WINDOW: Nanos = 5 * SECOND;

#[derive(Serialize)]
pub struct Frame<'a> {
    why: Judgement,
    /// Those at fault first.
    ranks: Vec<RankRow<'a>>,
    strands: Vec<StrandRow<'a>>,
    hardware: Vec<DeviceRow<'a>>,
    notes: Vec<Note>,
}

#[derive(Serialize)]
struct RankRow<'a> {
    rank: u32,
    host: &'a str,
    state: &'static str,
    /// The oldest operation that it has not finished.
    unfinished: Option<String>,
    operations: u64,
    operations_per_second: f64,
    /// While its kernels ran, by the GPU's clock.
    bus_bytes_per_second: Option<f64>,
}

#[derive(Serialize)]
struct StrandRow<'a> {
    #[serde(skip)]
    name: String,
    from: Port<'a>,
    to: Port<'a>,
    lane: u32,
    plugin: &'static str,
    state: &'static str,
    bytes_per_second: f64,
}

#[derive(Serialize)]
struct DeviceRow<'a> {
    link: &'static str,
    host: &'a str,
    device: &'a str,
    sent_bytes_per_second: f64,
    received_bytes_per_second: f64,
}

impl<'a> Frame<'a> {
    /// Of the job that `braid why` would judge.
    pub fn new(records: &Records, jobs: &'a [Job<'a>]) -> Result<Self> {
        let why = Answer::on(records, jobs)?.judgement;
        let at = jobs.iter().position(|job| job.number == why.job).unwrap_or(0);
        let (job, alone) = (&jobs[at], &jobs[at..=at]);
        let mut ranks: Vec<_> = job.ranks.iter().map(|rank| rank_row(job, rank)).collect();
        ranks.sort_by_key(|row| why.main.ranks.binary_search(&row.rank).is_err());
        let [start, stop] = job.span();
        let since = start.max(stop - WINDOW);
        let strands = wires::routes(job).into_iter().map(|(route, ends)| {
            let traffic = wires::traffic(&ends);
            let bytes = traffic.windows(2).map(|it| it[0].1 * seconds((it[1].0 - it[0].0.max(since)).max(0)));
            StrandRow {
                name: route.to_string(),
                from: route.ports[0],
                to: route.ports[1],
                lane: route.lane,
                plugin: route.plugin,
                state: wires::state(&ends).name(),
                bytes_per_second: bytes.fold(0.0, |sum, it| sum + it) / seconds((stop - since).max(1)),
            }
        });
        let hardware = hardware::devices(alone).into_iter().map(|mut device| {
            device.intervals.retain(|interval| interval.stop > since);
            let [sent_bytes_per_second, received_bytes_per_second] = device.rates();
            let (link, host, device) = (device.metric.name(), device.host, device.name);
            DeviceRow { link, host, device, sent_bytes_per_second, received_bytes_per_second }
        });
        let notes = notes::gather(records, alone);
        Ok(Self { why, ranks, strands: strands.collect(), hardware: hardware.collect(), notes })
    }
}

fn rank_row<'a>(job: &Job<'_>, rank: &Rank<'a>) -> RankRow<'a> {
    let log = rank.log;
    let ledgers = || rank.members.iter().flat_map(|member| member.ledgers.iter().map(move |it| (member, it)));
    let firsts = ledgers().filter_map(|(_, (_, ledger))| ledger.ops.first()).map(|op| op.entered);
    let since = firsts.min().unwrap_or(0).max(log.horizon - WINDOW);
    let (mut count, mut bytes, mut busy) = (0, 0.0, 0.0);
    for (member, (counter, ledger)) in ledgers() {
        for op in ledger.ops.iter().rev().take_while(|op| op.entered >= since) {
            count += 1;
            if let Some(run) = op.run_time() {
                bytes += bus_bytes(counter.function, op.bytes, member.about.ranks);
                busy += seconds(run);
            }
        }
    }
    let open = rank.members.iter().flat_map(|&member| member.unfinished().map(move |it| (member, it)));
    let unfinished = open.min_by_key(|(_, operation)| operation.id).and_then(|(member, operation)| {
        let group = job.groups.iter().find(|group| group.id == member.about.id)?;
        let counter = Counter::of(operation);
        let name = job.operation(group, counter, operation.sequence.unwrap_or(member.next(counter)));
        let age = log.horizon - nanos(operation.called.or(operation.enqueued)?);
        Some(format!("{name}, {} for {}", operation.stage, text::time(age.max(0))))
    });
    RankRow {
        rank: rank.number,
        host: &log.source.host,
        state: log.state(),
        unfinished,
        operations: rank.tally().count,
        operations_per_second: f64::from(count) / seconds((log.horizon - since).max(1)),
        bus_bytes_per_second: (busy > 0.0).then(|| bytes / busy),
    }
}

impl fmt::Display for Frame<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranks = self.ranks.iter().map(|row| {
            [
                row.rank.to_string(),
                row.host.into(),
                row.state.into(),
                row.unfinished.clone().unwrap_or("-".into()),
                text::number(row.operations),
                format!("{:.1}", row.operations_per_second),
                row.bus_bytes_per_second.map_or("-".into(), rate),
            ]
        });
        let strands = self.strands.iter();
        let strands =
            strands.map(|it| [it.name.clone(), it.plugin.into(), it.state.into(), rate(it.bytes_per_second)]);
        let devices = self.hardware.iter().map(|row| {
            let [sent, received] = [row.sent_bytes_per_second, row.received_bytes_per_second].map(rate);
            [row.link.into(), row.host.into(), row.device.into(), sent, received]
        });
        let of_ranks = &["rank", "host", "state", "in", "operations", "a second", "bus bandwidth"];
        write!(out, "{BOLD}Job {}: {}{BOLD:#}\n{}", self.why.job, self.why.about, self.why)?;
        write!(out, "{}", Table::new("Ranks, by the GPU's clock", 4, of_ranks).rows(ranks))?;
        write!(out, "{}", Table::new("Strands", 3, &["path", "plugin", "state", "traffic"]).rows(strands))?;
        let of_devices = &["link", "host", "device", "sent", "received"];
        write!(out, "{}", Table::new("Link counters, for all processes", 3, of_devices).rows(devices))?;
        out.write_str(&notes::to_text(&self.notes))
    }
}
