//! Where ranks stand still, and who has not come as far.

use std::collections::BTreeMap;

use braid_record::{Function, Operation, Stage};

use crate::job::{Group, Job, Seat};
use crate::records::{Counter, Member, Nanos, SECOND, nanos};

/// A wait counts after twice as long as the longest that recur, within these bounds.
const PATIENCE: [Nanos; 2] = [SECOND, 30 * SECOND];
/// A rank's records must go this far past another's entry before they can show that it did not follow.
const COVER: Nanos = SECOND / 4;

/// How far a rank has come with one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Absent,
    Called,
    Enqueued,
    Running,
    /// Finished, or entered with no word of its end.
    Beyond,
}

#[derive(Clone, Copy)]
pub struct Wait {
    pub rank: usize,
    pub step: Step,
    /// On the job's clock.
    pub entered: Nanos,
    pub waited: Nanos,
    /// Whether it has lasted beyond patience.
    pub is_long: bool,
    /// Whether the rank has since closed the communicator, or exited.
    pub gave_up: bool,
}

/// One operation, and the ranks that wait in it.
pub struct Stall<'a> {
    pub group: &'a Group<'a>,
    pub counter: Counter,
    pub sequence: u64,
    pub waits: Vec<Wait>,
    /// Those whose records show that they have not come as far as the foremost.
    pub behind: Vec<(Seat<'a>, Step)>,
    /// Those whose records cannot show how far they came.
    pub unseen: Vec<Seat<'a>>,
    /// The communicator's numbers for those that left no records.
    pub unrecorded: Vec<u32>,
}

impl Stall<'_> {
    pub fn name(&self, job: &Job<'_>) -> String {
        job.operation(self.group, self.counter, self.sequence)
    }

    pub fn longest(&self) -> Nanos {
        self.waits.iter().map(|wait| wait.waited).max().unwrap_or(0)
    }

    pub fn is_long(&self) -> bool {
        self.waits.iter().any(|wait| wait.is_long)
    }

    pub fn is_behind(&self, rank: usize) -> bool {
        self.behind.binary_search_by_key(&rank, |(seat, _)| seat.rank).is_ok()
    }

    /// Those that wait for others, and not for themselves.
    pub fn waiters(&self) -> impl Iterator<Item = usize> {
        self.waits.iter().map(|wait| wait.rank).filter(|&rank| !self.is_behind(rank))
    }
}

struct Place<'a> {
    group: usize,
    seat: Seat<'a>,
    counter: Counter,
    sequence: u64,
    wait: Wait,
}

/// The earliest first.
pub fn find<'a>(job: &'a Job<'a>) -> Vec<Stall<'a>> {
    let mut by_rank = BTreeMap::<_, Vec<_>>::new();
    for (at, group) in job.groups.iter().enumerate() {
        let least = least_entered(job, group);
        for place in group.seats.iter().filter_map(|&seat| place(job, at, seat, &least)) {
            by_rank.entry(place.seat.rank).or_default().push(place);
        }
    }
    let mut by_operation = BTreeMap::<_, Vec<_>>::new();
    for place in by_rank.into_values().flat_map(blocking) {
        let own = place.counter.peer.map(|_| place.seat.rank);
        let key = (place.group, place.counter, place.sequence, place.seat.log.kernel_events, own);
        by_operation.entry(key).or_default().push(place);
    }
    let mut stalls: Vec<_> = by_operation.values().map(|places| survey(job, places)).collect();
    // A rank that is merely ahead of one whose records end early is not waiting.
    stalls
        .retain(|stall| !stall.behind.is_empty() || stall.waits.iter().any(|wait| wait.step != Step::Beyond));
    stalls.sort_by_key(|stall| stall.waits.iter().map(|wait| wait.entered).min());
    stalls
}

