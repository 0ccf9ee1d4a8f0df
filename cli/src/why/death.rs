//! Ranks that died. A launcher soon ends the others too, so what counts is who went first.

use std::collections::{BTreeMap, BTreeSet};

use braid_record::Change;

use super::finding::LINES;
use super::stall::{Stall, Step};
use super::{Finding, Verdict, hang};
use crate::job::{Job, Seat, wires};
use crate::records::{MILLISECOND, Nanos, SECOND};
use crate::text;

/// Three beats: the records of ranks that are killed together end closer than this.
const APART: Nanos = 3 * SECOND / 2;
const NEARLY_A_BEAT: Nanos = 450 * MILLISECOND;
/// What a rank did in this time before its death may be missing from its records.
const UNWRITTEN: Nanos = 3 * SECOND;
/// Peers see a death at once, so a shorter lead will do.
const LEAD: Nanos = 100 * MILLISECOND;

/// The ranks whose records stop without an end, while the others' go on or end in good order.
pub fn silent(job: &Job<'_>) -> BTreeSet<usize> {
    let [_, end] = job.span();
    let unended = || (0..job.ranks.len()).filter(|&rank| !job.ranks[rank].log.has_ended());
    let is_alone = job.ranks.len() > 1 && unended().count() == 1;
    unended()
        .filter(|&rank| !job.ranks[rank].log.is_alive() && (is_alone || job.horizon(rank) < end - APART))
        .collect()
}

/// A lead for the reader, too weak for a verdict: the one rank that missed a beat which all the others made.
pub fn first_to_stop(job: &Job<'_>) -> Option<String> {
    let mut ends: Vec<_> = (0..job.ranks.len()).map(|rank| (job.horizon(rank), rank)).collect();
    ends.sort_unstable();
    let [(first, rank), (second, _), ..] = ends[..] else { return None };
    let (log, who, lead) = (job.ranks[rank].log, job.locate(&[rank]), text::time(second - first));
    (second - first >= NEARLY_A_BEAT && !log.has_ended() && !log.is_alive())
        .then(|| format!("the records of {who} end {lead} before any other's, so it may have died first"))
}

/// Silent ranks that others wait for. One that had itself been waiting counts only with `even_waiters`.
pub fn silenced(job: &Job<'_>, held: &[&Stall<'_>], even_waiters: bool) -> Option<Finding> {
    let mut silent = silent(job);
    for wait in held.iter().flat_map(|stall| &stall.waits).filter(|wait| wait.is_long && !even_waiters) {
        silent.remove(&wait.rank);
    }
    let mut dead = BTreeSet::new();
    let mut first = None;
    for stall in held.iter().filter(|stall| stall.waits.iter().any(|wait| !silent.contains(&wait.rank))) {
        let takes_part =
            |seat: &&Seat<'_>| stall.counter.peer.is_none_or(|peer| peer == seat.member.about.rank);
        for seat in stall.group.seats.iter().filter(takes_part).filter(|seat| silent.contains(&seat.rank)) {
            if seat.log.losses.write_errors == 0 && !outlived_its_records(job, stall, seat) {
                dead.insert(seat.rank);
                first.get_or_insert(stall);
            }
        }
    }
    let (stall, dead) = (first?, Vec::from_iter(dead));
    let lead = job.span()[1] - dead.iter().map(|&rank| job.horizon(rank)).max()?;
    let when = if lead > APART { format!("{} before the others", text::time(lead)) } else { "alone".into() };
    let is_living = |stall: &&Stall<'_>| stall.waiters().any(|rank| dead.binary_search(&rank).is_err());
    let summary = format!("{} died or froze, and {} never finished", job.locate(&dead), stall.name(job));
    let finding = Finding::new(Verdict::Hang, summary)
        .blaming(job, dead.iter().copied())
        .because([format!("{} stopped recording {when}, with no clean end", job.name(dead.iter().copied()))])
        .because(dead.iter().take(LINES).map(|&rank| hang::last_seen(job, rank)))
        .because(hang::waits(job, &held.iter().copied().filter(is_living).collect::<Vec<_>>()));
    Some(finding)
}

/// Whether a peer finished something that needed this rank, well after its records stop.
fn outlived_its_records(job: &Job<'_>, stall: &Stall<'_>, seat: &Seat<'_>) -> bool {
    let after = job.horizon(seat.rank).saturating_add(UNWRITTEN);
    let is_witness =
        |peer: &&Seat<'_>| stall.waits.iter().any(|wait| wait.rank == peer.rank && wait.step != Step::Beyond);
    stall.group.seats.iter().filter(is_witness).take(LINES).any(|peer| {
        let needed_it =
            peer.member.ledgers.iter().filter(|(counter, _)| {
                counter.synchronizes() || counter.peer == Some(seat.member.about.rank)
            });
        // An operation that was enqueued earlier may have been ended later by an abort.
        let mut finished =
            needed_it.filter_map(|(_, ledger)| ledger.ops.iter().rev().find_map(|op| peer.member.span(op)));
        finished.any(|[start, _]| job.time(peer.rank, start) > after)
    })
}

/// The process that its peers' net plugins saw die, clearly before any other.
pub fn witnessed(job: &Job<'_>) -> Option<Finding> {
    let mut deaths = BTreeMap::<u64, (Nanos, BTreeSet<u64>)>::new();
    for end in wires::ends(job) {
        let [witness, peer] = end.processes();
        for (time, _) in end.failovers().filter(|(_, failover)| failover.change == Change::PeerEnded) {
            let (first, witnesses) = deaths.entry(peer).or_insert((time, BTreeSet::new()));
            *first = time.min(*first);
            witnesses.insert(witness);
        }
    }
    let (&process, (time, witnesses)) = deaths.iter().min_by_key(|(_, death)| death.0)?;
    // A peer that ends its own connection on seeing the death is no second casualty.
    let rivals = deaths.iter().filter(|(other, _)| **other != process && !witnesses.contains(other));
    let lead = rivals.map(|(_, death)| death.0).fold(job.span()[1], Nanos::min) - time;
    let dead: Vec<_> = job.ranks_of(process).collect();
    let &first = dead.first()?;
    let (log, saw_another) = (job.ranks[first].log, deaths.values().any(|death| death.1.contains(&process)));
    if lead < LEAD
        || saw_another
        || log.has_ended()
        || log.is_alive()
        || job.horizon(first) > time.saturating_add(LEAD)
    {
        return None;
    }
    let witnesses = job.name(witnesses.iter().flat_map(|&witness| job.ranks_of(witness)));
    let seen =
        format!("{witnesses} saw its connections end, and the job went on for at least {}", text::time(lead));
    let finding = Finding::new(Verdict::Hang, format!("{} died first", job.locate(&dead)));
    Some(finding.blaming(job, dead).because([seen, hang::last_seen(job, first)]))
}
