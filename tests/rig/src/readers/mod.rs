//! Other projects' programs that read what the `braid` command writes.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::archive::Archive;
use crate::{cache, packages, process};

pub mod perfetto;

/// Fails with `promtool`'s objections to the Prometheus text in `metrics`, including those of its linter.
pub fn promtool(metrics: &Path) -> Result<()> {
    // Installing the package would start a Prometheus server.
    let folder = cache::entry("promtool", |folder| {
        process::announce(&format!("Fetching promtool with apt-get into {}", cache::folder()?.display()));
        let (archive, root) = (Archive::open()?, tempfile::tempdir_in(folder)?);
        archive.unpack(["promtool"], root.path()).or_else(|_| archive.unpack(["prometheus"], root.path()))?;
        Ok(fs::rename(root.path().join("usr/bin/promtool"), folder.join("promtool"))?)
    })?;
    let mut promtool = Command::new(folder.join("promtool"));
    let output = promtool.args(["check", "metrics"]).stdin(File::open(metrics)?).output()?;
    ensure!(output.status.success(), "promtool objects:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// Opens the local file `page` in headless Chromium, and gives the document once it has loaded.
pub fn chromium(page: &Path) -> Result<String> {
    packages::ensure_programs(&[("chromium", "chromium")])?;
    let profile = tempfile::tempdir()?;
    let mut chromium = Command::new("chromium");
    chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
    chromium.args(["--disable-background-networking", "--disable-component-update"]);
    chromium.args(["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"]);
    // SAFETY: `geteuid` has no preconditions.
    if unsafe { libc::geteuid() } == 0 {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    process::output(chromium.args(["--window-size=1200,900", "--dump-dom"]).arg(page))
}
