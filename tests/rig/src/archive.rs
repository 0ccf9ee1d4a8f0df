//! The distribution's packages, unpacked and never installed.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::process;

/// Package lists of our own, which need no root and are never stale or missing.
pub struct Archive {
    work: TempDir,
}

impl Archive {
    pub fn open() -> Result<Self> {
        let archive = Self { work: tempfile::tempdir()? };
        fs::create_dir_all(archive.work.path().join("lists/partial"))?;
        process::output(archive.apt("apt-get").arg("update"))?;
        Ok(archive)
    }

    /// What `apt-cache depends` prints.
    pub fn depends(&self, package: &str) -> Result<String> {
        process::output(self.apt("apt-cache").args(["depends", package]))
    }

    pub fn unpack(&self, packages: impl IntoIterator<Item = impl AsRef<OsStr>>, root: &Path) -> Result<()> {
        process::output(self.apt("apt-get").arg("download").args(packages))?;
        for entry in fs::read_dir(self.work.path())? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "deb") {
                process::output(Command::new("dpkg-deb").arg("--extract").arg(path).arg(root))?;
            }
        }
        Ok(())
    }

    fn apt(&self, program: &str) -> Command {
        let work = self.work.path();
        let mut command = Command::new(program);
        command.current_dir(work).env("LC_ALL", "C").args(["-qq", "-oAPT::Sandbox::User=root"]);
        command.arg(format!("-oDir::State::Lists={}/lists", work.display()));
        command.arg(format!("-oDir::Cache={}", work.display()));
        command
    }
}
