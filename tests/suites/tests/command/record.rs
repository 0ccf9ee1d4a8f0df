//! `braid record` around jobs and launchers.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use braid_rig::{build, process};
use braid_suites::synthetic::Loop;

use crate::{Records, assert_has, braid, stock_nccl};

fn record(records: &Records, flags: &[&str]) -> Command {
    build::staged_plugin("profiler").unwrap();
    let mut braid = braid();
    braid.current_dir(records.beside("")).arg("record").args(flags).arg("--");
    braid
}

#[test]
fn stock_nccl_loads_the_profiler_and_only_the_new_job_is_summed_up() {
    let records = Records::of(&Loop::default());
    let job = stock_nccl::all_reduces(10).command().unwrap();
    let run = |flags: &[&str]| {
        let mut braid = record(&records, flags);
        braid.envs(job.get_envs().filter_map(|(name, value)| Some((name, value?))));
        process::output(braid.arg(job.get_program()).args(job.get_args())).unwrap()
    };
    assert_has(&run(&[]), &["== destroy ok", "40 collectives recorded", "healthy:", "braid-records/run-1"]);
    let report: serde_json::Value = serde_json::from_str(&run(&["--dir", "records", "--json"])).unwrap();
    assert!(report["collectives"] == 40 && report["why"]["verdict"] == "healthy", "{report:#}");
}

#[test]
fn the_exit_status_is_the_jobs_and_a_job_with_no_records_is_explained() {
    let records = Records::new();
    let cases: [(&[&str], _, _); 3] = [
        (&["sh", "-c", "exit 7"], 7, "left no records"),
        (&["sh", "-c", "kill -KILL $$"], 137, "left no records"),
        (&["./no-such-job"], 127, "could not start ./no-such-job"),
    ];
    for (job, code, said) in cases {
        let output = record(&records, &[]).args(job).output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert_has(&String::from_utf8_lossy(&output.stderr), &[said]);
    }
}

#[test]
fn a_signal_goes_on_to_the_job() {
    let records = Records::new();
    let script = "trap 'exit 5' TERM; echo ready; for _ in $(seq 600); do sleep 0.1; done";
    let mut braid = record(&records, &[]).args(["sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(braid.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    // SAFETY: the process is our child, and has not been waited for.
    unsafe { libc::kill(braid.id().cast_signed(), libc::SIGTERM) };
    assert_eq!(braid.wait().unwrap().code(), Some(5));
}

#[test]
fn open_mpi_is_told_to_pass_the_variables_on_and_other_launchers_are_left_alone() {
    let records = Records::new();
    let arguments = |version: &str, list: Option<&str>| {
        let fake = records.beside("mpirun");
        let script = format!(
            "#!/bin/sh\n[ $1 = --version ] && echo '{version}' || echo \"$* $OMPI_MCA_mca_base_env_list\""
        );
        // Written by a child: a file that this process held open for writing could be busy in another test's fork.
        process::output(Command::new("sh").args(["-c", "printf %s \"$1\" >\"$0\""]).arg(&fake).arg(script))
            .unwrap();
        fs::set_permissions(&fake, fs::Permissions::from_mode(0o755)).unwrap();
        let mut braid = record(&records, &[]);
        braid.envs(list.map(|list| ("OMPI_MCA_mca_base_env_list", list)));
        process::output(braid.arg(fake).args(["a", ":", "b"])).unwrap().trim().to_owned()
    };
    let (open_mpi, exports) = ("mpirun (Open MPI) 4.1.4", "-x NCCL_PROFILER_PLUGIN -x BRAID_DIR");
    assert_eq!(arguments(open_mpi, None), format!("{exports} a : {exports} b"));
    assert_eq!(arguments(open_mpi, Some("HOME")), "a : b HOME;NCCL_PROFILER_PLUGIN;BRAID_DIR");
    assert_eq!(arguments("HYDRA build details:", None), "a : b");
}
