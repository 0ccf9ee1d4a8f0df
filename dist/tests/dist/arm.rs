//! The aarch64 build, under qemu-user.

use std::path::Path;
use std::process::Command;

use braid_dist::Architecture;
use braid_rig::{packages, process};

use crate::{assert_is_braid, unpacked};

fn emulated(prefix: &Path) -> Command {
    packages::ensure(&["qemu-user", "libc6-arm64-cross"]).unwrap();
    let mut command = process::command("qemu-aarch64");
    command.args(["-L", "/usr/aarch64-linux-gnu"]).arg(prefix.join("bin/braid"));
    command.env("BRAID_TRANSPORT", "tcp").current_dir(prefix);
    command
}

#[test]
fn the_aarch64_command_runs() {
    assert_is_braid(&mut emulated(unpacked(Architecture::Aarch64).path()));
}
