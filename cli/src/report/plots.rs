//! The page's four plots. Each gives its markup, or else why there is nothing to draw.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use braid_record::{Change, Function};

use super::figures::OperationRow;
use super::plot::{Axis, COLOURS, Plot};
use super::{Report, tables};
use crate::text::{self, rate, size};

type Drawn = Result<Plot, &'static str>;
type Draw = fn(&Report<'_>) -> Drawn;

pub const ALL: [(&str, Draw); 4] = [
    ("Bus bandwidth by size", bandwidth),
    ("Mean lateness by rank", lateness),
    ("Traffic by strand", traffic),
    ("Failovers", failovers),
];

/// How many paths a plot shows, and how much of a row is left under its captions.
const ROWS: usize = 8;
const FILLED: f64 = 0.54;

const NO_STRANDS: &str = "No strand is on record. Braid's net, RMA and GIN plugins record them.";

fn time(seconds: f64) -> String {
    text::span(seconds * 1e9)
}

fn most(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::max)
}

fn time_axis(report: &Report<'_>) -> Axis {
    let mut axis = Axis::up_to(report.seconds, time);
    axis.range[1] = report.seconds.max(1e-3);
    axis.ticks.retain(|tick| tick.0 <= report.seconds);
    axis
}

fn bandwidth(report: &Report<'_>) -> Drawn {
    let point = |row: &OperationRow| Some(((row.max_bytes as f64).log2(), row.times.bus_bytes_per_second?));
    let rows: Vec<_> =
        report.operations.iter().filter(|row| row.max_bytes > 0 && point(row).is_some()).collect();
    let bits = || rows.iter().map(|row| row.max_bytes.ilog2());
    let (least, greatest) = bits().min().zip(bits().max()).ok_or("No operation has a kernel time.")?;
    let (least, greatest) = (least.saturating_sub(1), (greatest + 1).min(63));
    let ticks = (least..=greatest).step_by((greatest - least) as usize / 6 + 1);
    let ticks = ticks.map(|bits| (bits.into(), size(1 << bits))).collect();
    let highest = most(rows.iter().filter_map(|row| row.times.bus_bytes_per_second));
    let mut plot =
        Plot::new(Axis { range: [least.into(), greatest.into()], ticks }, Axis::up_to(highest, rate));
    for (at, rows) in rows.chunk_by(|a, b| (a.function, a.ranks) == (b.function, b.ranks)).enumerate() {
        // A ring's receives take as long as its sends, and would hide them.
        let dashed = if rows[0].function == Function::Recv.name() { " dashed" } else { "" };
        let class = format!("c{}{dashed}", at % COLOURS);
        let name = format!("{}, {}", rows[0].function, text::count(rows[0].ranks, "rank"));
        plot.path("polyline", &class, rows.iter().filter_map(|row| point(row)), &name);
        plot.key(&class, &name);
        for (row, point) in rows.iter().filter_map(|row| Some((row, point(row)?))) {
            plot.dot(&class, point, &format!("{name}, {}: {}", size(row.max_bytes), rate(point.1)));
        }
    }
    Ok(plot)
}

fn lateness(report: &Report<'_>) -> Drawn {
    let rows: Vec<_> =
        report.ranks.iter().filter_map(|row| Some((row, row.mean_lateness_seconds?))).collect();
    if rows.is_empty() {
        return Err(
            "Lateness needs kernel times of all-reduces, all-gathers or reduce-scatters on two ranks.",
        );
    }
    let labels = rows.iter().map(|(row, _)| tables::rank_label(report, row.job, row.rank));
    let ticks =
        labels.enumerate().step_by(rows.len().div_ceil(8)).map(|(at, label)| (at as f64 + 0.5, label));
    let ranks = Axis { range: [0.0, rows.len() as f64], ticks: ticks.collect() };
    let mut plot = Plot::new(ranks, Axis::up_to(most(rows.iter().map(|row| row.1)), time));
    let judgement = &report.why.judgement;
    let findings = || judgement.also.iter().chain([&judgement.main]);
    let late: Vec<_> = findings().filter(|it| it.verdict == crate::why::Verdict::Straggler).collect();
    for (at, (row, lateness)) in rows.iter().enumerate() {
        let is_blamed = row.job == judgement.job && late.iter().any(|it| it.ranks.contains(&row.rank));
        let tip = format!("rank {} on {}: {}", row.rank, row.host, time(*lateness));
        plot.bar(
            if is_blamed { "bad" } else { "c0" },
            (at as f64 + 0.2, 0.0),
            (at as f64 + 0.8, *lateness),
            &tip,
        );
    }
    plot.key("c0", "behind the median rank");
    late.iter().for_each(|_| plot.key("bad", "straggler"));
    Ok(plot)
}

