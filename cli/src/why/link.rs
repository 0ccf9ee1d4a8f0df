//! Links that are stalled, down, slow or unsteady.

use std::collections::{BTreeMap, BTreeSet};

use braid_record::{Change, Span, SpanKind, StrandState, Transport};

use super::finding::LINES;
use super::{Finding, Verdict, death};
use crate::job::wires::{self, End, Port};
use crate::job::{Job, Seat, median};
use crate::records::{Mark, Nanos, SECOND, Strand, nanos};
use crate::text;

/// A false alarm is over well before this.
const OUTAGE: Nanos = 2 * SECOND;
/// A path is unsteady once it has been lost this often, and this many times as often as another of its link.
const LOSSES: usize = 3;
/// A port is slow if others like it are this many times as fast,
const SLOWER: f64 = 2.5;
/// and it was busy for this long, and for this share of the time in which it had traffic.
const LEAST_BUSY: Nanos = SECOND / 2;
const LEAST_SHARE: f64 = 0.1;
/// Fewer timed bytes say nothing of a port's speed.
const LEAST_BYTES: u64 = 128 << 10;
/// Speeds are compared over the whole run, and over this last part of it.
const LATELY: Nanos = 30 * SECOND;

/// One finding for all `faults`, each of which is an end and a line of evidence.
fn blame<'a>(job: &Job<'_>, faults: Vec<(End<'a>, String)>, state: &str) -> Option<Finding> {
    let mut lines = BTreeMap::new();
    for (end, line) in &faults {
        let [from, to] = end.ports();
        lines.entry([from.min(to), from.max(to)]).or_insert(line);
    }
    let [from, to] = faults.first()?.0.ports();
    let others = lines.len() - 1;
    let others =
        if others > 0 { format!(", as well as {}", text::count(others, "other link")) } else { "".into() };
    let processes: BTreeSet<_> = faults.iter().flat_map(|(end, _)| end.processes()).collect();
    let ranks: Vec<_> = processes.into_iter().flat_map(|process| job.ranks_of(process)).collect();
    let users = (!ranks.is_empty()).then(|| format!("at the ends: {}", job.name(ranks.iter().copied())));
    let finding = Finding::new(Verdict::Link, format!("the link between {from} and {to} is {state}{others}"));
    let evidence = lines.values().take(LINES).map(|line| format!("from {line}"));
    Some(finding.blaming(job, ranks).between(lines.keys().copied()).because(evidence).because(users))
}

fn line(end: End<'_>, what: impl std::fmt::Display) -> (End<'_>, String) {
    let [from, to] = end.ports();
    (end, format!("{from} to {to}: {what}"))
}

/// The ends whose peers have not fallen silent, and when each link's peer left it. Either would explain a silence.
fn with_peers<'a>(job: &'a Job<'_>) -> impl Iterator<Item = (End<'a>, Option<Nanos>)> {
    let dead: BTreeSet<_> =
        death::silent(job).iter().map(|&rank| job.ranks[rank].log.source.process).collect();
    let link = |end: &End<'_>| (end.log.source.process, end.log.source.plugin, end.strand.about.link);
    let leaving =
        |end: End<'_>| Some((link(&end), end.failovers().find(|(_, it)| it.change == Change::PeerEnded)?.0));
    let left: BTreeMap<_, _> = wires::ends(job).filter_map(leaving).collect();
    let ends = wires::ends(job).filter(move |end| !dead.contains(&end.strand.about.peer_process));
    ends.map(move |end| (end, left.get(&link(&end)).copied()))
}

/// Links on which nothing gets through.
pub fn stalled(job: &Job<'_>) -> Option<Finding> {
    let fault = |end: End<'_>| {
        let (strand, last) = (end.strand, end.strand.last);
        if let Some((_, failure)) = end.failovers().find(|(_, failover)| failover.change == Change::Failed) {
            return Some(wires::tell(&end, failure));
        }
        let is_due =
            last.waiting_bytes > 0 && nanos(last.silence) >= SECOND && last.state != StrandState::Closed;
        let mut siblings = end.log.strands.values().filter(|other| other.about.link == strand.about.link);
        let (waiting, silence) = (text::size(last.waiting_bytes), text::time(nanos(last.silence)));
        (is_due && siblings.all(|other| other.moved <= nanos(last.time) - SECOND / 2))
            .then(|| format!("{waiting} unacknowledged for {silence}, and no other path takes it"))
    };
    let ends = with_peers(job).filter(|(_, left)| left.is_none());
    blame(job, ends.filter_map(|(end, _)| Some(line(end, fault(end)?))).collect(), "stalled")
}

