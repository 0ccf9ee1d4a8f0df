//! Counts instructions under callgrind: only inside [`call`], and with a file for each [`end_part`].

use std::collections::BTreeMap;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use braid_rig::lab::Guest;
use braid_rig::{build, packages};

/// The parts of one run.
pub struct Counts {
    pub folder: PathBuf,
}

impl Counts {
    /// Makes an empty folder for a run.
    pub fn prepare(group: &str) -> Result<Self> {
        packages::ensure_programs(&[("valgrind", "valgrind")])?;
        let folder = build::target_folder().join("bench").join(group);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        Ok(Self { folder })
    }

    /// The words to put before a program.
    pub fn callgrind(&self) -> Vec<String> {
        let words = "valgrind --quiet --tool=callgrind --vgdb=no --fair-sched=yes --compress-strings=no --compress-pos=no \
                     --collect-atstart=no --toggle-collect=callgrind_counted --dump-after=callgrind_end_part";
        let output = format!("--callgrind-out-file={}", self.folder.join("part").display());
        words.split(' ').map(String::from).chain([output]).collect()
    }

    /// Runs this executable with `arguments` under callgrind, in the lab guest.
    pub fn take(group: &str, arguments: &[String]) -> Result<Self> {
        let counts = Self::prepare(group)?;
        let words = counts.callgrind();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).arg(env::current_exe()?).args(arguments).env("BRAID_TRANSPORT", "rdma");
        print!("{}", Guest::new().timeout(Duration::from_secs(1800)).share(&counts.folder).output(&command)?);
        Ok(counts)
    }

    /// A part's instructions in `library`, and those in the other libraries. This program's own are left out.
    pub fn of(&self, part: usize, library: &Path) -> Result<[u64; 2]> {
        let mut by_file = read_part(&self.folder, part)?;
        by_file.remove(&env::current_exe()?);
        let own = by_file.remove(&fs::canonicalize(library)?).unwrap_or(0);
        ensure!(own > 0, "callgrind counted nothing in {}", library.display());
        Ok([own, by_file.values().sum()])
    }
}

/// Runs `call`, with counting on for this thread if it is `counted`.
pub fn call<T>(counted: bool, mut call: impl FnMut() -> T) -> T {
    if !counted {
        return call();
    }
    let mut result = None;
    callgrind_counted(&mut || result = Some(call()));
    result.expect("the call ran")
}

#[unsafe(no_mangle)]
#[inline(never)]
fn callgrind_counted(call: &mut dyn FnMut()) {
    call();
    // Not a tail call, which would leave this function first.
    black_box(());
}

/// Writes out what was counted since the last part.
pub fn end_part() {
    callgrind_end_part();
}

#[unsafe(no_mangle)]
#[inline(never)]
fn callgrind_end_part() {
    // Keeps this from being dropped, or merged with another empty function.
    black_box("end of a part");
}

/// The instructions of a part, counted from 0, by the file that holds their code.
fn read_part(folder: &Path, part: usize) -> Result<BTreeMap<PathBuf, u64>> {
    let path = folder.join(format!("part.{}", part + 1));
    let profile =
        fs::read_to_string(&path).with_context(|| format!("callgrind wrote no {}", path.display()))?;
    fs::write(&path, without_open_calls(&profile))?;
    parse(&profile)
}

/// A call that began in an earlier part is listed as made 0 times, and `callgrind_annotate` then charges
/// all that is under it to the caller.
fn without_open_calls(profile: &str) -> String {
    let mut follows_open_call = false;
    let keep = |line: &&str| {
        let is_open_call = line.starts_with("calls=0 ");
        !std::mem::replace(&mut follows_open_call, is_open_call) && !is_open_call
    };
    profile.split_inclusive('\n').filter(keep).collect()
}

fn parse(profile: &str) -> Result<BTreeMap<PathBuf, u64>> {
    let mut totals = BTreeMap::new();
    let mut object = "";
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        if let Some(name) = line.strip_prefix("ob=") {
            object = name;
        } else if line.starts_with("calls=") {
            // The next line is the callee's cost, which is also listed under the callee.
            lines.next();
        } else if line.starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first)) {
            let cost = line.split(' ').nth(1).map_or(Ok(0), str::parse::<u64>)?;
            *totals.entry(object.into()).or_default() += cost;
        }
    }
    Ok(totals)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_charged_once_and_to_the_callees_file() {
        let profile = "summary: 130\nob=/a.so\nfn=f\n0 10\ncob=/b.so\ncfn=g\ncalls=2 0\n0 100\n+1 20\n\n\
                       ob=/b.so\nfn=g\n0 100\ntotals: 130\n";
        assert_eq!(parse(profile).unwrap(), BTreeMap::from([("/a.so".into(), 30), ("/b.so".into(), 100)]));
    }
}