fn note_left_out(plot: &mut Plot, rows: usize) {
    if rows > ROWS {
        plot.key("none", &format!("and {} more, not drawn", rows - ROWS));
    }
}

/// Those that were lost or carried most, on one scale.
fn traffic(report: &Report<'_>) -> Drawn {
    let mut rows: Vec<_> = report.strands.iter().filter(|row| !row.traffic.is_empty()).collect();
    let all = Some(rows.len()).filter(|&all| all > 0).ok_or(NO_STRANDS)?;
    rows.sort_by_key(|row| (Reverse(row.losses), Reverse(row.bytes)));
    rows.truncate(ROWS);
    rows.sort_by_key(|row| &row.name);
    let highest = most(rows.iter().flat_map(|row| &row.traffic).map(|point| point.1));
    let mut plot = Plot::of_rows(time_axis(report), rows.len());
    for (at, row) in rows.iter().enumerate() {
        let (floor, mut level) = (-(at as f64) - 1.0, 0.0);
        let steps = row.traffic.iter().flat_map(|&(x, y)| [(x, std::mem::replace(&mut level, y)), (x, y)]);
        let plugin = if row.plugin == "net" { String::new() } else { format!(" ({})", row.plugin) };
        let name = format!("{}{plugin}", row.name);
        plot.captions(floor + FILLED, [&name, &size(row.bytes)]);
        plot.bar("ground", (0.0, floor), (report.seconds, floor + FILLED), &name);
        plot.path("polygon", "c0", steps.map(|(x, y)| (x, floor + FILLED * y / highest)), &name);
    }
    plot.key("c0", &format!("from 0 to {} in each row", rate(highest)));
    note_left_out(&mut plot, all);
    Ok(plot)
}

fn failovers(report: &Report<'_>) -> Drawn {
    const TOLD: usize = 4;
    let mut paths = BTreeMap::<_, Vec<_>>::new();
    report.failovers.iter().for_each(|row| paths.entry(&row.name).or_default().push(row));
    if paths.is_empty() {
        return Err(if report.strands.is_empty() { NO_STRANDS } else { "No strand failed over." });
    }
    let mut plot = Plot::of_rows(time_axis(report), paths.len().min(ROWS));
    for (at, (name, rows)) in paths.iter().take(ROWS).enumerate() {
        let (floor, mut lost, mut until) = (-(at as f64) - 1.0, 0.0, 0.0_f64);
        plot.bar("up", (0.0, floor), (report.seconds, floor + FILLED), name);
        let ends_path = [Change::Lost.name(), Change::Failed.name()];
        for (at, row) in rows.iter().enumerate().filter(|(_, row)| ends_path.contains(&row.change)) {
            let back = rows[at..].iter().find(|later| later.change == Change::Back.name());
            let stop = back.map_or(report.seconds, |back| back.seconds);
            let tip = format!("at {}: {}", time(row.seconds), row.text);
            plot.bar("bad", (row.seconds, floor), (stop, floor + FILLED), &tip);
            // The strands of several connections are lost together.
            (lost, until) = (lost + (stop - until.max(row.seconds)).max(0.0), until.max(stop));
        }
        plot.captions(floor + FILLED, [name, &format!("lost for {}", time(lost))]);
    }
    plot.key("up", "up");
    plot.key("bad", "lost");
    note_left_out(&mut plot, paths.len());
    let mut told = BTreeSet::new();
    for row in report.failovers.iter().filter(|row| told.insert((&row.name, row.change))).take(TOLD) {
        plot.key("event", &format!("At {}, {} {}", time(row.seconds), row.name, row.text));
    }
    Ok(plot)
}
