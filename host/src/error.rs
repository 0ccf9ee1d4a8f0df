use std::fmt;
use std::time::Duration;

use crate::builtin::LastError;
use crate::library::text;
use crate::log;
use crate::sys::{self, Status};

/// The result of a call into a plugin.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong in loading or calling a table.
#[derive(thiserror::Error)]
pub enum Error {
    /// The library or its table could not be loaded.
    #[error("cannot load {name}: {reason}")]
    Load { name: String, reason: String },
    /// The plugin returned an error. `warning` is the last one logged, as `ncclGetLastError` would give.
    #[error("{call} returned {} ({status}); last warning: {}", status_name(*.status), .warning.as_deref().unwrap_or("none"))]
    Call { call: &'static str, status: Status, warning: Option<String> },
    /// The table has no such call.
    #[error("the table has no {0}")]
    Missing(&'static str),
    /// The plugin broke a rule of NCCL's interface, or delivered the wrong data.
    #[error("{0}")]
    Contract(String),
    /// The caller asked for something that NCCL never does.
    #[error("{0}")]
    Usage(String),
    /// Something did not happen in time.
    #[error("gave up on {what} after {limit:?}")]
    Timeout { what: &'static str, limit: Duration },
    /// Memory could not be mapped.
    #[error("cannot map a buffer: {0}")]
    Map(#[from] std::io::Error),
}

impl Error {
    /// The code that the plugin returned, if it was the plugin that reported this.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Call { status, .. } => Some(*status),
            _ => None,
        }
    }
}

// `unwrap` prints this form, and the sentence says more than the fields.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

fn status_name(status: Status) -> &'static str {
    match status {
        sys::CUDA_ERROR => "ncclUnhandledCudaError",
        sys::SYSTEM_ERROR => "ncclSystemError",
        sys::INTERNAL_ERROR => "ncclInternalError",
        sys::INVALID_ARGUMENT => "ncclInvalidArgument",
        sys::INVALID_USAGE => "ncclInvalidUsage",
        sys::REMOTE_ERROR => "ncclRemoteError",
        _ => "an unexpected code",
    }
}

/// A call that the table may lack.
pub(crate) fn required<F>(name: &'static str, call: Option<F>) -> Result<F> {
    // Not `ok_or`, which would build and drop an error on every data call.
    match call {
        Some(call) => Ok(call),
        None => Err(Error::Missing(name)),
    }
}

/// Turns a call's status into a result. A built-in transport's warning comes from `last_error`.
#[inline]
pub(crate) fn check(last_error: &Option<LastError>, call: &'static str, status: Status) -> Result<()> {
    if status == sys::SUCCESS { Ok(()) } else { Err(failure(*last_error, call, status)) }
}

#[cold]
fn failure(last_error: Option<LastError>, call: &'static str, status: Status) -> Error {
    let warning = match last_error {
        // SAFETY: `ncclGetLastError` ignores its argument and gives a static C string.
        Some(last_error) => unsafe { text(last_error(std::ptr::null_mut())) }.filter(|text| !text.is_empty()),
        None => log::warnings().pop(),
    };
    Error::Call { call, status, warning }
}
