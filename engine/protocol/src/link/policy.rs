//! Which strands the leader opens and retires, and when.

use super::watch::SILENCE_LIMIT;
use super::{Failure, Link, Role, State, Strand, Traffic};
use crate::{Cause, Chore, Control, MILLISECOND, Nanos, SECOND, StrandId, Wire};

const FIRST_RETRY: Nanos = 50 * MILLISECOND;
/// With the probe's own wait, a path that returns is in use again in about three seconds.
const LONGEST_RETRY: Nanos = 2_500 * MILLISECOND;
/// A strand that is lost again within this time is flapping, and is held back for twice as long as before.
const STABLE_AFTER: Nanos = 30 * SECOND;
const FIRST_HOLD: Nanos = 10 * MILLISECOND;
const LONGEST_HOLD: Nanos = 60 * SECOND;
/// Congestion comes back, so what a stall taught is unlearnt slowly.
const STALL_FORGOTTEN_AFTER: Nanos = 3_600 * SECOND;
/// Standbys start this far apart, in the order of the plan, so that the nearest that works is chosen.
const STANDBY_STAGGER: Nanos = 25 * MILLISECOND;
/// Standbys are tried once every member has been silent for this long. An answer convicts the members.
const STANDBY_AFTER: Nanos = 100 * MILLISECOND;
/// An unused standby is kept for this long, in case the members are lost again.
const STANDBY_LINGERS: Nanos = 5 * SECOND;
/// Probes of a member at set-up, each given three times as long as the last.
const SETUP_ATTEMPTS: u32 = 3;

/// What a strand's earlier lives say about its next.
#[derive(Default)]
pub(super) struct History {
    ended: Nanos,
    /// Attempts that failed since it was last live.
    failures: u32,
    flaps: u32,
    /// The wait after it was lost; zero once an attempt has been made.
    hold: Nanos,
    pub live_since: Nanos,
    /// When and why it was lost, if it has not come back.
    lost: Option<(Nanos, Cause)>,
    /// Whether it has had an error, a port event or the full silence. TCP waits until every strand has.
    written_off: bool,
    unfit: bool,
}

impl History {
    /// Gives the time when it was lost, if it was.
    pub fn went_live(&mut self, now: Nanos) -> Option<Nanos> {
        (self.live_since, self.failures, self.written_off) = (now, 0, false);
        self.lost.take().map(|(since, _)| since)
    }

    fn due(&self, desperate: bool) -> Nanos {
        let wait = match self.failures {
            0 if desperate && !self.written_off => 0,
            0 if desperate => self.hold.min(LONGEST_RETRY),
            0 => self.hold,
            failures => (FIRST_RETRY << (failures - 1).min(8)).min(LONGEST_RETRY),
        };
        self.ended + wait
    }
}

impl Link {
    /// Hears that a port came up or changed its addresses, so that waiting to retry is pointless.
    pub fn retry_now(&mut self) {
        for strand in self.strands.iter_mut().filter(|strand| self.open && strand.history.failures > 0) {
            (strand.history.failures, strand.history.ended) = (1, 0);
        }
    }

    /// Why a strand was lost, or first failed to come up, if it has not been live since.
    pub fn why_lost(&self, strand: StrandId) -> Option<Cause> {
        self.strands[usize::from(strand)].history.lost.map(|(_, cause)| cause)
    }

    pub(super) fn record_end(&mut self, id: StrandId, cause: Cause, was_live: bool, now: Nanos) {
        let open = self.open;
        let Strand { history, watch, .. } = self.strand(id);
        (history.ended, history.hold) = (now, 0);
        if cause == Cause::Retired {
            return;
        }
        history.written_off = cause != Cause::Stalled;
        history.unfit |= cause == Cause::Unfit;
        history.lost.get_or_insert((now, cause));
        if !was_live {
            // At set-up the wire has already retried what is worth retrying.
            let step = if !open && cause == Cause::Refused { SETUP_ATTEMPTS } else { 1 };
            history.failures = history.failures.saturating_add(step);
            return;
        }
        let lived = now.saturating_sub(history.live_since);
        if lived >= STABLE_AFTER {
            history.flaps = 0;
        }
        watch.stalls =
            watch.stalls.saturating_sub((lived / STALL_FORGOTTEN_AFTER).try_into().unwrap_or(u32::MAX));
        history.hold = (FIRST_HOLD << history.flaps.min(16)).min(LONGEST_HOLD);
        history.flaps += 1;
        if cause == Cause::Stalled {
            watch.note_stall();
        }
    }

