//! The aarch64 build, under qemu-user.

use std::path::Path;
use std::process::Command;

use braid_dist::Architecture;
use braid_rig::{packages, process};

use crate::{assert_is_braid, unpacked};

fn emulated(prefix: &Path) -> Command {
    packages::ensure(&["qemu-user", "libc6-arm64-cross", "libgcc-s1-arm64-cross"]).unwrap();
    let mut command = process::command("qemu-aarch64");
    command.args(["-L", "/usr/aarch64-linux-gnu"]).arg(prefix.join("bin/braid"));
    command.env("BRAID_TRANSPORT", "tcp").current_dir(prefix);
    command
}

#[test]
fn the_aarch64_command_runs() {
    assert_is_braid(&mut emulated(unpacked(Architecture::Aarch64).path()));
}

#[test]
fn the_aarch64_plugins_pass_braid_check() {
    let prefix = unpacked(Architecture::Aarch64);
    let tables = ["net-v12", "rma-v14", "gin-v13", "profiler-v6"];
    let mut check = emulated(prefix.path());
    check.args(["check", "braid", "--timeout=600", "--only", &tables.join(",")]);
    let output = check.env("BRAID_LEVEL", "all").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{report}{}", String::from_utf8_lossy(&output.stderr));
    let passed: Vec<_> =
        report.lines().filter_map(|line| Some(line.trim().strip_prefix("ok ")?.trim())).collect();
    for case in ["net-v12/data", "rma-v14/put", "gin-v13/put", "profiler-v6/foreign-handles"] {
        assert!(passed.contains(&case), "{case} did not pass:\n{report}");
    }
}
