//! The wheel, and pip's build from a git URL.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use braid_dist::Profile;
use braid_rig::{build, packages, process, wheel};
use tempfile::TempDir;

use crate::{ALL_REDUCE, StockNccl, assert_is_braid, native, run};

/// A virtual environment that has NVIDIA's wheel.
struct Environment(TempDir);

impl Environment {
    fn with(requirement: impl AsRef<OsStr>) -> Self {
        let nvidia = wheel::libnccl(wheel::NCCL_VERSION).unwrap();
        if !process::succeeds(Command::new("python3").args(["-c", "import ensurepip"])) {
            packages::ensure(&["python3-venv"]).unwrap();
        }
        let this = Self(tempfile::tempdir().unwrap());
        run(Command::new("python3").args(["-m", "venv"]).arg(this.0.path()));
        let site = this.python("import site; print(site.getsitepackages()[0], end='')");
        let nvidia = nvidia.ancestors().nth(4).unwrap().to_str().unwrap();
        std::fs::write(format!("{site}/nvidia.pth"), nvidia).unwrap();
        let mut pip = Command::new(this.program("pip"));
        pip.envs(Profile::Quick.variables().iter().copied()).current_dir("/");
        pip.env("CARGO_TARGET_DIR", build::target_folder().join("rig/from-git"));
        run(pip.args(["install", "--no-index", "--no-cache-dir"]).arg(requirement));
        this
    }

    fn program(&self, name: &str) -> PathBuf {
        self.0.path().join("bin").join(name)
    }

    #[track_caller]
    fn python(&self, code: &str) -> String {
        run(process::command(self.program("python")).args(["-c", code]).current_dir("/"))
    }

    /// Runs the job in a process that has made this call.
    #[track_caller]
    fn carry(&self, call: &str, steps: &str) -> braid_rig::nccl::Outcome {
        let nccl = StockNccl::new(steps);
        let code =
            format!("import braid_nccl, os, sys; braid_nccl.{call}; os.execv(sys.argv[1], sys.argv[1:])");
        let mut python = nccl.launcher(self.program("python"));
        nccl.run_under(python.env("BRAID_DIR", self.0.path().join("records")).args(["-c", &code]))
    }
}

#[test]
fn one_call_of_the_wheel_switches_the_plugins_on() {
    let environment = Environment::with(&native().wheel);
    let listed = run(Command::new(environment.program("pip")).arg("freeze"));
    assert!(listed.contains("nvidia-nccl-cu13==") && listed.contains("braid"), "{listed}");
    assert_is_braid(&mut Command::new(environment.program("braid")));
    let outcome = environment.carry("enable()", "init allreduce window put unwindow destroy");
    outcome.assert_all_logged("RMA/Plugin: Assigned plugin Braid");

    environment
        .carry("enable(gin=True, profiler=True)", "init allreduce gin destroy")
        .assert_all_logged("GIN queues on");
    let report = run(Command::new(environment.program("braid"))
        .arg("report")
        .arg(environment.0.path().join("records")));
    assert!(report.contains("AllReduce"), "{report}");

    environment.python(include_str!("enable.py"));
}

#[test]
fn pip_builds_braid_from_a_git_url() {
    packages::ensure_programs(&[("git", "git")]).unwrap();
    // A repository of the files as they are now, whether or not they have been committed.
    let repository = tempfile::tempdir().unwrap();
    let git = |words: &[&str]| {
        let mut git = Command::new("git");
        git.arg("--git-dir").arg(repository.path()).current_dir(build::workspace());
        run(git.args(["-c", "user.name=test", "-c", "user.email=test@localhost"]).args(words));
    };
    git(&["init", "--bare"]);
    git(&["--work-tree=.", "add", "--all"]);
    git(&["--work-tree=.", "commit", "--no-gpg-sign", "--message=Braid"]);
    let environment = Environment::with(format!("git+file://{}", repository.path().display()));
    assert_is_braid(&mut Command::new(environment.program("braid")));
    environment.carry("enable()", ALL_REDUCE);
}
