//! The one place where errors and panics become result codes.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, ErrorKind, Result, sys};

/// Runs a plugin call, and turns a panic into an error.
#[inline(always)]
pub(crate) fn catch<T>(call: &'static str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(panicked(call, payload)))
}

/// Runs a plugin call for NCCL, and logs its failure.
#[inline(always)]
pub(crate) fn enter(call: &'static str, body: impl FnOnce() -> Result<()>) -> sys::Status {
    match catch(call, body) {
        Ok(()) => sys::SUCCESS,
        Err(error) => report(&error),
    }
}

#[cold]
pub(crate) fn report(error: &Error) -> sys::Status {
    // The library may have installed a logger of its own, and that too may panic.
    if let Err(payload) = catch_unwind(|| log::error!("{error}")) {
        std::mem::forget(payload);
    }
    error.status()
}

#[cold]
fn panicked(call: &str, payload: Box<dyn Any + Send>) -> Error {
    let text = match (payload.downcast_ref::<&str>(), payload.downcast_ref::<String>()) {
        (Some(text), _) => text,
        (_, Some(text)) => text.as_str(),
        _ => "no message",
    };
    let error = Error::new(ErrorKind::Internal, format_args!("the plugin panicked in {call}: {text}"));
    // A payload's destructor may panic in turn.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(second);
    }
    error
}

#[cold]
pub(crate) fn bad_argument(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Argument, what)
}
