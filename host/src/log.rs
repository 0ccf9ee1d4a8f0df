//! What plugins have logged. NCCL's logger takes no context, so there is one log for the process.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::sys;

/// Older lines are dropped, so that a long run does not grow.
const KEPT_LINES: usize = 4096;

static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());
static ECHO: AtomicBool = AtomicBool::new(false);

/// The `NCCL_DEBUG` level at which a line shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Warn,
    Info,
    Trace,
    Other(c_int),
}

/// One call of the logger.
#[derive(Clone, Debug)]
pub struct Line {
    pub level: Level,
    pub text: String,
}

/// The lines so far, oldest first.
pub fn lines() -> Vec<Line> {
    LINES.lock().iter().cloned().collect()
}

/// The text of the lines at `level` so far, oldest first.
pub fn at(level: Level) -> Vec<String> {
    LINES.lock().iter().filter(|line| line.level == level).map(|line| line.text.clone()).collect()
}

/// The warnings so far, oldest first.
pub fn warnings() -> Vec<String> {
    at(Level::Warn)
}

/// Gives the lines so far, and forgets them.
pub fn take() -> Vec<Line> {
    LINES.lock().drain(..).collect()
}

/// Forgets the lines so far.
pub fn clear() {
    LINES.lock().clear();
}

/// Whether to also print each line to standard error.
pub fn echo(on: bool) {
    ECHO.store(on, Ordering::Relaxed);
}

unsafe extern "C" {
    pub(crate) fn braid_host_logger(
        level: c_int,
        subsystems: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

/// # Safety
/// `text` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn braid_host_record(level: c_int, text: *const c_char) {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned();
    let level = match level {
        sys::LOG_WARN => Level::Warn,
        sys::LOG_INFO => Level::Info,
        sys::LOG_TRACE => Level::Trace,
        other => Level::Other(other),
    };
    if ECHO.load(Ordering::Relaxed) {
        eprintln!("{level:?}: {text}");
    }
    let mut lines = LINES.lock();
    if lines.len() == KEPT_LINES {
        lines.pop_front();
    }
    lines.push_back(Line { level, text });
}
