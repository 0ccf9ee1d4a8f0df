//! Real libibverbs and the kernel's Soft-RoCE, in the lab guest. A test is one boot, so each covers much.

mod braid;
mod paths;
mod rig;
