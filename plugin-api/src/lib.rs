//! NCCL's plugin ABI.

pub mod sys;
