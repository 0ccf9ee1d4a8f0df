//! The suites are the test binaries under `tests/`. `docs/testing.md` says what each rig shows.
//!
//! This library is what they share: child processes with their own environment, and checked traffic.

mod channel;
mod child;

pub use braid_host::traffic;
pub use channel::Channel;
pub use child::{Body, Child, Process};
