//! Finds out from measured rates whether a bond's strands share a member, and draws them anew until none do.
//!
//! No end can see the switch's hash. So the link's own traffic runs without a strand, and then with it. If it adds
//! about as much as each of the others gives, it has a member to itself at both ends; if not, it is redrawn. Other
//! links on the bond blur this, so a doubtful result is measured again, and a settled one is checked now and then.

use crate::{MILLISECOND, Nanos, StrandId};

/// Less in flight than this cannot show a bond's limit.
const DEEP_QUEUE: u64 = 64 << 10;
/// A window skips this many acknowledgements after a change, and then takes at least so many, and so long.
const SETTLING_ACKS: u32 = 4;
const WINDOW_ACKS: u32 = 16;
const WINDOW: Nanos = MILLISECOND;
/// A gain is what a strand adds, as a part of what each of the others gives. Between these it is beyond doubt.
const FULL_GAIN: std::ops::Range<f32> = 0.8..1.25;
/// Less than this is no gain at all.
const NO_GAIN: f32 = 0.2;
/// A doubtful gain is measured this many times, and passes if the mean is this much.
const OPINIONS: u8 = 3;
const ENOUGH_GAIN: f32 = 0.72;
/// Rests are counted in windows, so that checking costs a fixed part of the traffic. The first is short, in case
/// noise misled the search. A search that found nothing is not repeated for far longer.
const FIRST_REST: u32 = 8;
const LONGEST_REST: u32 = 256;
const LONGEST_FUTILE_REST: u32 = 1 << 20;

/// What a measurement calls for.
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// Other strands should carry the traffic.
    Regroup,
    Redraw(StrandId),
    /// A search has ended, with or without a member for every strand.
    Settled {
        apart: bool,
        draws: u32,
    },
}

/// The strands before `Spread::candidate` are known to be apart.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// All run, for this many more windows.
    Rest(u32),
    /// Only those before the candidate run.
    Without,
    With,
    /// Waits for the candidate to be drawn anew.
    Redraw,
}

#[derive(Default, Debug)]
struct Meter {
    last: Option<Nanos>,
    acks: u32,
    bytes: u64,
    nanos: Nanos,
}

/// One search, from the second strand to the last.
#[derive(Default, Debug)]
struct Search {
    /// The rate without the candidate.
    base: f32,
    /// The gains measured for the candidate's present draw.
    gains: f32,
    opinions: u8,
    /// The candidate's draws, and the best gain of any.
    draws: u32,
    best: f32,
    all_draws: u32,
    futile: bool,
}

#[derive(Debug)]
pub(crate) struct Spread {
    /// The bond's live strands.
    order: Vec<StrandId>,
    /// One member's nominal speed in bytes per nanosecond, or zero.
    nominal: f32,
    phase: Phase,
    candidate: usize,
    meter: Meter,
    search: Search,
    /// The length of the last rest; zero before the first.
    rest: u32,
}

impl Spread {
    pub fn new(member_mbps: u32) -> Self {
        let (nominal, meter, search) = (member_mbps as f32 / 8_000.0, Meter::default(), Search::default());
        Self { order: Vec::new(), nominal, phase: Phase::Rest(0), candidate: 1, meter, search, rest: 0 }
    }

    /// Hears which of the bond's strands are live.
    pub fn set_live(&mut self, live: &[StrandId]) {
        if self.phase == Phase::Redraw {
            if live == self.order {
                // Others come and go on the bond, so an old base is measured again.
                return self.enter(if self.search.draws.is_multiple_of(4) {
                    Phase::Without
                } else {
                    Phase::With
                });
            }
            if self.order.iter().all(|strand| *strand == self.order[self.candidate] || live.contains(strand))
            {
                return;
            }
        }
        if live != self.order {
            (self.order, self.rest) = (live.to_vec(), 0);
            self.enter(Phase::Rest(0));
        }
    }

    pub fn strands(&self) -> &[StrandId] {
        &self.order
    }

    /// Whether a strand should carry traffic now.
    pub fn is_active(&self, strand: StrandId) -> bool {
        match self.phase {
            Phase::Rest(_) => true,
            Phase::Without => self.order[..self.candidate].contains(&strand),
            Phase::With => self.order[..=self.candidate].contains(&strand),
            Phase::Redraw => self.order[self.candidate] != strand,
        }
    }

