//! The simulated GPUs of one node. The NVML double compiles this file too, so that the two agree.

use std::ffi::{CStr, c_int};

const FIRST_BUS: c_int = 0xe0;

/// The integer in the environment variable `name`.
pub fn setting(name: &str, default: c_int) -> c_int {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name}={text} is not an integer"));
    std::env::var(name).map_or(default, parse)
}

pub fn count() -> c_int {
    setting("SIM_NDEV", 1)
}

/// Major and minor. NCCL flushes received device memory only below 9.0.
pub fn compute_capability() -> (c_int, c_int) {
    let both = setting("SIM_CC", 90);
    (both / 10, both % 10)
}

#[allow(dead_code, reason = "NVML has a version of its own")]
pub fn driver_version() -> c_int {
    setting("SIM_DRIVER", 13000)
}

pub fn bus(device: c_int) -> c_int {
    FIRST_BUS + device
}

/// The device at a PCI address such as `0000:e0:00.0`.
pub fn at_address(address: &CStr) -> Option<c_int> {
    let bus = c_int::from_str_radix(address.to_str().ok()?.split(':').nth(1)?, 16).ok()?;
    Some(bus - FIRST_BUS).filter(|device| (0..count()).contains(device))
}
