//! The verdict when no fault was found: healthy, unless the records could not have shown one.

use std::collections::BTreeSet;

use braid_record::Change;

use super::finding::LINES;
use super::stall::Stall;
use super::{Finding, Verdict, death, hang};
use crate::job::lateness::Measures;
use crate::job::{Job, Rank, wires};
use crate::records::{Ledger, MILLISECOND};
use crate::text::{self, count};

pub fn assess(job: &Job<'_>, measures: &Measures<'_>, stalls: &[Stall<'_>]) -> Finding {
    let finding = match doubt(job, stalls) {
        Some(doubt) => Finding::new(Verdict::Unknown, doubt),
        None if job.is_running() => Finding::new(Verdict::Healthy, "no rank or link is holding the job up"),
        None => Finding::new(Verdict::Healthy, "no rank or link held the job up"),
    };
    let ledgers = |rank: &Rank<'_>| {
        let all = rank.members.iter().flat_map(|member| member.ledgers.values());
        all.map(Ledger::count).fold(0, u64::saturating_add)
    };
    let most = job.ranks.iter().map(ledgers).max().filter(|&most| most > 0);
    let bound = if job.ranks.iter().all(|rank| Some(ledgers(rank)) == most) { "" } else { "up to " };
    finding
        .because(death::first_to_stop(job))
        .because(most.map(|most| format!("each recorded rank entered {bound}{}", count(most, "operation"))))
        .because(hang::waits(job, &stalls.iter().take(LINES).collect::<Vec<_>>()))
        .because(punctuality(job, measures))
        .because(links(job))
}

fn doubt(job: &Job<'_>, stalls: &[Stall<'_>]) -> Option<String> {
    let those = |holds: fn(&Rank<'_>) -> bool| {
        let ranks: Vec<_> = (0..job.ranks.len()).filter(|&rank| holds(&job.ranks[rank])).collect();
        (!ranks.is_empty()).then(|| job.name(ranks))
    };
    let unrecorded = job.groups.iter().map(|group| (group, group.unrecorded())).find(|it| !it.1.is_empty());
    let members = || job.ranks.iter().flat_map(|rank| &rank.members);
    if job.ranks.is_empty() {
        Some("no link is at fault, but the profiler was not on, so the ranks cannot be judged".into())
    } else if let Some((group, ranks)) = unrecorded {
        Some(format!(
            "there are no records of {}{}; the others show no fault",
            text::ranks(ranks),
            job.on(group)
        ))
    } else if let Some(who) = those(|rank| !rank.log.has_ended() && !rank.log.is_alive()) {
        Some(format!("the records of {who} are cut short, and show no fault up to there"))
    } else if let Some(stall) = stalls.first().filter(|_| !job.is_running()) {
        Some(format!("the job ended with {} unfinished", stall.name(job)))
    } else if members().all(|member| member.tallies.is_empty()) {
        Some("no finished operation is on record".into())
    } else {
        let is_untimed = |rank: &Rank<'_>| rank.members.iter().all(|member| member.longest[0] == 0);
        those(is_untimed)
            .map(|who| format!("no rank hangs, but lateness needs kernel times, and {who} gave none"))
    }
}

fn punctuality(job: &Job<'_>, measures: &Measures<'_>) -> Option<String> {
    let all =
        job.groups.iter().zip(measures).flat_map(|(group, seats)| seats.iter().map(move |it| (group, it)));
    let worsts = all.filter_map(|(group, (seat, lateness))| Some((lateness.worst?, group, seat)));
    Some(match worsts.max_by_key(|(worst, ..)| worst.0) {
        Some(((by @ MILLISECOND.., counter, sequence), group, _)) => format!(
            "no rank is steadily late; the longest single delay was {}, at {}",
            text::time(by),
            job.operation(group, counter, sequence)
        ),
        _ if measures.iter().any(|seats| !seats.is_empty()) => "no rank was late by as much as 1 ms".into(),
        _ if job.ranks.is_empty() => return None,
        _ => "lateness was not judged: it shows only in timed all-reduces, all-gathers and reduce-scatters"
            .into(),
    })
}

fn links(job: &Job<'_>) -> Option<String> {
    let paths: BTreeSet<_> = wires::routes(job).into_keys().map(|route| route.ports).collect();
    let senders = || wires::ends(job).filter(|end| end.strand.about.sending);
    let losses =
        senders().flat_map(|end| end.failovers()).filter(|(_, it)| it.change == Change::Lost).count();
    let outcome = if losses == 0 {
        "none was lost".into()
    } else {
        format!("they failed over {}", count(losses, "time"))
    };
    (!paths.is_empty())
        .then(|| format!("{} carried traffic, and {outcome}", count(paths.len(), "network path")))
}