    /// Hears that work was posted to an idle strand.
    pub fn posted(&mut self, now: Nanos) {
        self.meter.last.get_or_insert(now);
    }

    /// Hears of acknowledged bytes. `active` and `resting` are the bytes still queued on those strands.
    pub fn acked(&mut self, now: Nanos, bytes: u64, active: u64, resting: u64) -> Option<Step> {
        let last = std::mem::replace(&mut self.meter.last, (active > 0).then_some(now))?;
        // The tail of a deep queue counts too; a trickle of small messages does not.
        let deep = bytes + active >= DEEP_QUEUE || bytes >= DEEP_QUEUE / 2;
        if resting > 0 || !deep || self.order.len() < 2 {
            return None;
        }
        let meter = &mut self.meter;
        meter.acks += 1;
        if meter.acks > SETTLING_ACKS {
            meter.bytes += bytes;
            meter.nanos += now.saturating_sub(last);
        }
        if meter.acks < SETTLING_ACKS + WINDOW_ACKS || meter.nanos < WINDOW {
            return None;
        }
        let rate = meter.bytes as f32 / meter.nanos as f32;
        *meter = Meter { last: meter.last, acks: SETTLING_ACKS, ..Meter::default() };
        match self.phase {
            Phase::Rest(windows) => self.rest_or_search(windows, rate),
            Phase::Without => {
                self.search.base = rate;
                self.regroup(Phase::With)
            }
            Phase::With => self.judge(rate),
            Phase::Redraw => None,
        }
    }

    fn rest_or_search(&mut self, windows: u32, rate: f32) -> Option<Step> {
        // More than all but one member could carry needs no further proof.
        let proven = self.nominal > 0.0 && rate > self.nominal * (self.order.len() as f32 - 0.5);
        if proven || windows > 0 {
            self.phase = Phase::Rest(if proven { FIRST_REST } else { windows - 1 });
            return None;
        }
        (self.candidate, self.search) = (1, Search::default());
        self.regroup(Phase::Without)
    }

    fn judge(&mut self, rate: f32) -> Option<Step> {
        let search = &mut self.search;
        let gain = (rate / search.base - 1.0) * self.candidate as f32;
        search.gains += gain.clamp(0.0, 1.1);
        search.opinions += 1;
        let mean = search.gains / f32::from(search.opinions);
        // A strand that passed before is not redrawn on one poor window.
        let on_trust = self.rest > 0 && search.draws == 0;
        let beyond_doubt =
            if on_trust { gain >= ENOUGH_GAIN } else { FULL_GAIN.contains(&gain) || gain < NO_GAIN };
        let is_clear = search.opinions == 1 && beyond_doubt;
        if !is_clear && search.opinions < OPINIONS {
            return self.regroup(Phase::Without);
        }
        // Where something else caps the gain, later draws pass once they match the best so far.
        let limit = u32::try_from(6 * self.order.len().pow(2)).unwrap_or(u32::MAX);
        let as_good_as_any = search.draws >= limit / 2 && mean >= NO_GAIN.max(0.95 * search.best);
        (search.gains, search.opinions, search.best) = (0.0, 0, search.best.max(mean));
        if mean < ENOUGH_GAIN && !as_good_as_any && search.draws < limit {
            search.draws += 1;
            search.all_draws += 1;
            self.enter(Phase::Redraw);
            return Some(Step::Redraw(self.order[self.candidate]));
        }
        search.futile |= mean < ENOUGH_GAIN;
        (search.base, search.draws, search.best) = (rate, 0, 0.0);
        if self.candidate + 1 < self.order.len() {
            self.candidate += 1;
            return self.regroup(Phase::With);
        }
        let step = Step::Settled { apart: !search.futile, draws: search.all_draws };
        self.rest = match search.futile {
            true => (self.rest * 4).clamp(LONGEST_REST, LONGEST_FUTILE_REST),
            false => (self.rest * 16).clamp(FIRST_REST, LONGEST_REST),
        };
        self.enter(Phase::Rest(self.rest));
        Some(step)
    }

    fn regroup(&mut self, phase: Phase) -> Option<Step> {
        self.enter(phase);
        Some(Step::Regroup)
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.meter = Meter { last: self.meter.last, ..Meter::default() };
    }
}
