//! A report's tables.

use super::Report;
use super::figures::{RankRow, Times};
use crate::text::{self, Table, number, rate, size};

fn time(seconds: f64) -> String {
    text::span(seconds * 1e9)
}

fn or_dash(value: Option<f64>, show: fn(f64) -> String) -> String {
    value.map_or("-".into(), show)
}

fn mean(times: &Times) -> String {
    or_dash(times.total_seconds.map(|total| total / times.timed as f64), time)
}

/// A rank's number, behind its job's if there are several.
pub fn rank_label(report: &Report<'_>, job: usize, rank: u32) -> String {
    if report.why.other_jobs.is_empty() { rank.to_string() } else { format!("{job}/{rank}") }
}

/// Each with up to `rows` rows.
pub fn all(report: &Report<'_>, rows: usize) -> [Table; 6] {
    let tables = [unfinished, operations, |it: &Report<'_>| ranks(it, false), strands, failovers, hardware];
    let mut tables = tables.map(|table| table(report));
    if report.ranks.len() > rows {
        tables[2] = ranks(report, true);
    }
    tables.map(|table| table.at_most(rows))
}

fn unfinished(report: &Report<'_>) -> Table {
    let rows = report.unfinished.iter().map(|row| {
        [rank_label(report, row.job, row.rank), row.operation.clone(), row.stage.into(), time(row.seconds)]
    });
    Table::new("Unfinished operations", 3, &["rank", "operation", "stage", "for"]).rows(rows)
}

pub fn operations(report: &Report<'_>) -> Table {
    let header = &["operation", "ranks", "size", "count", "mean", "longest", "bus bandwidth", "best"];
    let rows = report.operations.iter().map(|row| {
        let (least, most) = (size(row.min_bytes), size(row.max_bytes));
        [
            row.function.into(),
            row.ranks.to_string(),
            if least == most { most } else { format!("{least} to {most}") },
            number(row.times.count),
            mean(&row.times),
            or_dash(row.times.longest_seconds, time),
            or_dash(row.times.bus_bytes_per_second, rate),
            or_dash(row.times.best_bus_bytes_per_second, rate),
        ]
    });
    Table::new("Operations, by the GPU's clock", 1, header).rows(rows)
}

fn ranks(report: &Report<'_>, latest_first: bool) -> Table {
    let header =
        &["rank", "host", "pid", "count", "kernel time", "bus bandwidth", "mean lateness", "mean wait"];
    let mut rows: Vec<_> = report.ranks.iter().collect();
    if latest_first {
        let lateness = |row: &RankRow<'_>| row.mean_lateness_seconds.unwrap_or(0.0);
        rows.sort_by(|a, b| lateness(b).total_cmp(&lateness(a)));
    }
    let rows = rows.into_iter().map(|row| {
        [
            rank_label(report, row.job, row.rank),
            row.host.into(),
            row.pid.to_string(),
            number(row.times.count),
            or_dash(row.times.total_seconds, time),
            or_dash(row.times.bus_bytes_per_second, rate),
            or_dash(row.mean_lateness_seconds, time),
            or_dash(row.mean_wait_seconds, time),
        ]
    });
    Table::new(if latest_first { "Ranks, latest first" } else { "Ranks" }, 2, header).rows(rows)
}

fn strands(report: &Report<'_>) -> Table {
    let header = &["path", "plugin", "over", "state", "carried", "while busy", "losses"];
    let rows = report.strands.iter().map(|row| {
        [
            row.name.clone(),
            row.plugin.into(),
            row.transport.into(),
            row.state.into(),
            size(row.bytes),
            or_dash(row.bytes_per_second_while_busy, rate),
            number(row.losses),
        ]
    });
    Table::new("Strands", 4, header).rows(rows)
}

fn failovers(report: &Report<'_>) -> Table {
    let rows = report.failovers.iter().map(|row| [time(row.seconds), row.name.clone(), row.text.clone()]);
    Table::new("Failovers", 3, &["at", "path", "what happened"]).rows(rows)
}

pub fn hardware(report: &Report<'_>) -> Table {
    let rows = report.hardware.iter().map(|row| {
        let faults = row.faults.iter().map(|(name, rise)| format!("{name} +{rise}"));
        [
            row.link.into(),
            row.host.into(),
            row.device.into(),
            rate(row.sent_bytes_per_second),
            rate(row.received_bytes_per_second),
            if row.faults.is_empty() { "-".into() } else { text::list(faults) },
        ]
    });
    Table::new(
        "Link counters, for all processes",
        3,
        &["link", "host", "device", "sent", "received", "faults"],
    )
    .rows(rows)
}