    pub(super) fn probe_limit(&self, strand: &Strand) -> Nanos {
        if self.open {
            SILENCE_LIMIT
        } else {
            SILENCE_LIMIT * 3_u64.pow(strand.history.failures.min(SETUP_ATTEMPTS))
        }
    }

    /// Brings up the members. One live member opens the link, once each of the others has failed.
    pub(super) fn steer_setup(&mut self, now: Nanos, wire: &mut impl Wire) {
        let members = || self.strands.iter().filter(|strand| strand.role.is_member());
        let all_failed = |times| members().all(|it| it.state == State::Live || it.history.failures >= times);
        if all_failed(1) && (!self.live.is_empty() || self.config.reached_before) {
            self.open = true;
            return self.tell(Control::Open);
        }
        if all_failed(SETUP_ATTEMPTS) && members().all(|strand| strand.state == State::Idle) {
            return self.fail(Failure::Unreachable, wire);
        }
        for id in self.ids() {
            let Strand { role, state, history, .. } = self.strand(id);
            let worth_trying = history.failures < SETUP_ATTEMPTS && history.due(true) <= now;
            if role.is_member() && *state == State::Idle && worth_trying {
                self.begin(id, Chore::Build, wire);
            }
        }
    }

    pub(super) fn steer<W: Wire>(&mut self, now: Nanos, traffic: &mut impl Traffic<W>, wire: &mut W) {
        let strands = || self.strands.iter();
        let live = |rank| strands().filter(move |it| it.role.rank() == rank && it.state == State::Live);
        let member_heard = live(0).any(|it| it.watch.silence < STANDBY_AFTER.max(it.watch.patience() / 2));
        // A member that is being drawn anew, or was only suspected, may well be back in a moment.
        let member_expected =
            strands().any(|it| it.role.is_member() && it.state != State::Live && it.history.lost.is_none());
        let members_stable =
            live(0).any(|it| !it.suspect && now.saturating_sub(it.history.live_since) >= STANDBY_LINGERS);
        let no_rdma = live(0).chain(live(1)).next().is_none();
        let wants_socket = no_rdma
            && self.config.socket_carries
            && self.socket_usable
            && strands().all(|it| it.role == Role::Socket || it.history.written_off || it.history.unfit);
        // With a standby to keep, each is tried in its turn, but only an outage is worth trying again.
        let trying = strands().any(|it| it.role == Role::Standby && it.state != State::Idle);
        let mut wants_one_to_keep = self.config.keeps_standby && !trying;
        let in_need = !member_heard && !member_expected;
        let was_in_need = self.unheard_since.is_some();
        self.unheard_since = in_need.then(|| self.unheard_since.unwrap_or(now));
        let mut turn = self.unheard_since.filter(|_| self.chosen_standby().is_none());

        for id in self.ids() {
            let keeps_standby = self.config.keeps_standby;
            let Strand { role, state, history, .. } = self.strand(id);
            if *role == Role::Standby && in_need && !was_in_need {
                (history.written_off, history.failures) = (false, 0);
            }
            let (wanted, unwanted) = match role {
                Role::Member | Role::Bonded { .. } => (true, false),
                Role::Standby if history.unfit => (false, true),
                Role::Standby => {
                    let is_its_turn = turn.is_some_and(|turn| turn <= now);
                    turn = turn.map(|turn| turn + STANDBY_STAGGER);
                    let to_keep = history.failures == 0 && std::mem::take(&mut wants_one_to_keep);
                    (is_its_turn || to_keep, members_stable && !keeps_standby)
                }
                Role::Socket => (wants_socket && was_in_need, !no_rdma),
            };
            match state {
                State::Idle if wanted && history.due(no_rdma) <= now => self.begin(id, Chore::Build, wire),
                State::Live if unwanted => self.shut(id, Cause::Retired, traffic, wire),
                _ => {}
            }
        }
    }

    /// The standby that holds the link's one spare set of keys.
    pub(super) fn chosen_standby(&self) -> Option<StrandId> {
        self.ids().find(|&id| {
            let strand = &self.strands[usize::from(id)];
            let ending = matches!(strand.state, State::Draining(_) | State::Fenced) && strand.was_ready;
            strand.role == Role::Standby
                && (ending || matches!(strand.state, State::Adopting | State::Confirming | State::Live))
        })
    }
}
