//! Runs a closure in a child process, with a deadline.
//!
//! The child is a fork, since a program under qemu-user cannot start itself again.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, waitpid};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How much of a child's output is kept, from its end.
const OUTPUT_BYTES: u64 = 256 << 10;
/// Names the folder, removed after the case, in which a plugin may leave files.
const SCRATCH: &str = "BRAID_DIR";

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

pub struct Ended<T> {
    /// What the closure gave, or how the process ended instead.
    pub answer: Result<T, String>,
    pub output: String,
}

/// The caller must have one thread.
pub fn run<T: Serialize + DeserializeOwned>(limit: Duration, body: impl FnOnce() -> T) -> Result<Ended<T>> {
    let scratch = tempfile::tempdir().context("could not make a temporary folder; set TMPDIR")?;
    let (mut answer, mut output) = (tempfile::tempfile()?, tempfile::tempfile()?);
    // SAFETY: this process has one thread, so the child inherits no lock that is held.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(io::Error::last_os_error()).context("could not start a process for the case");
    }
    let Some(child) = Pid::from_raw(forked) else { be_child(&answer, &output, scratch.path(), body) };
    let status = wait(child, limit)?;
    answer.rewind()?;
    let answer: Option<T> = serde_json::from_reader(io::BufReader::new(answer)).ok();
    let when = if answer.is_some() { " while exiting, after the case had ended" } else { "" };
    let answer = match status.map(|status| (status.terminating_signal(), status.exit_status())) {
        None => Err(format!("it hung{when}: the process was stopped after {limit:?}")),
        Some((Some(signal), _)) => Err(format!("it crashed{when}: {}", describe(signal))),
        Some((_, code)) => answer
            .filter(|_| code == Some(0))
            .ok_or_else(|| format!("it ended the process with code {}{when}", code.unwrap_or(0))),
    };
    output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(OUTPUT_BYTES)))?;
    let mut bytes = Vec::new();
    output.take(OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(Ended { answer, output: String::from_utf8_lossy(&bytes).into_owned() })
}

fn be_child<T: Serialize>(answer: &File, output: &File, scratch: &Path, body: impl FnOnce() -> T) -> ! {
    // SAFETY: the descriptors are open, and no other thread reads the environment.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        libc::dup2(output.as_raw_fd(), libc::STDOUT_FILENO);
        libc::dup2(output.as_raw_fd(), libc::STDERR_FILENO);
        // What the plugin prints just before a crash must not stay in a buffer.
        libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IONBF, 0);
        // Records of events that never happened must not join those of a job.
        env::set_var(SCRATCH, scratch);
    }
    braid_host::log::echo(true);
    let written = catch_unwind(AssertUnwindSafe(|| serde_json::to_writer(answer, &body()).is_ok()));
    // This runs the plugin's destructors, as the end of a job does.
    process::exit(if matches!(written, Ok(true)) { 0 } else { 101 })
}

/// In a child, makes relative paths lead into a folder that is removed afterwards.
pub fn enter_scratch() -> Result<()> {
    Ok(env::set_current_dir(env::var_os(SCRATCH).context("this is no child")?)?)
}

/// `None` if the child had to be killed.
fn wait(child: Pid, limit: Duration) -> Result<Option<WaitStatus>> {
    let start = Instant::now();
    while start.elapsed() < limit {
        if let Some((_, status)) = waitpid(Some(child), WaitOptions::NOHANG)? {
            return Ok(Some(status));
        }
        thread::sleep(Duration::from_millis(2));
    }
    kill_process(child, Signal::KILL)?;
    waitpid(Some(child), WaitOptions::empty())?;
    Ok(None)
}

fn describe(signal: i32) -> String {
    // SAFETY: `strsignal` takes any number, and its string lasts until this thread's next call.
    format!("{} (signal {signal})", unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy())
}
