//! Ranks that are late again and again, through no wait of their own.

use std::collections::BTreeSet;

use super::finding::LINES;
use super::{Finding, Verdict};
use crate::job::lateness::{self, BANDS, Lateness, Measures};
use crate::job::{Group, Job, Seat, median};
use crate::records::Nanos;
use crate::text;

/// What makes delays of at least some length a habit, and a harmful one.
struct Rule {
    times: u64,
    /// On a busy machine every rank is late at times, and waits at others. This many delays must go to each wait.
    to_a_wait: u64,
    /// The share of the time that they cost.
    cost: f64,
}

/// A busy scheduler can hold one rank back by a few milliseconds for many rounds, so short delays need more.
const SHORT: Rule = Rule { times: 50, to_a_wait: 10, cost: 0.05 };
const LONG: Rule = Rule { times: 7, to_a_wait: 4, cost: 0.01 };
/// It starts at 11 ms.
const FIRST_LONG_BAND: usize = 7;
/// A rank that has only lately fallen behind shows in this last part of a run, if that is long enough.
const LAST_PART: usize = 8;
const LONG_RUN: u64 = 800;

#[derive(Clone, Copy)]
struct Straggler<'a> {
    seat: Seat<'a>,
    lateness: Lateness,
    times: u64,
    /// About the median of those delays.
    by: f64,
}

impl<'a> Straggler<'a> {
    /// Delays are counted and not summed, so that one checkpoint neither makes a straggler nor hides one.
    fn of(seat: Seat<'a>, lateness: &Lateness) -> Option<Self> {
        (0..BANDS).find_map(|first| {
            let (bands, rule) =
                (&lateness.bands[first..], if first < FIRST_LONG_BAND { SHORT } else { LONG });
            let (times, waits) =
                bands.iter().fold((0, 0), |sum, band| (sum.0 + band.delays, sum.1 + band.waits));
            if times < rule.times.max(rule.to_a_wait * waits) {
                return None;
            }
            let mut shorter = 0;
            let middle = bands.iter().find(|band| {
                shorter += band.delays;
                2 * shorter > times
            })?;
            let it = Self { seat, lateness: *lateness, times, by: middle.sum / middle.delays as f64 };
            (it.share() >= rule.cost).then_some(it)
        })
    }

    /// The time that the others lost to it.
    fn cost(&self) -> f64 {
        self.by * self.times as f64
    }

    fn share(&self) -> f64 {
        self.lateness.span.map_or(0.0, |[start, stop]| (self.cost() / (stop - start).max(1) as f64).min(1.0))
    }
}

pub fn find<'a>(job: &Job<'a>, measures: &Measures<'a>) -> Option<Finding> {
    let mut found = Vec::new();
    for (group, whole) in job.groups.iter().zip(measures) {
        let mut late = stragglers(job, whole);
        if late.is_empty() && whole.iter().any(|(_, lateness)| lateness.compared >= LONG_RUN) {
            late = stragglers(job, &lateness::measure(group, LAST_PART));
        }
        found.extend(late.into_iter().map(|straggler| (group, straggler)));
    }
    found.sort_by(|a, b| b.1.cost().total_cmp(&a.1.cost()));
    let &(group, worst) = found.first()?;
    let ranks = Vec::from_iter(found.iter().map(|(_, it)| it.seat.rank).collect::<BTreeSet<_>>());
    let (verb, by) = (if ranks.len() == 1 { "is" } else { "are" }, text::span(worst.by));
    let summary = format!("{} {verb} late by about {by}, and the others wait", job.locate(&ranks));
    let each = |time: f64| text::span(time / worst.lateness.compared as f64);
    let (own, usual, share) = (each(worst.lateness.own), each(worst.lateness.usual), worst.share() * 100.0);
    let unrecorded = group.unrecorded();
    let unseen = (!unrecorded.is_empty()).then(|| text::ranks(unrecorded));
    let finding = Finding::new(Verdict::Straggler, summary)
        .blaming(job, ranks)
        .because(found.iter().take(LINES).map(|(group, straggler)| came_last(job, group, straggler)))
        .because([
            format!("a collective takes {own} there, and {usual} on the ranks that wait in it"),
            format!("that costs them about {}, or {share:.0}% of the time", text::span(worst.cost())),
        ]);
    Some(
        finding.because(unseen.map(|who| format!("there are no records of {who}, which may be later still"))),
    )
}

fn came_last(job: &Job<'_>, group: &Group<'_>, straggler: &Straggler<'_>) -> String {
    let Straggler { seat, lateness, .. } = straggler;
    let (who, all) = (job.name([seat.rank]), text::count(lateness.compared, "collective"));
    format!("{who} came last to {} of {all}{}", text::number(lateness.last), job.on(group))
}

fn stragglers<'a>(job: &Job<'a>, measured: &[(Seat<'a>, Lateness)]) -> Vec<Straggler<'a>> {
    let mut late: Vec<_> =
        measured.iter().filter_map(|(seat, lateness)| Straggler::of(*seat, lateness)).collect();
    if !late.is_empty() {
        // The lower middle, since half the ranks may be held up.
        let mut all: Vec<_> = measured.iter().map(|(seat, it)| -time_elsewhere(job, seat, it)).collect();
        let usual = -median(&mut all).unwrap_or(0);
        late.retain(|it| ((time_elsewhere(job, &it.seat, &it.lateness) - usual) as f64) < it.cost() / 2.0);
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
