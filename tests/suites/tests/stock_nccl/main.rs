//! NCCL's own binary, on the CUDA double.

mod abi;
mod rig;
