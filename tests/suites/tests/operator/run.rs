//! `braid run` and `braid env`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use braid_rig::nccl::{Job, Outcome};
use braid_rig::{build, process, wheel};
use braid_suites::gin::Route;

use crate::{Ran, Report, braid};

fn with_nccl(subcommand: &str, version: &str) -> Command {
    let mut braid = braid();
    braid.arg(subcommand).arg("--nccl").arg(wheel::libnccl(version).unwrap());
    braid
}

/// Stock NCCL under `braid run`, which alone switches the plugins on.
fn job(version: &str, flags: &[&str], steps: &str) -> Outcome {
    let job = Job::on("Braid", 2, 1).version(version).steps(steps);
    let job = job.envs([("BRAID_TRANSPORT", "tcp"), ("SIM_CONTEXTS", "1")]);
    let (driver, mut run) = (job.command().unwrap(), with_nccl("run", version));
    run.envs(driver.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let ran = Ran::of(run.args(flags).arg("--").arg(driver.get_program()).args(driver.get_args()));
    job.outcome(ran.code == 0, &(ran.out + &ran.errors)).passed().unwrap()
}

#[test]
fn stock_nccl_runs_on_braid_with_the_settings_for_its_release() {
    const GIN: &str = "init gin destroy";
    Route::Queues.assert_taken(&job("2.30.7", &[], GIN));
    Route::Proxy.assert_taken(&job("2.31.2", &["--gin", "proxy"], GIN));
    job("2.28.9", &[], "init allreduce destroy").assert_all_logged("via NET/Braid/");
}

#[test]
fn the_settings_follow_the_release_and_the_users_wishes() {
    let folder = format!("{}/", build::plugin_folder().canonicalize().unwrap().display());
    let one_sided = |command: &mut Command| {
        let lines = Ran::of(command.arg("--plain")).out.replace(&folder, "");
        let net = "NCCL_NET_PLUGIN=libnccl-net-braid.so\nNCCL_NET=Braid\n";
        let rest = lines.strip_prefix(net).and_then(|rest| rest.strip_suffix("NCCL_DEBUG=WARN\n"));
        rest.unwrap_or_else(|| panic!("{lines}"))
            .replace("NCCL_", "")
            .replace("libnccl-", "")
            .replace('\n', " ")
    };
    let env = |version| with_nccl("env", version);
    let rma = "RMA_PLUGIN=rma-braid.so ";
    assert_eq!(one_sided(&mut env("2.30.7")), format!("{rma}GIN_PLUGIN=gin-braid.so GIN_TYPE=4 "));
    assert_eq!(
        one_sided(env("2.30.7").env("NCCL_GIN_TYPE", "2")),
        format!("{rma}GIN_PLUGIN=none GIN_TYPE=2 ")
    );
    assert_eq!(one_sided(env("2.30.7").env("NCCL_GIN_TYPE", "3")), rma);
    assert_eq!(one_sided(env("2.30.7").args(["--gin", "nccl"])), rma);
    assert_eq!(one_sided(&mut env("2.30.4")), "GIN_PLUGIN=gin-braid.so GIN_TYPE=2 ");
    assert_eq!(one_sided(&mut env("2.29.7")) + &one_sided(env("2.30.7").arg("--net-only")), "");
    Ran::of(env("2.30.4").env("NCCL_GIN_TYPE", "4")).assert_says(&["leaves this job no GIN"]);
    let refused = Ran::of(env("2.30.4").args(["--gin", "queues"]));
    refused.assert_says(&["this is 2.30.4", "--gin proxy"]);
    assert_eq!((refused.code, refused.out.as_str()), (1, ""));
    let site = Ran::of(env("2.30.7").arg("--json").envs([("NCCL_NET", "IB"), ("NCCL_DEBUG", "INFO")]));
    site.assert_says(&["NCCL_NET=Braid replaces IB"]);
    assert!(site.json()["NCCL_NET"] == "Braid" && site.json().get("NCCL_DEBUG").is_none(), "{site:?}");
}

#[test]
fn a_script_can_eval_the_settings_from_an_awkward_folder_and_a_lone_command_refuses() {
    let (folder, nccl) = (tempfile::tempdir().unwrap(), wheel::libnccl(wheel::NCCL_VERSION).unwrap());
    let prefix = folder.path().join("it's $HOME");
    let in_shell = || {
        let mut shell = process::command("sh");
        let script = r#"s=$("$0" env --nccl "$1") && eval "$s" && exec "$0" doctor --nccl "$@""#;
        shell.env_remove("LD_LIBRARY_PATH").args(["-c", script]).arg(prefix.join("bin/braid")).arg(&nccl);
        shell
    };
    fs::create_dir_all(prefix.join("bin")).unwrap();
    process::output(Command::new("cp").arg(build::staged_command().unwrap()).arg(prefix.join("bin")))
        .unwrap();
    let alone = Ran::of(&mut in_shell());
    alone.assert_says(&["libnccl-net-braid.so is neither installed beside this command"]);
    assert_eq!(alone.code, 1);
    std::os::unix::fs::symlink(build::staged_plugins().unwrap(), prefix.join("lib")).unwrap();
    let report = Report::of(in_shell());
    for kind in ["net", "rma", "gin"] {
        assert_eq!(report.assert_silent_on(kind).0["backends"][kind]["name"], "Braid");
    }
}

#[test]
fn the_exit_status_is_the_jobs_and_open_mpi_is_told_every_variable() {
    let run = |words: &[&str]| {
        Ran::of(with_nccl("run", "2.30.7").env("BRAID_GIVE_UP_MS", "5").arg("--").args(words))
    };
    assert_eq!(run(&["sh", "-c", "exit 7"]).code, 7);
    assert_eq!(run(&["/nonexistent/job"]).code, 127);
    let folder = tempfile::tempdir().unwrap();
    let mpirun = folder.path().join("mpirun");
    fs::write(&mpirun, "#!/bin/sh\necho \"Open MPI $*\"\n").unwrap();
    fs::set_permissions(&mpirun, fs::Permissions::from_mode(0o755)).unwrap();
    run(&[mpirun.to_str().unwrap(), "job"])
        .assert_says(&["-x NCCL_NET_PLUGIN -x NCCL_NET", "-x BRAID_GIVE_UP_MS"]);
}
