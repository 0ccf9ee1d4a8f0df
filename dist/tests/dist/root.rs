//! A system of the test's own, made by debootstrap.

use std::path::{Path, PathBuf};
use std::process::Command;

use braid_rig::{build, cache, packages, process};
use tempfile::TempDir;

use crate::run;

/// The cached system, which must not be changed. It is this machine's release, so the rig's programs run in it.
pub fn base() -> PathBuf {
    assert_eq!(run(Command::new("id").arg("-u")).trim(), "0", "debootstrap and chroot need root");
    let release = run(Command::new("sh").args(["-c", r#". /etc/os-release && echo "$VERSION_CODENAME""#]));
    let made = cache::entry(&format!("debootstrap-{}", release.trim()), |folder| {
        packages::ensure(&["debootstrap"])?;
        process::announce(&format!("Making a small system with debootstrap in {}", folder.display()));
        // Its mounts end with it.
        let mut debootstrap = Command::new("unshare");
        debootstrap.args(["--mount", "debootstrap", "--variant=minbase", release.trim()]);
        process::output(debootstrap.arg(folder))?;
        let unused =
            "rm -rf usr/share/doc/* usr/share/locale/* var/cache/apt/archives/*.deb var/lib/apt/lists/*";
        process::output(Command::new("sh").args(["-c", unused]).current_dir(folder)).map(drop)
    });
    made.unwrap()
}

/// Where the driver, the doubles and NCCL are. No plugin of the checkout is in a folder that a job searches.
pub fn rig_folders() -> [PathBuf; 2] {
    [build::target_folder().join("rig"), cache::folder().unwrap()]
}

/// A copy of [`base`].
pub struct Root(TempDir);

impl Root {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        run(Command::new("cp").arg("-a").arg(base().join(".")).arg(folder.path()));
        Self(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Makes `unshare` run its further arguments inside.
    pub fn enter(&self, mut unshare: Command) -> Command {
        let script = r#"for f in /proc /sys /dev "$1" "$2"; do mkdir -p "$0$f"; mount --rbind "$f" "$0$f"; done
                        shift 2; exec chroot "$0" "$@""#;
        unshare.args(["--mount", "sh", "-ec", script]).arg(self.path()).args(rig_folders());
        unshare
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = self.enter(Command::new("unshare"));
        command.arg(program);
        command
    }
}
