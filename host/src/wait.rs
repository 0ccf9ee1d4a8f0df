use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How long the blocking helpers wait with no progress: enough for a loaded machine, or an emulated one.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `poll` gives a value, for at most [`PATIENCE`].
pub fn wait<T>(what: &'static str, poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    wait_for(what, PATIENCE, poll)
}

/// Polls until `poll` gives a value, for at most `limit`.
///
/// It yields, and soon sleeps, between polls: the peer or a software NIC may need this CPU.
pub fn wait_for<T>(
    what: &'static str,
    limit: Duration,
    mut poll: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    const YIELDS: u32 = 20;
    let mut start = None;
    let mut polls = 0;
    loop {
        if let Some(value) = poll()? {
            return Ok(value);
        }
        if polls < YIELDS {
            polls += 1;
            thread::yield_now();
        } else if start.get_or_insert_with(Instant::now).elapsed() < limit {
            thread::sleep(Duration::from_micros(100));
        } else {
            return Err(Error::Timeout { what, limit });
        }
    }
}
