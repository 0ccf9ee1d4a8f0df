//! From the ticks that callbacks read to the journal's clock.

use braid_ffi::process::Ticker;
use braid_record::Nanos;
use braid_record::journal::Clock;

/// The rate is measured over the last one to two such spans, so it follows the kernel's corrections.
const BASELINE: Nanos = 10_000_000_000;

#[derive(Clone, Copy)]
struct Fix {
    ticks: u64,
    time: Nanos,
}

pub(crate) struct Timeline {
    ticker: Ticker,
    clock: Clock,
    older: Fix,
    newer: Fix,
    latest: Fix,
    nanos_per_tick: f64,
}

impl Timeline {
    pub fn new(ticker: Ticker, clock: Clock) -> Self {
        let fix = read_both(ticker, clock);
        Self { ticker, clock, older: fix, newer: fix, latest: fix, nanos_per_tick: 1.0 }
    }

    /// Reads both clocks afresh.
    pub fn advance(&mut self) {
        self.latest = read_both(self.ticker, self.clock);
        if self.latest.time - self.newer.time > BASELINE {
            (self.older, self.newer) = (self.newer, self.latest);
        }
        let ticks = self.latest.ticks.saturating_sub(self.older.ticks);
        if ticks > 0 {
            self.nanos_per_tick = (self.latest.time - self.older.time) as f64 / ticks as f64;
        }
    }

    /// The time of the last `advance`.
    pub fn now(&self) -> Nanos {
        self.latest.time
    }

    /// Zero stands for no time.
    #[allow(clippy::cast_possible_truncation, reason = "the cast saturates")]
    pub fn time(&self, ticks: u64) -> Option<Nanos> {
        let since = ticks.wrapping_sub(self.latest.ticks).cast_signed() as f64 * self.nanos_per_tick;
        (ticks != 0).then(|| self.latest.time.saturating_add_signed(since as i64))
    }
}

/// The tightest of a few readings, since the thread may be preempted in the middle of one.
fn read_both(ticker: Ticker, clock: Clock) -> Fix {
    let reading = |_| {
        let (before, time, after) = (ticker.now(), clock.now(), ticker.now());
        (after.wrapping_sub(before), Fix { ticks: before.midpoint(after), time })
    };
    let [first, second, third] = [(); 3].map(reading);
    [second, third].into_iter().fold(first, |best, it| if it.0 < best.0 { it } else { best }).1
}
