//! Exact costs, for the benchmarks and for the tests that keep them from growing.

pub mod callgrind;
pub mod nic;
pub mod work;
