//! Each thread's stack of contexts. There is one context for each device: its primary one.

use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::api::{Error, Result};
use crate::{gpus, rules};

/// A context is this plus its device.
const FIRST: usize = 0x1000;

/// `cuInit` or the runtime has been called.
pub static STARTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static DEVICES: RefCell<Vec<c_int>> = const { RefCell::new(Vec::new()) };
}

/// A thread's exit handlers may call after its stack has gone.
fn with_stack<T: Default>(change: impl FnOnce(&mut Vec<c_int>) -> T) -> T {
    DEVICES.try_with(|stack| change(&mut stack.borrow_mut())).unwrap_or_default()
}

pub fn of(device: c_int) -> usize {
    FIRST + device as usize
}

/// The device of the thread's context.
pub fn current() -> Option<c_int> {
    with_stack(|stack| stack.last().copied())
}

/// The device that the runtime would use.
pub fn device() -> c_int {
    current().unwrap_or(0)
}

/// What every call of the runtime does first.
pub fn bind_primary() {
    STARTED.store(true, Ordering::SeqCst);
    with_stack(|stack| stack.extend(stack.is_empty().then_some(0)));
}

pub fn push(context: usize) -> Result<()> {
    let known = (FIRST..of(gpus::count())).contains(&context);
    rules::require(known, Error::InvalidContext, "there is no such context")?;
    with_stack(|stack| stack.push(context.wrapping_sub(FIRST) as c_int));
    Ok(())
}

pub fn pop() -> Option<usize> {
    with_stack(Vec::pop).map(of)
}

/// Replaces the top of the stack, or with null removes it.
pub fn set(context: usize) -> Result<()> {
    pop();
    if context == 0 { Ok(()) } else { push(context) }
}
