//! The release packages, as those who install them see them. Nothing is installed on this system itself.

mod arm;
mod hardware;
mod images;
mod installs;
mod linkage;
mod python;
mod root;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use braid_dist::{Architecture, Packages, Profile};
use braid_rig::nccl::{self, Job, Outcome};
use braid_rig::{build, process};
use tempfile::TempDir;

const ALL_REDUCE: &str = "init allreduce destroy";

fn packages(architecture: Architecture) -> &'static Packages {
    static MADE: LazyLock<Vec<Packages>> = LazyLock::new(|| {
        let folder = build::target_folder().join("rig/dist");

        braid_dist::make(&Architecture::ALL, Profile::Quick, &folder).unwrap()
    });
    &MADE[Architecture::ALL.iter().position(|it| *it == architecture).unwrap()]
}

fn native() -> &'static Packages {
    packages(Architecture::X86_64)
}

/// A folder with the tarball's `bin` and `lib`.
fn unpacked(architecture: Architecture) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut tar = Command::new("tar");
    run(tar.arg("-xf").arg(&packages(architecture).tarball).arg("--strip-components=1").current_dir(&folder));
    folder
}

fn checkout(path: &str) -> PathBuf {
    build::workspace().join(path)
}

#[track_caller]
fn run(command: &mut Command) -> String {
    process::output(command).unwrap()
}

#[track_caller]
fn assert_is_braid(command: &mut Command) {
    assert_eq!(run(command.arg("--version")).trim(), format!("braid {}", braid_dist::VERSION));
}

fn write_program(path: &Path, text: &str) {
    std::fs::write(path, text).unwrap();
    run(Command::new("chmod").arg("+x").arg(path));
}

/// Two nodes of stock NCCL that must use Braid, and are told nothing of where it is.
struct StockNccl {
    job: Job,
    /// The driver and its arguments.
    words: Vec<OsString>,
    /// They leave the checkout's own plugins off the search path.
    variables: Vec<(OsString, OsString)>,
}

impl StockNccl {
    fn new(steps: &str) -> Self {
        let job = Job::on("Braid", 2, 1).steps(steps).env("BRAID_TRANSPORT", "tcp");
        let mut command = job.command().unwrap();
        command.env("LD_LIBRARY_PATH", nccl::doubles().unwrap());
        let words = [command.get_program()].into_iter().chain(command.get_args()).map(Into::into).collect();
        let variables = command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into())));
        Self { job, words, variables: variables.collect() }
    }

    /// `program` with the job's variables, outside the checkout.
    fn launcher(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = process::command(program);
        command.envs(self.variables.clone()).current_dir("/");
        command
    }

    /// Has `launcher` start the job, and panics unless every byte came right through Braid.
    #[track_caller]
    fn run_under(&self, launcher: &mut Command) -> Outcome {
        let output = launcher.args(&self.words).output().unwrap();
        let text = [output.stdout, output.stderr].concat();
        let outcome = self.job.outcome(output.status.success(), &String::from_utf8_lossy(&text));
        let outcome = outcome.passed().unwrap();
        outcome.assert_all_logged("via NET/Braid/");
        outcome
    }
}

/// The search path of a job with Braid's libraries in `folder`.
fn search_path(folder: impl AsRef<Path>) -> String {
    format!("LD_LIBRARY_PATH={}:{}", folder.as_ref().display(), nccl::doubles().unwrap().display())
}
