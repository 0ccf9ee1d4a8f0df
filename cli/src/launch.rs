//! Runs a job with some variables set on every rank, whatever launches them.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// Open MPI refuses `-x` if this is set.
const OPEN_MPI_LIST: &str = "OMPI_MCA_mca_base_env_list";
/// As in a shell.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Braid's plugin of this kind, if it is staged or installed with this program.
pub fn own_plugin(kind: &str) -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    let (prefix, name) = (program.parent()?.parent()?, format!("libnccl-{kind}-braid.so"));
    ["lib", "lib64"].map(|folder| prefix.join(folder).join(&name)).into_iter().find(|path| path.is_file())
}

/// `program`, with `variables` set. Open MPI passes on only those that are named to it, so they are.
pub fn command(program: &OsStr, arguments: &[OsString], variables: &[(&str, OsString)]) -> Command {
    let mut command = Command::new(program);
    command.envs(variables.iter().cloned());
    let names = variables.iter().map(|variable| variable.0);
    if let Ok(list) = env::var(OPEN_MPI_LIST) {
        let delimiter = env::var(format!("{OPEN_MPI_LIST}_delimiter")).unwrap_or(";".into());
        let all: Vec<_> = Some(list.as_str()).into_iter().chain(names).filter(|it| !it.is_empty()).collect();
        command.env(OPEN_MPI_LIST, all.join(&delimiter)).args(arguments);
    } else if is_open_mpi(program) && !arguments.iter().any(|it| it == "mca_base_env_list") {
        // Each of the programs between colons has variables of its own.
        let exports: Vec<_> = names.flat_map(|name| ["-x", name]).collect();
        for (at, part) in arguments.split(|argument| argument == ":").enumerate() {
            command.args((at > 0).then_some(":")).args(&exports).args(part);
        }
    } else {
        command.args(arguments);
    }
    command
}

fn is_open_mpi(program: &OsStr) -> bool {
    let name = Path::new(program).file_stem().unwrap_or_default();
    let version = || Command::new(program).arg("--version").stdin(Stdio::null()).output();
    ["mpirun", "mpiexec", "orterun"].iter().any(|launcher| name == *launcher)
        && version().is_ok_and(|output| {
            let text = String::from_utf8_lossy(&output.stdout);
            text.contains("Open MPI") || text.contains("OpenRTE")
        })
}

pub enum Ending {
    /// The job's exit code, or 128 plus its signal.
    Ran(u8),
    /// The reason has been printed.
    NeverStarted(u8),
}

/// Runs the job to its end. Signals go on to it, and do not end this process meanwhile.
pub fn supervise(mut command: Command) -> Result<Ending> {
    let passed_on = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    // A signal that is ignored, as under nohup, must stay so for the job.
    let ignored = ignored_signals();
    let watched = passed_on.into_iter().filter(|signal| ignored >> (signal - 1) & 1 == 0);
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(watched.chain([SIGCHLD]))?;
    let mut job = match command.spawn() {
        Ok(job) => job,
        Err(error) => {
            eprintln!("error: could not start {}: {error}", command.get_program().display());
            let is_missing = error.kind() == ErrorKind::NotFound;
            return Ok(Ending::NeverStarted(if is_missing { NOT_FOUND } else { CANNOT_RUN }));
        }
    };
    loop {
        if let Some(status) = job.try_wait()? {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok(Ending::Ran(code.and_then(|code| code.try_into().ok()).unwrap_or(1)));
        }
        // What the terminal sent has reached the job too, and a second Ctrl-C makes launchers give up tidying.
        for sent in signals.wait().filter(|signal| signal.si_code <= 0 && signal.si_signo != SIGCHLD) {
            if let Some(signal) = Signal::from_named_raw(sent.si_signo) {
                let _ = kill_process(Pid::from_child(&job), signal);
            }
        }
    }
}

/// A bit for each, from signal 1 up.
fn ignored_signals() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
}

/// `word` as a shell reads it back.
pub fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-+".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