/// What holds a rank up: its running kernels, or else what it entered first. The rest is queued behind that.
fn blocking(mut places: Vec<Place<'_>>) -> Vec<Place<'_>> {
    places.sort_by_key(|place| (place.wait.step != Step::Running, place.wait.entered));
    places.truncate(places.iter().filter(|place| place.wait.step == Step::Running).count().max(1));
    places
}

/// For each cohort and kind of collective, the first that some rank has not entered while its records went on.
fn least_entered(job: &Job<'_>, group: &Group<'_>) -> BTreeMap<(bool, Counter), u64> {
    let mut least = BTreeMap::new();
    for (kernel_events, seats) in group.cohorts() {
        for counter in group.counters() {
            let Some(foremost) = seats.iter().max_by_key(|seat| seat.member.next(counter)) else { continue };
            let shown = seats.iter().filter_map(|seat| {
                let next = seat.member.next(counter);
                let entered = job.time(foremost.rank, foremost.member.op(counter, next)?.entered);
                covers(job, seat, entered).then_some(next)
            });
            least.extend(shown.min().map(|next| ((kernel_events, counter), next)));
        }
    }
    least
}

fn has_left(seat: &Seat<'_>) -> bool {
    seat.member.about.closed.is_some() || seat.log.has_ended()
}

/// Whether a rank's records would show it if it had followed another that entered at this time.
fn covers(job: &Job<'_>, seat: &Seat<'_>, entered: Nanos) -> bool {
    seat.log.is_whole() && (has_left(seat) || job.horizon(seat.rank) >= entered.saturating_add(COVER))
}

/// The oldest operation that a rank has not finished, or else that a peer has not entered.
fn place<'a>(
    job: &Job<'a>,
    group: usize,
    seat: Seat<'a>,
    least: &BTreeMap<(bool, Counter), u64>,
) -> Option<Place<'a>> {
    let member = seat.member;
    let unfinished = member.unfinished().map(|operation| {
        let (counter, entered) =
            (Counter::of(operation), operation.enqueued.or(operation.called).unwrap_or(0));
        (
            nanos(entered),
            counter,
            operation.sequence.unwrap_or_else(|| member.next(counter)),
            step_of(operation),
        )
    });
    let unanswered = member.ledgers.keys().filter_map(|&counter| {
        let sequence = match counter.peer {
            Some(peer) => job.groups[group].seat(peer)?.member.next(opposite(counter, member)),
            None => *least.get(&(seat.log.kernel_events, counter))?,
        };
        Some((member.op(counter, sequence)?.entered, counter, sequence, Step::Beyond))
    });
    let (entered, counter, sequence, step) = unfinished.min().or_else(|| unanswered.min())?;
    let end = member.about.closed.map_or(seat.log.horizon, nanos);
    let progress =
        job.ranks[seat.rank].members.iter().map(|member| member.last_progress).fold(entered, Nanos::max);
    // A rank that went on to other work has got over it.
    if progress > end.saturating_add(PATIENCE[0]) {
        return None;
    }
    let gave_up = has_left(&seat);
    let waited = (end - if gave_up && step == Step::Beyond { entered } else { progress }).max(0);
    let is_long = waited >= member.longest[2].saturating_mul(2).clamp(PATIENCE[0], PATIENCE[1]);
    let wait =
        Wait { rank: seat.rank, step, entered: job.time(seat.rank, entered), waited, is_long, gave_up };
    (is_long || !seat.log.is_alive() || gave_up).then_some(Place { group, seat, counter, sequence, wait })
}

/// What the peer of a send or a receive counts it by.
fn opposite(counter: Counter, member: &Member) -> Counter {
    let function = if counter.function == Function::Send { Function::Recv } else { Function::Send };
    Counter { function, peer: Some(member.about.rank), ..counter }
}

fn step_of(operation: &Operation) -> Step {
    match operation.stage {
        _ if operation.stage == Stage::Running || operation.start_seen.is_some() => Step::Running,
        _ if operation.stage == Stage::Called || operation.sequence.is_none() => Step::Called,
        _ => Step::Enqueued,
    }
}

fn step_in(member: &Member, counter: Counter, sequence: u64) -> Step {
    let unfinished = || member.unfinished().filter(|it| it.function == counter.function);
    match unfinished().find(|it| Counter::of(it) == counter && it.sequence == Some(sequence)) {
        Some(operation) => step_of(operation),
        None if member.next(counter) > sequence => Step::Beyond,
        None if unfinished().any(|it| it.sequence.is_none()) => Step::Called,
        None => Step::Absent,
    }
}

/// Looks at every rank that takes part in the operation at which `places` stand.
fn survey<'a>(job: &'a Job<'a>, places: &[Place<'a>]) -> Stall<'a> {
    let Place { group, seat: waiter, counter, sequence, .. } = places[0];
    let (group, waits) = (&job.groups[group], places.iter().map(|place| place.wait).collect::<Vec<_>>());
    let foremost = waits.iter().map(|wait| wait.step).max().unwrap_or(Step::Absent).min(Step::Running);
    let entered = waits.iter().map(|wait| wait.entered).min().unwrap_or(0);
    let (peers, theirs, unrecorded) = match counter.peer.map(|peer| (peer, group.seat(peer))) {
        Some((_, Some(seat))) => (vec![seat], opposite(counter, waiter.member), Vec::new()),
        Some((peer, None)) => (Vec::new(), counter, vec![peer]),
        // A send or a receive that was only called has no peer yet.
        None if counter.function.is_point_to_point() => (Vec::new(), counter, Vec::new()),
        None => (group.seats.clone(), counter, group.unrecorded()),
    };
    let (mut behind, mut unseen) = (Vec::new(), Vec::new());
    for seat in peers {
        match step_in(seat.member, theirs, sequence) {
            _ if !seat.is_comparable_with(&waiter) => unseen.push(seat),
            step if step >= foremost => {}
            step if covers(job, &seat, entered) => behind.push((seat, step)),
            _ => unseen.push(seat),
        }
    }
    unseen.retain(|seat| waits.iter().all(|wait| wait.rank != seat.rank));
    behind.sort_by_key(|(seat, _)| seat.rank);
    Stall { group, counter, sequence, waits, behind, unseen, unrecorded }
}
