//! Keeps a storm of events from becoming a storm of log lines.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A burst of lines is allowed, and then one in each such time.
const INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Throttle {
    burst: u32,
    state: Mutex<State>,
}

struct State {
    /// When the lines written so far will have been paid for.
    paid_until: Instant,
    skipped: u64,
}

impl Throttle {
    pub fn new(burst: u32) -> Self {
        Self { burst, state: Mutex::new(State { paid_until: Instant::now(), skipped: 0 }) }
    }

    pub fn warn(&self, line: impl FnOnce() -> String) {
        match self.admit(Instant::now()) {
            None => {}
            Some(0) => log::warn!("{}", line()),
            Some(skipped) => log::warn!("{} ({skipped} such lines were left out)", line()),
        }
    }

    /// If a line may be written, how many were left out before it.
    fn admit(&self, now: Instant) -> Option<u64> {
        let mut state = self.state.lock();
        if state.paid_until.saturating_duration_since(now) > INTERVAL * (self.burst - 1) {
            state.skipped += 1;
            return None;
        }
        state.paid_until = state.paid_until.max(now) + INTERVAL;
        Some(std::mem::take(&mut state.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_gives_a_burst_and_then_a_count_of_the_rest() {
        let throttle = Throttle::new(3);
        let now = Instant::now();
        assert_eq!((0..100).filter_map(|_| throttle.admit(now)).count(), 3);
        assert_eq!(throttle.admit(now + INTERVAL), Some(97));
        assert_eq!(throttle.admit(now + INTERVAL), None);
    }
}
