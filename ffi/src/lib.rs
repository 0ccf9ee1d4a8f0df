//! Verbs, mlx5, CUDA and a few corners of the C library, each under a thin safe layer.
//!
//! Nothing but the C library is linked. The rest is opened at run time, so a plugin loads where it is absent.

pub mod cuda;
mod dl;
pub mod generated;
pub mod memory;
pub mod net;
pub mod numa;
pub mod nvml;
pub mod process;
pub mod verbs;

use std::io;

/// A call that failed.
#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {source}")]
pub struct CallError {
    pub call: &'static str,
    pub source: io::Error,
}

pub type Result<T> = std::result::Result<T, CallError>;

impl CallError {
    pub fn errno(&self) -> i32 {
        self.source.raw_os_error().unwrap_or(0)
    }

    /// Whether the library, the kernel or the device lacks the feature.
    pub fn is_unsupported(&self) -> bool {
        matches!(self.errno(), libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS)
    }

    fn new(call: &'static str, errno: i32) -> Self {
        Self { call, source: io::Error::from_raw_os_error(errno) }
    }

    fn last(call: &'static str) -> Self {
        Self { call, source: io::Error::last_os_error() }
    }
}
