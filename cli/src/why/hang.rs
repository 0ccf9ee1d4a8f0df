//! Follows the waits, across communicators, to the ranks that wait for nobody.

use std::collections::BTreeSet;

use super::finding::LINES;
use super::stall::{Stall, Step};
use super::{Finding, Verdict, death, link, mismatch};
use crate::job::{Job, Seat, wires};
use crate::records::{Nanos, SECOND};
use crate::text;

/// If no rank is missing, it takes this long to tell a hang from a slow operation.
const BEYOND_DOUBT: Nanos = 10 * SECOND;

/// Causes are tried in the order in which they can bring about the later ones' signs.
pub fn explain(job: &Job<'_>, stalls: &[Stall<'_>]) -> Option<Finding> {
    let held: Vec<_> = stalls.iter().filter(|stall| stall.is_long() || was_given_up(stall)).collect();
    let waiting: BTreeSet<_> = held.iter().flat_map(|stall| stall.waiters()).collect();
    let absent = |step| held.iter().find_map(|stall| holding_up(job, &held, stall, &waiting, step));
    death::silenced(job, &held, false)
        .or_else(|| link::stalled(job).map(|finding| finding.because(waits(job, &held))))
        .or_else(|| absent(Step::Absent))
        .or_else(|| death::silenced(job, &held, true))
        .or_else(|| mismatch::of_order(job, &held))
        .or_else(|| link::stalled_step(job).map(|finding| finding.because(waits(job, &held))))
        .or_else(|| death::witnessed(job).map(|finding| finding.because(waits(job, &held))))
        .or_else(|| absent(Step::Called))
        .or_else(|| absent(Step::Enqueued))
        .or_else(|| unexplained(job, &held))
}

fn was_given_up(stall: &Stall<'_>) -> bool {
    stall.waits.iter().any(|wait| wait.gave_up)
}

/// A line for each of the first stalls.
pub fn waits(job: &Job<'_>, stalls: &[&Stall<'_>]) -> Vec<String> {
    let line = |stall: &&Stall<'_>| {
        let (who, what, long) = (job.name(stall.waiters()), stall.name(job), text::time(stall.longest()));
        match stall.waits.iter().map(|wait| wait.step).max() {
            Some(Step::Beyond) => format!("{who} entered {what}, and did nothing more for {long}"),
            _ if was_given_up(stall) => format!("{who} waited in {what} for {long}, then gave up"),
            _ => {
                format!("{who} waited in {what} for {long}{}", if job.is_running() { " so far" } else { "" })
            }
        }
    };
    let mut lines: Vec<_> = stalls.iter().take(LINES).map(line).collect();
    if stalls.len() > LINES {
        let others = job.name(stalls[LINES..].iter().flat_map(|stall| stall.waiters()));
        lines.push(format!("{others} waited in {}", text::count(stalls.len() - LINES, "other operation")));
    }
    lines
}