/// Paths that were lost and have not come back.
pub fn down(job: &Job<'_>) -> Option<Finding> {
    let fault = |end: End<'_>, left: Option<Nanos>| {
        let (time, failover) =
            end.failovers().rfind(|(_, it)| matches!(it.change, Change::Lost | Change::Back))?;
        let last = end.strand.last;
        let until = if last.state == StrandState::Closed { nanos(last.time) } else { end.log.horizon };
        let outage = end.clock.convert(until).min(left.unwrap_or(Nanos::MAX)) - time;
        (failover.change == Change::Lost && outage >= OUTAGE).then(|| {
            format!("{}. It has stayed down for {}", wires::tell(&end, failover), text::time(outage))
        })
    };
    blame(job, with_peers(job).filter_map(|(end, left)| Some(line(end, fault(end, left)?))).collect(), "down")
}

/// Paths that are lost again and again, as one is that has become too slow to tell from a dead one.
pub fn unsteady(job: &Job<'_>) -> Option<Finding> {
    let losses = |strand: &Strand| strand.failovers.iter().filter(|it| it.change == Change::Lost).count();
    let fault = |end: End<'_>| {
        let (times, about) = (losses(end.strand), &end.strand.about);
        if times < LOSSES || !about.sending {
            return None;
        }
        let returns = end.strand.failovers.iter().filter(|it| it.change == Change::Back);
        let away = returns.filter_map(|it| it.pause).map(nanos).fold(0, Nanos::saturating_add);
        let (first, _) = end.failovers().next()?;
        let share = away as f64 / (end.clock.convert(end.log.horizon) - first).max(1) as f64;
        // Congestion, or a machine too busy to poll, troubles every path alike.
        let mut siblings =
            end.log.strands.values().filter(|other| other.about.link == about.link && !other.about.standby);
        let steady = siblings
            .find(|other| LOSSES * losses(other) <= times && other.last.bytes > end.strand.last.bytes)?;
        let (away_for, nic, theirs) =
            (text::time(away), &steady.about.nic, text::count(losses(steady), "time"));
        (away >= OUTAGE && share >= LEAST_SHARE)
            .then(|| format!("lost {times} times, for {away_for} in all, while {nic} was lost {theirs}"))
    };
    blame(job, wires::ends(job).filter_map(|end| Some(line(end, fault(end)?))).collect(), "slow or unsteady")
}

/// RDMA ports that are far slower than their like. On TCP, a slow receiver would look the same.
pub fn slow(job: &Job<'_>) -> Option<Finding> {
    let [start, stop] = job.span();
    slow_since(job, start).or_else(|| (stop - start > 2 * LATELY).then(|| slow_since(job, stop - LATELY))?)
}

/// What an end timed since some time.
#[derive(Clone, Copy)]
struct Load<'a> {
    end: End<'a>,
    bytes: u64,
    busy: Nanos,
    elapsed: Nanos,
}

