//! Copying and filling memory.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Address, Result};
use crate::memory::{self, is_pageable};
use crate::{context, counts, gpus, rules, stream, wait_until};

#[derive(Clone, Copy)]
pub struct Transfer {
    pub to: Address,
    pub from: Address,
    pub bytes: usize,
}

impl Transfer {
    pub fn check(self) -> Result<()> {
        check_range(self.to, self.bytes).and_then(|()| check_range(self.from, self.bytes))
    }

    fn run(self) {
        if self.bytes > 0 {
            // SAFETY: the C caller vouched for both ranges.
            unsafe { std::ptr::copy(self.from.host::<u8>(), self.to.host(), self.bytes) }
        }
    }

    /// The copy, for later. If `staged`, its source is read now.
    pub fn task(self, staged: bool) -> impl FnOnce() + Send + 'static {
        let stage = staged.then(|| {
            let mut stage = vec![0_u8; self.bytes];
            Self { to: Address(stage.as_mut_ptr() as usize), ..self }.run();
            stage
        });
        move || {
            Self { from: stage.as_ref().map_or(self.from, |stage| Address(stage.as_ptr() as usize)), ..self }
                .run()
        }
    }
}

fn check_range(start: Address, bytes: usize) -> Result<()> {
    let fine = !rules::in_plugin_call() || memory::is_reachable(start.0, bytes, context::device());
    rules::require_valid(fine, "a range is not mapped, or cuMemSetAccess has not opened it to this device")
}

/// Holds a plugin's stream back: for `SIM_COPY_LATE_US`, and for as long as copies are blocked.
pub fn await_turn() {
    std::thread::sleep(Duration::from_micros(gpus::setting("SIM_COPY_LATE_US", 100) as u64));
    wait_until(|| !rules::COPIES_BLOCKED.load(Ordering::SeqCst));
}

fn push(stream: usize, task: impl FnOnce() + Send + 'static) -> Result<()> {
    let late = rules::in_plugin_call();
    stream::of(stream)?.push(move || {
        if late {
            await_turn();
        }
        task();
    });
    Ok(())
}

/// As in CUDA, pageable memory is finished with when the call returns.
pub fn copy_in_stream(copy: Transfer, stream: usize) -> Result<()> {
    copy.check()?;
    push(stream, copy.task(is_pageable(copy.from.0)))?;
    if rules::in_plugin_call() {
        counts::add("single_copies", 1);
        counts::add("copied_bytes", copy.bytes);
    }
    if is_pageable(copy.to.0) { stream::wait_for(stream) } else { Ok(()) }
}

fn fill_in_stream(to: Address, value: c_int, bytes: usize, stream: usize) -> Result<()> {
    check_range(to, bytes)?;
    push(stream, move || {
        if bytes > 0 {
            // SAFETY: the C caller vouched for the range.
            unsafe { to.host::<u8>().write_bytes(value as u8, bytes) }
        }
    })
}

calls! {
    fn cudaMemcpy | cuMemcpy | cuMemcpyDtoD_v2 | cuMemcpyHtoD_v2 | cuMemcpyDtoH_v2(
        to: Address, from: Address, bytes: usize
    ) {
        copy_in_stream(Transfer { to, from, bytes }, 0)?;
        stream::wait_for(0)?;
    }

    fn cudaMemset | cuMemsetD8_v2(to: Address, value: c_int, bytes: usize) {
        fill_in_stream(to, value, bytes, 0)?;
        stream::wait_for(0)?;
    }

    fn cudaMemsetAsync | cuMemsetD8Async(to: Address, value: c_int, bytes: usize, stream: usize) {
        fill_in_stream(to, value, bytes, stream)?;
    }

    fn cudaMemcpyAsync(to: Address, from: Address, bytes: usize, _kind: c_int, stream: usize) {
        copy_in_stream(Transfer { to, from, bytes }, stream)?;
    }

    fn cuMemcpyAsync | cuMemcpyDtoDAsync_v2 | cuMemcpyHtoDAsync_v2 | cuMemcpyDtoHAsync_v2(
        to: Address, from: Address, bytes: usize, stream: usize
    ) {
        copy_in_stream(Transfer { to, from, bytes }, stream)?;
    }
}
