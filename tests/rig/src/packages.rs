//! System packages, by their Debian names.

use std::process::Command;

use anyhow::{Result, bail};

use crate::{cache, handover, process};

/// Installs those of `packages` that are missing, and says so first.
///
/// Without `dpkg` nothing can be checked or installed, so it lists the packages and lets the caller try.
pub fn ensure(packages: &[&str]) -> Result<()> {
    if handover::is_handed_over() {
        return Ok(());
    }
    if !has_program("dpkg-query") {
        process::announce(&format!("This needs your system's equivalents of: {}", packages.join(" ")));
        return Ok(());
    }
    let _lock = cache::lock(&cache::folder()?.join("packages.lock"))?;
    install(&packages.iter().copied().filter(|package| !is_installed(package)).collect::<Vec<_>>())
}

/// Installs the package of each `(program, package)` whose program is not on the path.
pub fn ensure_programs(programs: &[(&str, &str)]) -> Result<()> {
    let _lock = cache::lock(&cache::folder()?.join("packages.lock"))?;
    let missing = programs.iter().filter(|(program, _)| !has_program(program));
    install(&missing.map(|&(_, package)| package).collect::<Vec<_>>())
}

fn install(missing: &[&str]) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    if !has_program("apt-get") {
        bail!("install your system's equivalents of these Debian packages: {list}");
    }
    // SAFETY: `geteuid` has no preconditions.
    let is_root = unsafe { libc::geteuid() } == 0;
    if !is_root && !has_program("sudo") {
        bail!("there is no sudo, so run this as root: apt-get install {list}");
    }
    process::announce(&format!("Installing with {}apt-get: {list}", if is_root { "" } else { "sudo " }));
    let apt_get = || {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]);
        command
    };
    process::output(apt_get().arg("update"))?;
    process::output(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(missing)).map(drop)
}

fn is_installed(package: &str) -> bool {
    process::output(Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]))
        .is_ok_and(|status| status.starts_with("installed"))
}

fn has_program(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(name).is_file())
}
