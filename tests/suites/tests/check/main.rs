//! `braid check`, and the way from an empty crate to a plugin that passes it.

mod faulty;
mod input;
mod sound;
mod vendor;

use std::ffi::OsStr;
use std::process::Command;

use braid_rig::{build, nccl, process, wheel};
use serde_json::Value;

/// The command on a host with neither NCCL nor a CUDA driver.
fn check(library: impl AsRef<OsStr>) -> Command {
    with(library, "/absent/libnccl.so.2", "/absent/libcuda.so.1")
}

/// The command with NVIDIA's NCCL and the CUDA double.
fn check_fully(library: impl AsRef<OsStr>) -> Command {
    with(library, wheel::libnccl(wheel::NCCL_VERSION).unwrap(), nccl::doubles().unwrap().join("libcuda.so.1"))
}

fn with(library: impl AsRef<OsStr>, nccl: impl AsRef<OsStr>, cuda: impl AsRef<OsStr>) -> Command {
    let mut command = process::command(build::staged_command().unwrap());
    command
        .env_remove("LD_LIBRARY_PATH")
        .arg("check")
        .arg(library)
        .arg("--nccl")
        .arg(nccl)
        .arg("--cuda")
        .arg(cuda);
    command
}

/// The cases of a JSON report.
struct Report(Vec<Value>);

impl Report {
    /// Runs the command, and holds its exit code against its report.
    fn of(command: &mut Command) -> Self {
        let output = command.arg("--json").output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let is_success = report["failed"] == 0 && report["passed"] != 0;
        assert_eq!(output.status.code(), Some(i32::from(!is_success)), "{report:#}");
        let tables = report["tables"].as_array().unwrap();
        Self(tables.iter().flat_map(|table| table["cases"].as_array().unwrap().clone()).collect())
    }

    fn named(&self, verdict: &str) -> Vec<&str> {
        let cases = self.0.iter().filter(|case| case["verdict"] == verdict);
        cases.map(|case| case["case"].as_str().unwrap()).collect()
    }

    fn detail(&self, name: &str) -> &str {
        self.0.iter().find(|case| case["case"] == name).and_then(|case| case["detail"].as_str()).unwrap_or("")
    }

    /// Exactly these cases failed and were skipped, so all the others passed.
    #[track_caller]
    fn assert(&self, failed: &[&str], skipped: &[&str]) {
        let others: Vec<_> = self.0.iter().filter(|case| case["verdict"] != "passed").collect();
        assert!(self.named("failed") == failed && self.named("skipped") == skipped, "{others:#?}");
    }
}
