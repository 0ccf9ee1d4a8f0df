//! A line on the terminal while something takes long.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Work that ends sooner shows nothing.
const QUIET: Duration = Duration::from_millis(300);
const BAR: u64 = 30;

/// Threads may share one. Dropping it clears the line.
pub struct Progress {
    doing: &'static str,
    total: u64,
    done: AtomicU64,
    /// The percentage on show, plus one.
    shown: AtomicU64,
    start: Option<Instant>,
}

impl Progress {
    pub fn new(doing: &'static str, total: u64, wanted: bool) -> Self {
        let start = (wanted && stderr().is_terminal()).then(Instant::now);
        Self { doing, total: total.max(1), done: 0.into(), shown: 0.into(), start }
    }

    pub fn advance(&self, steps: u64) {
        let percent = ((self.done.fetch_add(steps, Relaxed) + steps) * 100 / self.total).min(100);
        let is_long = self.start.is_some_and(|start| start.elapsed() > QUIET);
        if is_long && self.shown.fetch_max(percent + 1, Relaxed) <= percent {
            let bar: String = (0..BAR).map(|at| if at * 100 < percent * BAR { '=' } else { ' ' }).collect();
            let _ = write!(stderr().lock(), "\r{} [{bar}] {percent:3}%", self.doing);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if *self.shown.get_mut() > 0 {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}
