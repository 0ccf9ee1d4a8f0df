//! Child processes that behave the same whatever the caller's shell exports.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Keeps NCCL's own traffic on loopback, and its RAS service from listening.
pub const BASE_ENVIRONMENT: [(&str, &str); 2] = [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_RAS_ENABLE", "0")];

/// A command with [`BASE_ENVIRONMENT`], and with no inherited setting of NCCL, Braid or the CUDA double.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    remove_inherited(&mut command, &["NCCL_", "BRAID_", "SIM_"]);
    command.envs(BASE_ENVIRONMENT);
    command
}

/// Keeps from `command` the inherited variables that start with one of `prefixes`.
pub fn remove_inherited(command: &mut Command, prefixes: &[&str]) {
    for (name, _) in std::env::vars_os() {
        if prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            command.env_remove(name);
        }
    }
}

/// Runs `command` on the caller's terminal, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("could not start `{}`", describe(command)))?;
    ensure!(status.success(), "`{}` failed ({status})", describe(command));
    Ok(())
}

/// Runs `command` and gives its standard output. If it fails, the error holds its standard error.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("could not start `{}`", describe(command)))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{}` failed ({})\n{errors}", describe(command), output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Whether `command` starts and succeeds. Its output is dropped.
pub fn succeeds(command: &mut Command) -> bool {
    output(command).is_ok()
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Tells the user what is about to happen. Unlike `eprintln!`, the test harness does not hold it back.
pub fn announce(message: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{message}");
}
