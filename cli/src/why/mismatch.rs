//! Ranks that entered different operations.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use braid_record::{Datatype, Function};

use super::finding::LINES;
use super::stall::Stall;
use super::{Finding, Verdict};
use crate::job::{Group, Job, Seat, each_operation};
use crate::records::{Counter, Op};
use crate::text;

/// What all ranks of a collective must agree on.
type Shape = (u64, Option<Datatype>, Option<u32>);

/// Only a reduction cares what its bytes mean.
fn shape(function: Function, op: &Op) -> Shape {
    let reduces = matches!(function, Function::AllReduce | Function::ReduceScatter | Function::Reduce);
    (op.bytes, reduces.then_some(op.datatype), function.has_root().then_some(op.root))
}

fn describe((bytes, datatype, root): Shape) -> String {
    let datatype = datatype.map(|datatype| format!(" of {datatype}")).unwrap_or_default();
    let root = root.map(|root| format!(" and root {root}")).unwrap_or_default();
    format!("{}{datatype}{root}", text::count(bytes, "byte"))
}

/// The first collective to which ranks brought different sizes, types or roots.
pub fn of_arguments(job: &Job<'_>) -> Option<Finding> {
    let mut found = Vec::new();
    for group in &job.groups {
        for seats in group.cohorts().into_values() {
            for counter in group.counters() {
                if !matches!(counter.function, Function::AllGatherV | Function::Other) {
                    found.extend(first_difference(job, group, &seats, counter));
                }
            }
        }
    }
    found.into_iter().min_by_key(|it| it.0).map(|it| it.1)
}

fn first_difference(
    job: &Job<'_>,
    group: &Group<'_>,
    seats: &[Seat<'_>],
    counter: Counter,
) -> Option<(i64, Finding)> {
    let shape = |op: &Op| shape(counter.function, op);
    let mut doubtful = BTreeSet::new();
    each_operation(seats, counter, |column| {
        let first = shape(column[0].1);
        if doubtful.is_empty() && column.iter().any(|(_, op)| shape(op) != first) {
            doubtful.insert(column[0].1.sequence);
        }
    });
    let open: Vec<BTreeMap<_, _>> = seats
        .iter()
        .map(|seat| seat.member.open().iter().filter(|it| Counter::of(it) == counter).filter_map(Op::of))
        .map(|ops| ops.map(|op| (op.sequence, op)).collect())
        .collect();
    doubtful.extend(open.iter().flat_map(BTreeMap::keys));
    doubtful.into_iter().find_map(|sequence| {
        let (mut sides, mut time) = (BTreeMap::<_, Vec<_>>::new(), 0);
        for (seat, open) in seats.iter().zip(&open) {
            if let Some(op) = open.get(&sequence).or(seat.member.op(counter, sequence)) {
                sides.entry(shape(op)).or_default().push(seat.rank);
                time = job.time(seat.rank, op.entered);
            }
        }
        if sides.len() < 2 {
            return None;
        }
        let what = job.operation(group, counter, sequence);
        let to_come =
            seats.iter().filter(|seat| seat.log.is_alive() && seat.member.next(counter) <= sequence).count();
        let sides =
            sides.into_iter().map(|(shape, ranks)| (ranks, format!("entered it with {}", describe(shape))));
        let odd = format!("entered {what} with other arguments than the rest");
        let even = format!("entered {what} with different arguments");
        Some((time, outvote(job, sides.collect(), to_come, &odd, &even)))
    })
}

/// Ranks that wait for each other in a circle, each in an operation that the next has not reached.
pub fn of_order(job: &Job<'_>, held: &[&Stall<'_>]) -> Option<Finding> {
    // A stall that every rank has reached has another cause, and the other waits may follow from it.
    if held.iter().any(|stall| stall.behind.is_empty()) {
        return None;
    }
    let mut circle = held.to_vec();
    loop {
        let awaited: BTreeSet<_> =
            circle.iter().flat_map(|it| &it.behind).map(|(seat, _)| seat.rank).collect();
        let waiting: BTreeSet<_> = circle.iter().flat_map(|stall| stall.waiters()).collect();
        let before = circle.len();
        circle.retain(|stall| {
            stall.waiters().any(|rank| awaited.contains(&rank))
                && stall.behind.iter().any(|(seat, _)| waiting.contains(&seat.rank))
        });
        if circle.len() == before {
            break;
        }
    }
    let side = |stall: &&Stall<'_>| {
        let absent = job.name(stall.behind.iter().map(|(seat, _)| seat.rank));
        (stall.waiters().collect(), format!("entered {}, which {absent} never reached", stall.name(job)))
    };
    let (odd, even) =
        ("entered another operation than the rest", "wait for each other in different operations");
    (circle.len() > 1).then(|| outvote(job, circle.iter().map(side).collect(), 0, odd, even))
}

/// Blames all but the largest side, or every side if none is the largest, or nobody while the ranks that are
/// still `to_come` could change that.
fn outvote(
    job: &Job<'_>,
    mut sides: Vec<(Vec<usize>, String)>,
    to_come: usize,
    odd: &str,
    even: &str,
) -> Finding {
    sides.sort_by_key(|(ranks, _)| Reverse(ranks.len()));
    let lead = sides[0].0.len() - sides[1].0.len();
    let doubt = match to_come {
        _ if lead > to_come => None,
        0 => Some("no side is the largest, so the records cannot tell which is right".into()),
        _ => Some(format!(
            "which side is the largest depends on {} still to come",
            text::count(to_come, "rank")
        )),
    };
    let named: Vec<_> =
        sides[usize::from(doubt.is_none())..].iter().flat_map(|(ranks, _)| ranks.clone()).collect();
    let lines =
        sides.iter().take(LINES).map(|(ranks, did)| format!("{} {did}", job.name(ranks.iter().copied())));
    let summary = format!("{} {}", job.locate(&named), if doubt.is_some() { even } else { odd });
    let blamed = named.into_iter().filter(|_| lead > to_come || to_come == 0);
    Finding::new(Verdict::Mismatch, summary).blaming(job, blamed).because(lines).because(doubt)
}
