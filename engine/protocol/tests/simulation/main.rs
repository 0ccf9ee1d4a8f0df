//! The protocol on a simulated network, in virtual time. A seed fixes a whole run.
//!
//! `SIMULATION_SEEDS=100000` runs more random seeds than the usual 1,000, and `SIMULATION_SEED=7` just that one.
#![allow(clippy::cast_possible_truncation, reason = "the simulation's numbers are small")]

mod application;
mod bonds;
mod copies;
mod failover;
mod memory;
mod network;
mod one_sided;
mod random;
mod run;
mod socket;
mod speed;
mod torment;
mod wire;
