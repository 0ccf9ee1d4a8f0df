//! Installed from the tarball, the deb and the rpm, Braid carries stock NCCL's all-reduce.

use std::process::Command;

use braid_dist::Architecture;

use crate::root::Root;
use crate::{
    ALL_REDUCE, StockNccl, assert_is_braid, checkout, native, run, search_path, unpacked, write_program,
};

const BY_NAME: [&str; 2] = ["NCCL_NET_PLUGIN=braid", "NCCL_NET=Braid"];

#[test]
fn the_tarball_carries_an_all_reduce_that_its_command_records() {
    let (prefix, nccl) = (unpacked(Architecture::X86_64), StockNccl::new(ALL_REDUCE));
    let (braid, records) = (prefix.path().join("bin/braid"), prefix.path().join("records"));
    let mut launcher = nccl.launcher("env");
    launcher.arg(search_path(prefix.path().join("lib"))).args(BY_NAME);
    nccl.run_under(launcher.arg(&braid).args(["record", "--dir"]).arg(&records).arg("--"));
    let report = run(Command::new(braid).arg("report").arg(records));
    assert!(report.contains("AllReduce"), "{report}");
}

#[test]
fn without_an_install_the_job_finds_no_braid() {
    let nccl = StockNccl::new(ALL_REDUCE);
    let output = nccl.launcher("env").args(BY_NAME).args(&nccl.words).output().unwrap();
    let log = String::from_utf8_lossy(&output.stdout);
    assert!(!output.status.success() && log.contains("Could not find: braid libnccl-net-braid.so"), "{log}");
}

#[test]
fn the_deb_carries_an_all_reduce_with_no_search_path() {
    let (root, nccl) = (Root::new(), StockNccl::new(ALL_REDUCE));
    std::fs::copy(&native().deb, root.path().join("braid.deb")).unwrap();
    run(root.command("dpkg").args(["--install", "/braid.deb"]));
    assert_is_braid(&mut root.command("braid"));
    nccl.run_under(root.enter(nccl.launcher("unshare")).arg("env").args(BY_NAME));
    run(root.command("dpkg").args(["--purge", "braid"]));
    assert!(!root.path().join("usr/lib/libnccl-net-braid.so").exists());
}

#[test]
fn the_rpm_carries_an_all_reduce() {
    let (root, nccl, rpm) = (Root::new(), StockNccl::new(ALL_REDUCE), &native().rpm);
    // This system's glibc is not in rpm's database, and it does not search lib64.
    run(Command::new("rpm").arg("--root").arg(root.path()).args(["--install", "--nodeps"]).arg(rpm));
    assert_is_braid(&mut root.command("braid"));
    nccl.run_under(
        root.enter(nccl.launcher("unshare")).arg("env").arg(search_path("/usr/lib64")).args(BY_NAME),
    );
}

#[test]
fn the_slurm_example_switches_braid_on() {
    let (prefix, nccl) = (unpacked(Architecture::X86_64), StockNccl::new(ALL_REDUCE));
    // Scripts play Slurm and torchrun. This srun skips their options, and runs the job.
    let bin = prefix.path().join("bin");
    write_program(&bin.join("scontrol"), "#!/bin/sh\necho localhost\n");
    write_program(&bin.join("srun"), "#!/bin/sh\nuntil [ -f \"$1\" ]; do shift || exit; done\nexec \"$@\"\n");
    let mut launcher = nccl.launcher("bash");
    launcher.env("PATH", format!("{}:/usr/bin:/bin", bin.display())).env("PREFIX", prefix.path());
    launcher.envs(["JOB_ID", "JOB_NUM_NODES", "JOB_NODELIST"].map(|name| (format!("SLURM_{name}"), "2")));
    launcher.current_dir(&prefix).arg(checkout("examples/slurm/job.sh"));
    nccl.run_under(&mut launcher);
    let report =
        run(Command::new(bin.join("braid")).args(["report", "braid-records/2"]).current_dir(&prefix));
    assert!(report.contains("AllReduce"), "{report}");
}
