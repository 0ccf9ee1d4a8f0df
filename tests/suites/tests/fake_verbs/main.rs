//! Braid's net plugin on the fake verbs library, beside NCCL's built-in transport. No real NIC takes part.

mod addressing;
mod device_list;
mod failures;
mod fairness;
mod job;
mod memory;
mod queue_pairs;
mod rank;
mod start_up;
mod variables;
