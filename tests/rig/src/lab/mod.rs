//! The lab: a QEMU guest with a real kernel RDMA stack (Soft-RoCE), bonding and netem.
//!
//! [`Guest`] runs a command of the host in it, as root. That command then builds a [`network`], shapes it
//! and breaks it. The guest has no outside network, and is emulated in software so that it runs anywhere.

mod guest;
mod kernel;
pub mod network;

use std::ffi::OsString;
use std::process::Command;

pub use guest::{Guest, Outcome, is_inside};

/// `PATH` with the folders that hold `ip`, `tc` and `modprobe`, which only root has by default.
fn system_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

fn system_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", system_path()).env("LC_ALL", "C");
    command
}
