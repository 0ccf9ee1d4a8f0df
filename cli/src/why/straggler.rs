//! Ranks that are late again and again, through no wait of their own.

use super::finding::LINES;
use super::{Finding, Verdict};
use crate::job::lateness::{self, Lateness, Measures};
use crate::job::{Group, Job, Seat, median};
use crate::records::{MILLISECOND, Nanos};
use crate::text;

/// Seven like delays, with no early arrival between them, reach this.
const LEAST_STEADINESS: f64 = 2.5;
/// A lateness, and the share of the time that it must cost. Either pair will do.
const HARMFUL: [(Nanos, f64); 2] = [(MILLISECOND, 0.05), (10 * MILLISECOND, 0.01)];
/// On a busy machine every rank is late at times, and waits at others. A straggler is late this many times more.
const ONE_SIDED: f64 = 4.0;
/// A rank that has only lately fallen behind shows in this last part of a run, if that is long enough.
const LAST_PART: usize = 8;
const LONG_RUN: u64 = 800;

pub fn find<'a>(job: &Job<'a>, measures: &Measures<'a>) -> Option<Finding> {
    let mut found = Vec::new();
    for (group, whole) in job.groups.iter().zip(measures) {
        let mut late = stragglers(job, whole);
        if late.is_empty() && whole.iter().any(|(_, lateness)| lateness.compared >= LONG_RUN) {
            late = stragglers(job, &lateness::measure(group, LAST_PART));
        }
        found.extend(late.into_iter().map(|(seat, lateness)| (group, seat, lateness)));
    }
    found.sort_by(|a, b| b.2.net.total_cmp(&a.2.net));
    let &(group, _, worst) = found.first()?;
    let mut ranks: Vec<_> = found.iter().map(|(_, seat, _)| seat.rank).collect();
    ranks.sort_unstable();
    ranks.dedup();
    let (verb, by) = (if ranks.len() == 1 { "is" } else { "are" }, text::span(worst.typical()));
    let summary = format!("{} {verb} late by about {by}, and the others wait", job.locate(&ranks));
    let each = |time: f64| text::span(time / worst.compared as f64);
    let (own, usual, cost) = (each(worst.own), each(worst.usual), worst.cost() * 100.0);
    let unrecorded = group.unrecorded();
    let finding = Finding::new(Verdict::Straggler, summary)
        .blaming(job, ranks)
        .because(
            found.iter().take(LINES).map(|(group, seat, lateness)| came_last(job, group, seat, lateness)),
        )
        .because([
            format!("a collective takes {own} there, and {usual} on the ranks that wait in it"),
            format!("that costs them {}, or {cost:.0}% of the time", text::span(worst.net)),
        ]);
    Some(finding.because(
        (!unrecorded.is_empty()).then(|| {
            format!("there are no records of {}, which may be later still", text::ranks(unrecorded))
        }),
    ))
}

fn came_last(job: &Job<'_>, group: &Group<'_>, seat: &Seat<'_>, lateness: &Lateness) -> String {
    let (who, all) = (job.name([seat.rank]), text::count(lateness.compared, "collective"));
    format!("{who} came last to {} of {all}{}", text::number(lateness.last), job.on(group))
}

fn stragglers<'a>(job: &Job<'a>, measured: &[(Seat<'a>, Lateness)]) -> Vec<(Seat<'a>, Lateness)> {
    let stands_out = |it: &Lateness| {
        it.steadiness() >= LEAST_STEADINESS
            && it.net >= ONE_SIDED * it.waited
            && HARMFUL.iter().any(|&(by, cost)| it.typical() >= by as f64 && it.cost() >= cost)
    };
    let mut late: Vec<_> = measured.iter().copied().filter(|(_, lateness)| stands_out(lateness)).collect();
    if !late.is_empty() {
        let mut all: Vec<_> = measured.iter().map(|(seat, it)| time_elsewhere(job, seat, it)).collect();
        // The lower middle, since half the ranks may be held up.
        all.iter_mut().for_each(|time| *time = -*time);
        let usual = -median(&mut all).unwrap_or(0);
        late.retain(|(seat, it)| ((time_elsewhere(job, seat, it) - usual) as f64) < it.net / 2.0);
    }
    late
}

/// A rank's time in all its other operations meanwhile. One that is held up there is late here through no fault.
fn time_elsewhere(job: &Job<'_>, seat: &Seat<'_>, lateness: &Lateness) -> Nanos {
    let [start, stop] = lateness.span.unwrap_or_default();
    let mut total: Nanos = 0;
    for &member in &job.ranks[seat.rank].members {
        for (counter, ledger) in &member.ledgers {
            if !(std::ptr::eq(member, seat.member) && counter.synchronizes()) {
                let meanwhile = ledger.ops.iter().filter(|op| (start..stop).contains(&op.gpu_start));
                total = meanwhile.filter_map(|op| op.run_time()).fold(total, Nanos::saturating_add);
            }
        }
    }
    total
}