fn load(end: End<'_>, since: Nanos) -> Option<Load<'_>> {
    let (about, marks) = (&end.strand.about, &end.strand.marks);
    let before = marks.iter().rfind(|mark| end.clock.convert(mark.time) < since).copied();
    let (from, to) = (before.unwrap_or(Mark { time: marks.first()?.time, ..Mark::default() }), marks.last()?);
    let (bytes, busy) = (to.timed_bytes.saturating_sub(from.timed_bytes), to.busy - from.busy);
    let counts =
        about.sending && about.transport == Transport::Rdma && !about.standby && bytes > 0 && busy > 0;
    let first = marks.iter().find(|mark| mark.bytes > 0)?.time.max(from.time);
    counts.then_some(Load { end, bytes, busy, elapsed: end.strand.moved - first })
}

fn slow_since(job: &Job<'_>, since: Nanos) -> Option<Finding> {
    let loads: Vec<_> = wires::ends(job).filter_map(|end| load(end, since)).collect();
    // A port is judged on all that it sends, or receives, since its strands share it.
    let mut ports = BTreeMap::<(u32, usize, Port<'_>), Vec<Load<'_>>>::new();
    let keys = |load: &Load<'_>| [0, 1].map(|way| (load.end.strand.about.nominal_mbps, way));
    for load in &loads {
        for (nominal, way) in keys(load) {
            ports.entry((nominal, way, load.end.ports()[way])).or_default().push(*load);
        }
    }
    ports.retain(|_, loads| loads.iter().map(|load| load.bytes).fold(0, u64::saturating_add) >= LEAST_BYTES);
    let speed = |loads: &[Load<'_>]| wires::speed(loads.iter().map(|it| (it.bytes, it.busy))).unwrap_or(0.0);
    let mut speeds = BTreeMap::<_, Vec<_>>::new();
    // Positive floats order as their bits do.
    ports.iter().for_each(|(key, loads)| speeds.entry(key.0).or_default().push(speed(loads).to_bits()));
    let usual: BTreeMap<_, _> = speeds
        .iter_mut()
        .filter_map(|(&nominal, all)| Some((nominal, f64::from_bits(median(all)?))))
        .collect();
    ports.retain(|key, loads| speed(loads) * SLOWER < usual[&key.0]);
    let fault = |load: &Load<'_>| {
        let slow = keys(load).map(|(nominal, way)| ports.get(&(nominal, way, load.end.ports()[way])));
        let has_other_peers =
            |loads: &Vec<Load<'_>>| loads.iter().any(|it| it.end.ports() != load.end.ports());
        // One slow end with one peer may only be sharing that peer with others.
        let port =
            slow.into_iter().flatten().find(|it| slow.iter().all(Option::is_some) || has_other_peers(it))?;
        let share = load.busy as f64 / load.elapsed.max(load.busy) as f64;
        let (ours, others) = (text::rate(speed(port)), text::rate(usual[&keys(load)[0].0]));
        (load.busy >= LEAST_BUSY && share >= LEAST_SHARE)
            .then(|| format!("{ours} while busy, where ports like it reach {others}"))
    };
    blame(job, loads.iter().filter_map(|load| Some(line(load.end, fault(load)?))).collect(), "slow")
}

/// From the proxy's steps, on any network: a transfer that both ends have posted, and that never ends.
pub fn stalled_step(job: &Job<'_>) -> Option<Finding> {
    let waited = |seat: &Seat<'_>, span: &Span| {
        // A send's third wait is for the network, and so is a receive's first.
        let since = if span.sending {
            span.third_mark?
        } else {
            span.first_mark.filter(|_| span.second_mark.is_none())?
        };
        let is_ours = span.kind == SpanKind::ProxyStep && span.communicator == Some(seat.member.about.key);
        Some(seat.log.horizon - nanos(since)).filter(|&waited| is_ours && waited >= SECOND)
    };
    job.groups.iter().find_map(|group| {
        let mut sends =
            group.seats.iter().flat_map(|from| from.log.open_spans.iter().map(move |it| (from, it)));
        sends.find_map(|(from, send)| {
            let (long, to) = (waited(from, send).filter(|_| send.sending)?, group.seat(send.peer?)?);
            let matches = |it: &&Span| {
                !it.sending && it.peer == Some(from.member.about.rank) && it.channel == send.channel
            };
            to.log.open_spans.iter().filter(matches).find_map(|receive| waited(&to, receive))?;
            let (sender, receiver) = (job.locate(&[from.rank]), job.locate(&[to.rank]));
            let finding =
                Finding::new(Verdict::Link, format!("the link from {sender} to {receiver} is stalled"));
            Some(finding.blaming(job, [from.rank, to.rank]).because([
                format!(
                    "both ends posted a transfer, and it has been on the network for {}",
                    text::time(long)
                ),
                "its NICs are unknown: only Braid's net plugin records them".into(),
            ]))
        })
    })
}
