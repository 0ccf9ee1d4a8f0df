//! The time and the memory that the command takes on a large job.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_rig::build;
use braid_suites::synthetic::{Loop, MILLISECOND};
use serde_json::{Value, json};

pub const ROWS: [&str; 2] = ["why", "report"];

const LATE: u32 = 700;
const MOST_TIME: Duration = Duration::from_secs(10);
const MOST_MIB: i64 = 1024;

pub fn run(rows: &[&str]) -> Result<()> {
    let (braid, directory) = (build::staged_command()?, tempfile::tempdir_in(build::target_folder())?);
    let late = Some((LATE, 20 * MILLISECOND));
    Loop { ranks: 1024, operations: 10_000, late, skew: MILLISECOND, ..Loop::default() }
        .write(directory.path())?;
    println!("{:8} {:>8} {:>8} {:>10}", "", "elapsed", "CPU", "resident");
    for row in rows {
        let start = Instant::now();
        let (answer, usage) = measure(Command::new(&braid).arg(row).arg(directory.path()).arg("--json"))?;
        let (elapsed, mib) = (start.elapsed(), usage.ru_maxrss >> 10);
        let why = answer.get("why").unwrap_or(&answer);
        ensure!(
            why["verdict"] == "straggler" && why["ranks"] == json!([LATE]),
            "the verdict is wrong: {why:#}"
        );
        let cpu: f64 = [usage.ru_utime, usage.ru_stime]
            .iter()
            .map(|it| it.tv_sec as f64 + it.tv_usec as f64 / 1e6)
            .sum();
        let target = if elapsed < MOST_TIME && mib < MOST_MIB { "within" } else { "MISSES" };
        println!("{row:8} {:6.2} s {cpu:6.2} s {mib:6} MiB   {target} 10 s and 1 GiB", elapsed.as_secs_f64());
    }
    Ok(())
}

/// What `command` printed, and what it alone used.
fn measure(command: &mut Command) -> Result<(Value, libc::rusage)> {
    let (mut child, mut text) = (command.stdout(Stdio::piped()).spawn()?, String::new());
    child.stdout.take().context("it has a pipe")?.read_to_string(&mut text)?;
    let (pid, mut status) = (child.id().cast_signed(), 0);
    // SAFETY: zero is a valid `rusage`, both pointers are valid, and nothing else waits for this child.
    let (waited, usage) = unsafe {
        let mut usage = std::mem::zeroed();
        (libc::wait4(pid, &mut status, 0, &mut usage), usage)
    };
    ensure!(waited == pid && status == 0, "braid failed with the wait status {status}");
    Ok((serde_json::from_str(&text)?, usage))
}
