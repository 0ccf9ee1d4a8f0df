//! Makes Braid's release packages: a tarball, a deb, an rpm and a wheel for each architecture.
//!
//! It writes to the target folder and the user's cache, and installs missing build tools.

pub mod audit;
mod compile;
mod pack;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result};
use braid_rig::{build, process};
pub use compile::Profile;

/// Braid's own.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The oldest glibc that the packages run on.
pub const GLIBC: [u32; 2] = [2, 28];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];

    /// As `uname -m` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    fn debian_name(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }

    fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.name())
    }
}

impl FromStr for Architecture {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|it| it.name() == name).ok_or("the choices are x86_64 and aarch64")
    }
}

/// The files of one architecture.
#[derive(Debug)]
pub struct Packages {
    pub tarball: PathBuf,
    pub deb: PathBuf,
    pub rpm: PathBuf,
    pub wheel: PathBuf,
}

impl Packages {
    pub fn files(&self) -> [&Path; 4] {
        [&self.tarball, &self.deb, &self.rpm, &self.wheel]
    }
}

/// The file name of one of [`build::PLUGINS`].
pub fn library_name(kind: &str) -> String {
    format!("libnccl-{kind}-braid.so")
}

/// Builds, audits and packs. The packages and their `SHA256SUMS` replace whatever `folder` held.
pub fn make(architectures: &[Architecture], profile: Profile, folder: &Path) -> Result<Vec<Packages>> {
    pack::ensure_tools()?;
    let built = compile::all(architectures, profile)?;
    // The folder changes only once everything has been made.
    let work = tempfile::tempdir_in(build::target_folder())?;
    let made = work.path().join("made");
    fs::create_dir(&made)?;
    let mut names = Vec::new();
    for (&architecture, built) in architectures.iter().zip(&built) {
        audit::command(&built.command, architecture)?;
        built.plugins.iter().try_for_each(|(kind, path)| audit::plugin(path, kind, architecture))?;
        names.push(pack::all(built, architecture, &work.path().join(architecture.name()), &made)?);
    }
    let files = names.iter().flat_map(Packages::files);
    let sums = process::output(Command::new("sha256sum").args(files).current_dir(&made))?;
    fs::write(made.join("SHA256SUMS"), sums)?;
    fs::create_dir_all(folder)?;
    fs::remove_dir_all(folder)?;
    fs::rename(&made, folder).with_context(|| format!("could not make {}", folder.display()))?;
    let placed = names.into_iter().map(|names| {
        let [tarball, deb, rpm, wheel] = names.files().map(|name| folder.join(name));
        Packages { tarball, deb, rpm, wheel }
    });
    Ok(placed.collect())
}

fn glibc(separator: char) -> String {
    format!("{}{separator}{}", GLIBC[0], GLIBC[1])
}
