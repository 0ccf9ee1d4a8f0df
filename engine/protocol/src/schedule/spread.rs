//! Finds out from measured rates whether a bond's strands share a member, and draws them anew until none do.
//!
//! No end can see the switch's hash. So the link's own traffic runs on one strand, then on one more at a time. A
//! strand that adds most of a lone strand's rate has a member to itself at both ends; any other is redrawn.

use crate::{MILLISECOND, Nanos, SECOND, StrandId};

/// Less in flight than this cannot show a bond's limit.
const DEEP_QUEUE: u64 = 64 << 10;
/// A measurement skips this many acknowledgements, and then takes at least so many, and so long.
const SETTLING_ACKS: u32 = 4;
const WINDOW_ACKS: u32 = 16;
const WINDOW: Nanos = MILLISECOND;
/// The part of a lone strand's rate that one more must add.
const GAIN: f32 = 0.6;
/// A rate this far from the settled one, so many windows running, calls for a new look.
const DRIFT: f32 = 0.3;
const DRIFT_WINDOWS: u32 = 3;
const FIRST_REST: Nanos = 2 * SECOND;
const LONGEST_REST: Nanos = 600 * SECOND;

/// What a measurement calls for.
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// Other strands should carry the traffic.
    Regroup,
    Redraw(StrandId),
    Settled {
        gain: u32,
        draws: u32,
    },
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// All strands run; the nominal speed may show at once that they are apart.
    Glance,
    /// The first `count` run. All but the last are known to be apart, and gave `base`.
    Prove {
        count: usize,
        base: f32,
    },
    /// Waits for the last of `count` to be drawn anew.
    Redraw {
        count: usize,
        base: f32,
    },
    Rest {
        rate: f32,
        since: Nanos,
        drifting: u32,
    },
}

#[derive(Default, Debug)]
struct Meter {
    last: Option<Nanos>,
    acks: u32,
    bytes: u64,
    nanos: Nanos,
}

#[derive(Debug)]
pub(crate) struct Spread {
    /// The bond's live strands.
    order: Vec<StrandId>,
    /// One member's nominal speed in bytes per nanosecond, or zero.
    nominal: f32,
    phase: Phase,
    meter: Meter,
    solo: f32,
    best: f32,
    draws: u32,
    /// Whether a poor result gets measured again before a strand that once passed is redrawn.
    second_chance: bool,
    rest: Nanos,
}

impl Spread {
    pub fn new(member_mbps: u32) -> Self {
        Self {
            order: Vec::new(),
            nominal: member_mbps as f32 / 8_000.0,
            phase: Phase::Glance,
            meter: Meter::default(),
            solo: 0.0,
            best: 0.0,
            draws: 0,
            second_chance: false,
            rest: FIRST_REST / 4,
        }
    }

    /// Hears which of the bond's strands are live.
    pub fn set_live(&mut self, live: &[StrandId]) {
        if let Phase::Redraw { count, base } = self.phase {
            if live == self.order {
                return self.enter(Phase::Prove { count, base });
            }
            let awaited = self.order[count - 1];
            if self.order.iter().all(|strand| *strand == awaited || live.contains(strand)) {
                return;
            }
        }
        if live != self.order {
            self.order = live.to_vec();
            self.draws = 0;
            self.enter(Phase::Glance);
        }
    }

    pub fn strands(&self) -> &[StrandId] {
        &self.order
    }

    /// Whether a strand should carry traffic now.
    pub fn is_active(&self, strand: StrandId) -> bool {
        match self.phase {
            Phase::Prove { count, .. } => self.order[..count].contains(&strand),
            Phase::Redraw { count, .. } => self.order[count - 1] != strand,
            Phase::Glance | Phase::Rest { .. } => true,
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
        self.judge(rate, now)
    }

    fn judge(&mut self, rate: f32, now: Nanos) -> Option<Step> {
        let strands = self.order.len();
        match self.phase {
            Phase::Glance if self.nominal > 0.0 && rate > self.nominal * (strands as f32 - 1.0 + GAIN) => {
                self.solo = self.nominal;
                Some(self.settle(rate, now))
            }
            Phase::Glance => self.prove(1, 0.0),
            Phase::Prove { count: 1, .. } => {
                self.solo = rate;
                self.prove(2, rate)
            }
            Phase::Prove { count, base } => {
                // Where something else caps the gain, later draws pass once they match the best so far.
                let limit = u32::try_from(6 * strands * strands).unwrap_or(u32::MAX);
                let as_good_as_any = self.draws >= limit / 3 && rate >= 0.95 * self.best;
                self.best = self.best.max(rate);
                if rate >= base + GAIN * self.solo || as_good_as_any || self.draws >= limit {
                    return if count == strands {
                        Some(self.settle(rate, now))
                    } else {
                        self.prove(count + 1, rate)
                    };
                }
                if std::mem::take(&mut self.second_chance) {
                    return None;
                }
                self.draws += 1;
                self.enter(Phase::Redraw { count, base });
                Some(Step::Redraw(self.order[count - 1]))
            }
            Phase::Redraw { .. } => None,
            Phase::Rest { rate: settled, since, drifting } => {
                let drifting = if (rate - settled).abs() > DRIFT * settled { drifting + 1 } else { 0 };
                let rested = now.saturating_sub(since);
                self.phase = Phase::Rest { rate: settled, since, drifting };
                if rested >= self.rest || (drifting >= DRIFT_WINDOWS && rested >= self.rest / 8) {
                    self.draws = 0;
                    self.second_chance = true;
                    self.enter(Phase::Glance);
                }
                None
            }
        }
    }

    fn prove(&mut self, count: usize, base: f32) -> Option<Step> {
        self.best = 0.0;
        self.enter(Phase::Prove { count, base });
        Some(Step::Regroup)
    }

    #[allow(clippy::cast_possible_truncation, reason = "a percentage, for the log")]
    fn settle(&mut self, rate: f32, now: Nanos) -> Step {
        self.rest = (self.rest * 4).min(LONGEST_REST);
        self.enter(Phase::Rest { rate, since: now, drifting: 0 });
        Step::Settled { gain: (100.0 * rate / self.solo) as u32, draws: self.draws }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.meter = Meter { last: self.meter.last, ..Meter::default() };
    }
}