/// The ranks that came no further than `step` with the operation of `stall`, and wait for nobody themselves.
fn holding_up(
    job: &Job<'_>,
    held: &[&Stall<'_>],
    stall: &Stall<'_>,
    waiting: &BTreeSet<usize>,
    step: Step,
) -> Option<Finding> {
    let is_root = |(seat, came): &&(Seat<'_>, Step)| *came == step && !waiting.contains(&seat.rank);
    let roots =
        |stall: &Stall<'_>| stall.behind.iter().filter(is_root).map(|it| it.0.rank).collect::<Vec<_>>();
    // When a job is interrupted, its ranks leave at different operations.
    let is_telling = |stall: &Stall<'_>| {
        match step {
            Step::Absent => stall.is_long() || stall.behind.len() <= stall.waits.len(),
            // NCCL connects at the first use of an algorithm, and a stream may have long work before it.
            _ => stall.is_long() && stall.longest() >= BEYOND_DOUBT,
        }
    };
    // A proxy that has lost a peer reports no more kernels, so that sign counts only if every rank is seen.
    let is_plain = step == Step::Absent || (stall.unseen.is_empty() && stall.unrecorded.is_empty());
    let first = roots(stall);
    if first.is_empty() || !is_telling(stall) || !is_plain {
        return None;
    }
    let (who, what) = (job.locate(&first), stall.name(job));
    let summary = match step {
        Step::Absent if stall.counter.peer.is_some() => {
            format!("{who} never answered {what} of {}", job.name(stall.waiters()))
        }
        Step::Absent => format!("{who} never entered {what}"),
        Step::Called => format!("{who} called {what}, but NCCL never launched it there"),
        _ => format!("{who} enqueued {what}, but its kernel never started"),
    };
    let all: BTreeSet<_> = held.iter().filter(|it| is_telling(it)).flat_map(|it| roots(it)).collect();
    let others: Vec<_> = all.iter().copied().filter(|rank| !first.contains(rank)).collect();
    let hint = match step {
        Step::Absent if !job.ranks[first[0]].log.kernel_events => {
            Some("with kernel events off, it may itself be waiting in an earlier operation")
        }
        Step::Absent => None,
        Step::Called => Some("it may be in a group that has not ended, or connecting to its peers"),
        _ => Some("earlier work on that GPU's stream has not finished, or the GPU has stopped"),
    };
    let finding = Finding::new(Verdict::Hang, summary)
        .blaming(job, all)
        .because(waits(job, held))
        .because(first.iter().take(LINES).map(|&rank| last_seen(job, rank)))
        .because((!others.is_empty()).then(|| format!("{} held up other operations", job.locate(&others))));
    Some(finding.because(hint.map(String::from)).because(blind_spots(job, stall)))
}

/// What a rank last did, and what became of it.
pub fn last_seen(job: &Job<'_>, rank: usize) -> String {
    let seats = job.groups.iter().flat_map(|group| group.seats.iter().map(move |seat| (group, seat)));
    let lasts = seats.filter(|(_, seat)| seat.rank == rank).flat_map(|(group, seat)| {
        seat.member
            .ledgers
            .iter()
            .filter_map(move |(&counter, ledger)| Some((group, counter, ledger.ops.last()?)))
    });
    let (who, log) = (job.name([rank]), job.ranks[rank].log);
    let Some((group, counter, op)) = lasts.max_by_key(|(.., op)| op.entered) else {
        return format!("{who} has no operation on record");
    };
    let (last, since) =
        (job.operation(group, counter, op.sequence), text::time((log.horizon - op.entered).max(0)));
    match (log.is_alive(), log.has_ended()) {
        (true, _) => format!("{who} is alive, and last ran {last}, {since} ago"),
        (_, true) => format!("{who} last ran {last}, and left NCCL {since} later"),
        _ => format!("{who} last ran {last}, and its records end {since} later"),
    }
}

fn blind_spots(job: &Job<'_>, stall: &Stall<'_>) -> Vec<String> {
    let is_apart =
        |seat: &&Seat<'_>| seat.log.kernel_events != job.ranks[stall.waits[0].rank].log.kernel_events;
    let (apart, lacking): (Vec<_>, Vec<_>) = stall.unseen.iter().partition(is_apart);
    let name =
        |seats: Vec<&Seat<'_>>| (!seats.is_empty()).then(|| job.name(seats.iter().map(|seat| seat.rank)));
    let unrecorded = (!stall.unrecorded.is_empty()).then(|| text::ranks(stall.unrecorded.iter().copied()));
    let lines = [
        unrecorded.map(|who| format!("there are no records of {who}{}", job.on(stall.group))),
        name(apart)
            .map(|who| format!("{who} cannot be compared, since kernel events are set otherwise there")),
        name(lacking).map(|who| format!("the records of {who} do not show that operation's state")),
    ];
    lines.into_iter().flatten().collect()
}

fn unexplained(job: &Job<'_>, held: &[&Stall<'_>]) -> Option<Finding> {
    let long = || held.iter().filter(|stall| stall.is_long());
    let stall = long().find(|stall| stall.behind.is_empty()).or(long().next())?;
    let [_, end] = job.span();
    if wires::ends(job).any(|it| it.strand.last.bytes > 0 && it.clock.convert(it.strand.moved) > end - SECOND)
    {
        return None;
    }
    let (what, blind_spots) = (stall.name(job), blind_spots(job, stall));
    let finding = match stall.longest() {
        _ if !blind_spots.is_empty() => {
            Finding::new(Verdict::Unknown, format!("{what} is stalled, and not every rank in it can be seen"))
        }
        BEYOND_DOUBT.. => {
            Finding::new(Verdict::Hang, format!("{what} is stalled, and the records do not show why"))
        }
        _ => Finding::new(
            Verdict::Unknown,
            format!("{what} is stalled or slow, and no rank is missing from it"),
        ),
    };
    let advice = match stall.waits.iter().map(|wait| wait.step).max() {
        Some(Step::Called) => Some("no rank has launched it: NCCL may be connecting"),
        Some(Step::Enqueued) => Some("no GPU has started it: earlier work on the streams has not finished"),
        _ if wires::ends(job).next().is_none() => {
            Some("Braid's net plugin, or BRAID_LEVEL=steps, would show whether a link is at fault")
        }
        _ => None,
    };
    Some(finding.because(waits(job, held)).because(blind_spots).because(advice.map(String::from)))
}
