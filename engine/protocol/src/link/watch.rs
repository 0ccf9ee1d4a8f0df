//! Tells a silent strand from a slow one.

use crate::{Activity, MICROSECOND, MILLISECOND, Nanos, SECOND};

/// No strand is called stalled sooner than this.
const LEAST_PATIENCE: Nanos = 2 * MILLISECOND;
/// A piece may wait this long for each other flow on its port, with no warning from earlier waits.
const TURN: Nanos = 100 * MICROSECOND;
/// Only a strand's own long waits raise the patience above this.
const MOST_PATIENCE: Nanos = 100 * MILLISECOND;
/// A strand is stalled after this many of its link's longest recent waits: in a queue that it shares with its
/// siblings, it may stand behind all that they have in flight.
const PATIENCE_IN_WAITS: Nanos = 32;
/// With no sibling to compare with, a strand is lost after this much silence, or more if it is slow.
pub(super) const SILENCE_LIMIT: Nanos = 500 * MILLISECOND;
const LONGEST_SILENCE_LIMIT: Nanos = 5 * SECOND;
/// So many waits go by before the first guess is forgotten.
const GUESSED_WAITS: u32 = 16;
/// Siblings must be heard this often before their word counts against a strand.
const WITNESSINGS: u32 = 3;

#[derive(Debug)]
pub(super) struct Watch {
    heard: u64,
    waiting: bool,
    /// Time for which an acknowledgement has been due.
    pub silence: Nanos,
    /// Time since anything was heard or probed.
    pub quiet: Nanos,
    /// The longest recent wait that ended well.
    longest_wait: Nanos,
    waits: u32,
    /// The silence when a sibling was first heard, and how often since.
    witness: Option<(Nanos, u32)>,
    usual_patience: Nanos,
    /// Each stall may have been a false alarm, and doubles the patience.
    pub stalls: u32,
}

impl Watch {
    pub fn new() -> Self {
        let longest_wait = 12 * MILLISECOND;
        Self {
            heard: 0,
            waiting: false,
            silence: 0,
            quiet: 0,
            longest_wait,
            waits: 0,
            witness: None,
            usual_patience: MOST_PATIENCE,
            stalls: 0,
        }
    }

    /// Starts on a new life of the strand, keeping what is known of its path.
    pub fn restart(&mut self) {
        (self.heard, self.waiting, self.silence, self.quiet, self.witness) = (0, false, 0, 0, None);
    }

    /// Looks at a strand that was just polled, `step` after the last look. Tells whether it showed life.
    pub fn observe(&mut self, activity: Activity, arrivals: u64, step: Nanos) -> bool {
        let heard = activity.acked + arrivals;
        let alive = std::mem::replace(&mut self.heard, heard) != heard;
        if alive {
            // The first guess is forgotten fast, and what was measured slowly.
            let fading =
                if self.waits < GUESSED_WAITS { self.longest_wait / 4 } else { self.longest_wait / 64 };
            self.longest_wait = self.silence.max(self.longest_wait - fading);
            self.waits = self.waits.saturating_add(1);
            (self.silence, self.quiet, self.witness) = (0, 0, None);
        } else {
            self.quiet += step;
            self.silence += if self.waiting { step } else { 0 };
        }
        self.waiting = activity.signalled > activity.acked;
        alive
    }

    /// A wire may be so slow that no wait ever ends in time, so one that outlasts the most patience counts too.
    pub fn note_stall(&mut self) {
        self.stalls = (self.stalls + 2).min(8);
        if self.silence >= MOST_PATIENCE {
            self.longest_wait = self.longest_wait.max(self.silence.min(2 * MOST_PATIENCE));
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.waiting
    }

    pub fn patience(&self) -> Nanos {
        (self.usual_patience << self.stalls).min(MOST_PATIENCE).max(2 * self.longest_wait).min(self.limit())
    }

    /// Hears of the longest recent wait on the whole link, and of how many flows may share its ports.
    pub fn set_surroundings(&mut self, longest_wait: Nanos, crowd: u32) {
        let longest_wait = longest_wait.max(self.longest_wait);
        self.usual_patience =
            LEAST_PATIENCE.max(TURN * Nanos::from(crowd)).max(PATIENCE_IN_WAITS * longest_wait);
    }

    /// The longest recent wait, once it rests on more than a guess.
    pub fn known_wait(&self) -> Nanos {
        if self.waits < GUESSED_WAITS { 0 } else { self.longest_wait }
    }

    pub fn limit(&self) -> Nanos {
        (4 * self.longest_wait).clamp(SILENCE_LIMIT, LONGEST_SILENCE_LIMIT)
    }

    /// A suspect gets no new work, and its siblings are probed.
    pub fn is_suspect(&self) -> bool {
        self.silence >= self.patience() / 2
    }

    /// Hears that a sibling showed life while this strand was suspect. Tells whether that has gone on for long
    /// enough to convict it. A pause of the whole fabric convicts nobody, since all strands wake together.
    pub fn witness(&mut self) -> bool {
        let (since, count) = self.witness.unwrap_or((self.silence, 0));
        self.witness = Some((since, count + 1));
        count + 1 >= WITNESSINGS && self.silence - since >= self.patience() / 2
    }
}
