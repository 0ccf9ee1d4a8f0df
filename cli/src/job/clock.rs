//! Sets each process's clock against the first rank's.
//!
//! The ranks of an all-reduce stop at nearly the same time, which gives the estimate. None can stop before
//! all have started, which bounds its error.

use std::collections::BTreeMap;

use super::{Job, Seat, median};
use crate::records::{Log, Nanos, SECOND, nanos};

/// Of each kind of collective, spread over the run.
const MOST_SAMPLES: usize = 1024;
/// Clocks drift, so the offset is found anew in up to this many stretches.
const STRETCHES: usize = 32;
const LEAST_IN_A_STRETCH: usize = 8;
/// The ranks of a communicator open it about this close together.
const OPENING: Nanos = 2 * SECOND;

#[derive(Clone, Default)]
pub struct Clock {
    /// Own times, and what to add at each.
    knots: Vec<(Nanos, Nanos)>,
    /// How far off it can be. None if nothing ties it to the others.
    pub error: Option<Nanos>,
}

impl Clock {
    pub fn convert(&self, own: Nanos) -> Nanos {
        let after = self.knots.partition_point(|knot| knot.0 <= own).clamp(1, self.knots.len().max(2) - 1);
        let offset = match (self.knots.get(after - 1), self.knots.get(after)) {
            (Some(from), Some(to)) => {
                // The drift is carried one stretch beyond each end, and no further.
                let length = (to.0 - from.0).max(1);
                let along =
                    i128::from(own.saturating_sub(from.0)).clamp(-i128::from(length), 2 * i128::from(length));
                let drift = (i128::from(to.1) - i128::from(from.1)) * along / i128::from(length);
                from.1.saturating_add(drift.try_into().unwrap_or(0))
            }
            (only, _) => only.map_or(0, |knot| knot.1),
        };
        nanos(own.saturating_add(offset).max(0).unsigned_abs())
    }

    /// The same clock for another log of the same kernel.
    fn lent(&self, owner: &Log, to: &Log) -> Self {
        let boot = |log: &Log| log.started() - nanos(log.source.monotonic);
        let ahead = boot(to) - boot(owner);
        let shift = |&(at, add): &(Nanos, Nanos)| (at.saturating_add(ahead), add.saturating_sub(ahead));
        Self { knots: self.knots.iter().map(shift).collect(), error: self.error }
    }
}

/// A clock for each log.
pub fn align(job: &Job<'_>) -> Vec<Clock> {
    let mut clocks = vec![Clock::default(); job.logs.len()];
    let log_of = |seat: &Seat<'_>| job.ranks[seat.rank].log_index;
    let first = job.ranks.iter().find(|rank| rank.log.kernel_events).or(job.ranks.first());
    clocks[first.map_or(0, |rank| rank.log_index)] = Clock { knots: vec![(0, 0)], error: Some(0) };
    let cohorts: Vec<_> = job.groups.iter().filter_map(|group| group.cohorts().remove(&true)).collect();
    let mut spreading = true;
    while std::mem::take(&mut spreading) {
        for seats in &cohorts {
            let known = seats.iter().filter(|seat| clocks[log_of(seat)].error.is_some());
            let Some(guide) = known.min_by_key(|seat| clocks[log_of(seat)].error) else { continue };
            for seat in seats {
                if clocks[log_of(seat)].error.is_none()
                    && let Some(clock) = fit(seat, guide, &clocks[log_of(guide)])
                {
                    (clocks[log_of(seat)], spreading) = (clock, true);
                }
            }
        }
    }
    lend(job, &mut clocks, |log| Some(log.source.process));
    lend(job, &mut clocks, |log| Some(&log.source.boot_id).filter(|id| !id.is_empty()));
    // With no collective to go by, wall clocks stand, unless the opening of a communicator belies them.
    for group in &job.groups {
        let Some(guide) = group.seats.iter().find(|seat| !clocks[log_of(seat)].knots.is_empty()) else {
            continue;
        };
        let opened = clocks[log_of(guide)].convert(nanos(guide.member.about.opened));
        for seat in &group.seats {
            let behind = opened - nanos(seat.member.about.opened);
            if clocks[log_of(seat)].knots.is_empty() {
                clocks[log_of(seat)].knots = vec![(0, if behind.abs() > OPENING { behind } else { 0 })];
            }
        }
    }
    lend(job, &mut clocks, |log| Some(log.source.process));
    clocks
}

/// Gives each log that has no clock that of another with the same `key`.
fn lend<'a, K: Ord>(job: &Job<'a>, clocks: &mut [Clock], key: fn(&'a Log) -> Option<K>) {
    let (set, unset): (Vec<_>, Vec<_>) = (0..clocks.len()).partition(|&at| !clocks[at].knots.is_empty());
    let owners: BTreeMap<_, _> = set.into_iter().filter_map(|at| Some((key(job.logs[at])?, at))).collect();
    for at in unset {
        if let Some(&owner) = key(job.logs[at]).and_then(|key| owners.get(&key)) {
            clocks[at] = clocks[owner].lent(job.logs[owner], job.logs[at]);
        }
    }
}

fn fit(seat: &Seat<'_>, guide: &Seat<'_>, guides_clock: &Clock) -> Option<Clock> {
    let mut pairs = Vec::new();
    for (&counter, ledger) in seat.member.ledgers.iter().filter(|(counter, _)| counter.synchronizes()) {
        let sampled = ledger.ops.iter().step_by(ledger.ops.len().div_ceil(MOST_SAMPLES).max(1));
        pairs.extend(sampled.filter(|op| op.bytes > 0).filter_map(|op| {
            let theirs = guide.member.span(guide.member.op(counter, op.sequence)?)?;
            Some((seat.member.span(op)?, theirs.map(|time| guides_clock.convert(time))))
        }));
    }
    pairs.sort_unstable();
    let stretches = (pairs.len() / LEAST_IN_A_STRETCH).clamp(1, STRETCHES);
    let stretches: Vec<_> = pairs.chunks(pairs.len().div_ceil(stretches).max(1)).collect();
    let knot = |pairs: &&[Pair]| {
        let mut offsets: Vec<_> = pairs.iter().map(|(ours, theirs)| theirs[1] - ours[1]).collect();
        let [least, most] = bounds(pairs, |time| time);
        Some((pairs[pairs.len() / 2].0[1], median(&mut offsets)?.max(least).min(most)))
    };
    let mut clock = Clock { knots: stretches.iter().filter_map(knot).collect(), error: None };
    let errors = stretches.iter().flat_map(|pairs| bounds(pairs, |time| clock.convert(time)));
    clock.error = Some(errors.map(Nanos::abs).max()?.saturating_add(guides_clock.error?));
    Some(clock)
}

/// When one collective ran here, and when it ran on the guide.
type Pair = ([Nanos; 2], [Nanos; 2]);

/// The least and the most that could be added to our converted times, with no stop before a start.
fn bounds(pairs: &[Pair], convert: impl Fn(Nanos) -> Nanos) -> [Nanos; 2] {
    let least = pairs.iter().map(|(ours, theirs)| theirs[0] - convert(ours[1])).max();
    let most = pairs.iter().map(|(ours, theirs)| theirs[1] - convert(ours[0])).min();
    [least.unwrap_or(0), most.unwrap_or(0)]
}
