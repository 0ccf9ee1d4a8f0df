//! A `libcuda.so.1` on host memory, on which stock NCCL runs without a GPU.
//!
//! Touching a "device" address crashes, as it does beside a real GPU, unless `SIM_DEVICE_READABLE=1`.
//! Streams are threads, and NCCL's kernels are played by [`kernel`]. A plugin's calls must keep to
//! [`rules`]. x86-64 only.
#![allow(
    non_snake_case,
    clippy::cast_possible_truncation,
    clippy::missing_safety_doc,
    reason = "these are CUDA's calls, with its integer types and under its contract"
)]

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

use parking_lot::Mutex;

mod api;
mod context;
mod controls;
mod counts;
mod gpus;
mod kernel;
mod memory;
mod redirect;
mod rules;
mod stream;

static CALLS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Notes something for [`simReport`].
fn record(call: impl Into<String>) {
    CALLS.lock().insert(call.into());
}

/// The call that `SIM_STALL` names never returns, like one behind a `cudaFree` that waits for a kernel.
fn first_call(name: &str) {
    record(name);
    if std::env::var("SIM_STALL").is_ok_and(|stalled| stalled == name) {
        std::thread::sleep(Duration::MAX);
    }
}

/// Waits politely: there may be few cores, and NCCL's proxy threads spin too.
fn wait_until(mut done: impl FnMut() -> bool) {
    let mut tries = 0_u64;
    while !done() {
        tries += 1;
        match tries {
            ..20 => std::thread::yield_now(),
            20..200 => std::thread::sleep(Duration::from_micros(50)),
            _ => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// The address at which the CPU can reach "device" memory. Any other address comes back unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn simHost(address: *const c_void) -> *mut c_void {
    memory::host(address as usize)
}

/// Opens a stock `libnccl.so.2` and points its CUDA runtime at the double, in memory only. Null on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simLoadNccl(path: *const c_char) -> *mut c_void {
    // A stream's thread that panics would otherwise leave the rank waiting for ever.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("CUDA double: {panic}");
        std::process::abort();
    }));
    // SAFETY: the caller passes a C string.
    redirect::load(unsafe { CStr::from_ptr(path) }).unwrap_or_else(|error| {
        eprintln!("CUDA double: {error:#}");
        std::ptr::null_mut()
    })
}

/// Prints which calls were made, and how often plugins made each.
#[unsafe(no_mangle)]
pub extern "C" fn simReport() {
    println!("CUDA calls: {}", Vec::from_iter(CALLS.lock().iter().cloned()).join(" "));
    println!("CUDA counts: {}", counts::all());
}
