//! Sorts a directory's processes into jobs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::{Group, Job, Rank, Seat, clock};
use crate::records::{Log, Member, Records};

/// A member, and the index of its log.
type Claim<'a> = (usize, &'a Member);

/// Oldest first.
pub fn gather(records: &Records) -> Vec<Job<'_>> {
    let mut logs: Vec<_> = records.logs().collect();
    logs.sort_by_key(|log| log.started());
    let communicators = communicators(&logs);
    let mut sets = Sets((0..logs.len()).collect());
    for claims in &communicators {
        claims.iter().for_each(|claim| sets.join(claims[0].0, claim.0));
    }
    let by_process: BTreeMap<_, _> =
        logs.iter().enumerate().map(|(at, log)| (log.source.process, at)).collect();
    for (at, log) in logs.iter().enumerate() {
        let processes =
            log.strands.values().map(|strand| strand.about.peer_process).chain([log.source.process]);
        processes.filter_map(|process| by_process.get(&process)).for_each(|&other| sets.join(at, other));
    }
    let mut parts = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    let mut places = Vec::new();
    for (at, &log) in logs.iter().enumerate() {
        let (own, _) = parts.entry(sets.first(at)).or_default();
        places.push(own.len());
        own.push(log);
    }
    for claims in communicators {
        let local = claims.iter().map(|&(log, member)| (places[log], member)).collect();
        parts.entry(sets.first(claims[0].0)).or_default().1.push(local);
    }
    parts
        .into_values()
        .zip(1..)
        .map(|((logs, communicators), number)| job(number, logs, communicators))
        .collect()
}

/// With `NCCL_COMM_ID`, every run of a job has the same ids. A rank that comes again then starts a new one.
fn communicators<'a>(logs: &[&'a Log]) -> Vec<Vec<Claim<'a>>> {
    let of_log = |(at, log): (usize, &&'a Log)| log.members.values().map(move |member| (at, member));
    let mut claims: Vec<Claim<'a>> = logs.iter().enumerate().flat_map(of_log).collect();
    let name = |claim: &Claim<'_>| (claim.1.about.id, claim.1.about.ranks);
    claims.sort_by_key(|claim| (name(claim), claim.1.about.opened));
    let mut communicators = Vec::new();
    for mut rest in claims.chunk_by(|a, b| name(a) == name(b)) {
        while !rest.is_empty() {
            let (first, later) = rest.split_at(first_run(rest));
            communicators.push(first.to_vec());
            rest = later;
        }
    }
    communicators
}

/// How many of `claims`, which are in order of time, are of the first run.
fn first_run(claims: &[Claim<'_>]) -> usize {
    let mut seen = BTreeSet::new();
    let Some(repeat) = claims.iter().position(|claim| !seen.insert(claim.1.about.rank)) else {
        return claims.len();
    };
    // A rank that the first run lacks may have opened the second, so the runs part at the longest pause.
    let earlier =
        claims.iter().position(|claim| claim.1.about.rank == claims[repeat].1.about.rank).unwrap_or(0);
    (earlier + 1..=repeat)
        .max_by_key(|&at| claims[at].1.about.opened - claims[at - 1].1.about.opened)
        .unwrap_or(repeat)
}

fn job<'a>(number: usize, logs: Vec<&'a Log>, mut communicators: Vec<Vec<Claim<'a>>>) -> Job<'a> {
    communicators.sort_by_key(|claims| (Reverse(claims[0].1.about.ranks), claims[0].1.about.opened));
    let drives_several: Vec<_> = logs.iter().map(|log| drives_several_gpus(log)).collect();
    let identity = |&(log, member): &Claim<'a>| match member.about.gpu.as_str() {
        _ if !drives_several[log] => (log, "", 0),
        "" => (log, "", member.about.rank),
        gpu => (log, gpu, 0),
    };
    let mut ranks = BTreeMap::new();
    for claim @ &(log_index, member) in communicators.iter().flatten() {
        let new = || Rank { number: member.about.rank, log: logs[log_index], log_index, members: Vec::new() };
        ranks.entry(identity(claim)).or_insert_with(new).members.push(member);
    }
    let mut ranks = Vec::from_iter(ranks);
    ranks.sort_by_key(|(_, rank)| rank.number);
    let places: BTreeMap<_, _> =
        ranks.iter().enumerate().map(|(at, (identity, _))| (*identity, at)).collect();
    let group = |claims: &Vec<Claim<'a>>| {
        let seat =
            |claim: &Claim<'a>| Seat { rank: places[&identity(claim)], log: logs[claim.0], member: claim.1 };
        let mut seats: Vec<_> = claims.iter().map(seat).collect();
        seats.sort_by_key(|seat| seat.member.about.rank);
        let about = &seats[0].member.about;
        Group { id: about.id, name: &about.name, size: about.ranks, seats }
    };
    let groups = communicators.iter().map(group).collect();
    let ranks = ranks.into_iter().map(|(_, rank)| rank).collect();
    let mut job = Job { number, logs, clocks: Vec::new(), ranks, groups };
    job.clocks = clock::align(&job);
    job
}

fn drives_several_gpus(log: &Log) -> bool {
    let abouts = || log.members.values().map(|member| &member.about);
    let gpus: BTreeSet<_> = abouts().map(|about| &about.gpu).filter(|gpu| !gpu.is_empty()).collect();
    let ids: BTreeSet<_> = abouts().map(|about| about.id).collect();
    let places: BTreeSet<_> = abouts().map(|about| (about.id, about.rank)).collect();
    gpus.len() > 1 || places.len() > ids.len()
}

/// Disjoint sets, each known by its first element.
struct Sets(Vec<usize>);

impl Sets {
    fn first(&mut self, mut at: usize) -> usize {
        while self.0[at] != at {
            self.0[at] = self.0[self.0[at]];
            at = self.0[at];
        }
        at
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.first(a), self.first(b));
        self.0[a.max(b)] = a.min(b);
    }
}
