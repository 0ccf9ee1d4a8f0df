//! Puts built files into each kind of package.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use braid_rig::{build, packages, process};

use crate::compile::Built;
use crate::{Architecture, Packages, VERSION};

const SUMMARY: &str = "Net, RMA, GIN and profiler plugins for NCCL";
const DESCRIPTION: &str = "Braid weaves each NCCL connection from several network paths.";

pub fn ensure_tools() -> Result<()> {
    packages::ensure_programs(&[("dpkg-deb", "dpkg"), ("rpmbuild", "rpm"), ("python3", "python3")])
}

/// Makes the packages in `folder`, and gives their names.
pub fn all(built: &Built, architecture: Architecture, work: &Path, folder: &Path) -> Result<Packages> {
    let packer = Packer { built, architecture, work, folder };
    Ok(Packages {
        tarball: packer.tarball()?,
        deb: packer.deb()?,
        rpm: packer.rpm()?,
        wheel: packer.wheel()?,
    })
}

struct Packer<'a> {
    built: &'a Built,
    architecture: Architecture,
    work: &'a Path,
    folder: &'a Path,
}

impl Packer<'_> {
    /// The command looks for its plugins in `../lib` and `../lib64`, so no package may use a deeper folder.
    fn lay_out(&self, root: &Path, prefix: &str, libraries: &str) -> Result<()> {
        let install = |from: &Path, to: String, mode| {
            let to = root.join(prefix).join(to);
            process::output(Command::new("install").args(["-D", "-m", mode]).arg(from).arg(to)).map(drop)
        };
        install(&self.built.command, "bin/braid".into(), "755")?;
        for (kind, path) in &self.built.plugins {
            install(path, format!("{libraries}/{}", crate::library_name(kind)), "755")?;
        }
        let mut texts = vec![PathBuf::from("LICENSE"), "README.md".into()];
        for entry in fs::read_dir(build::workspace().join("docs"))? {
            texts.push(Path::new("docs").join(entry?.file_name()));
        }
        texts.iter().filter(|name| build::workspace().join(name).is_file()).try_for_each(|name| {
            install(&build::workspace().join(name), format!("share/doc/braid/{}", name.display()), "644")
        })
    }

    fn tarball(&self) -> Result<PathBuf> {
        let stem = format!("braid-{VERSION}-{}-linux", self.architecture.name());
        let name = PathBuf::from(format!("{stem}.tar.gz"));
        self.lay_out(self.work, &stem, "lib")?;
        let mut tar = Command::new("tar");
        tar.args([
            "--create",
            "--gzip",
            "--sort=name",
            "--owner=0",
            "--group=0",
            "--numeric-owner",
            "--file",
        ]);
        process::output(tar.arg(self.folder.join(&name)).arg(stem).current_dir(self.work))?;
        Ok(name)
    }

    fn deb(&self) -> Result<PathBuf> {
        let (root, architecture) = (self.work.join("deb"), self.architecture.debian_name());
        let (version, glibc) = (ordered_version(), crate::glibc('.'));
        let name = PathBuf::from(format!("braid_{version}_{architecture}.deb"));
        self.lay_out(&root, "usr", "lib")?;
        process::output(Command::new("install").arg("-d").arg(root.join("DEBIAN")))?;
        let control = format!(
            "Package: braid\nVersion: {version}\nArchitecture: {architecture}\nMaintainer: The Braid project\n\
             Section: net\nPriority: optional\nDepends: libc6 (>= {glibc})\n\
             Suggests: libibverbs1, ibverbs-providers\nDescription: {SUMMARY}\n {DESCRIPTION}\n"
        );
        fs::write(root.join("DEBIAN/control"), control)?;
        let mut dpkg = Command::new("dpkg-deb");
        dpkg.args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).arg(root).arg(self.folder.join(&name));
        process::output(&mut dpkg)?;
        Ok(name)
    }

    fn rpm(&self) -> Result<PathBuf> {
        let (top, architecture) = (self.work.join("rpm"), self.architecture.name());
        let name = format!("braid-{}-1.{architecture}.rpm", ordered_version());
        self.lay_out(&top.join("files"), "usr", "lib64")?;
        let macros = [
            format!("_topdir {}", top.display()),
            format!("_dbpath {}/database", top.display()),
            format!("_rpmdir {}", self.folder.display()),
            format!("_rpmfilename {name}"),
            format!("braid_version {}", ordered_version()),
            format!("braid_glibc {}", crate::glibc('.')),
            format!("braid_summary {SUMMARY}"),
            format!("braid_description {DESCRIPTION}"),
        ];
        let mut rpmbuild = Command::new("rpmbuild");
        rpmbuild.args(["-bb", "--target", architecture]).args(macros.iter().flat_map(|it| ["--define", it]));
        process::output(rpmbuild.arg(build::workspace().join("dist/braid.spec")))?;
        Ok(name.into())
    }

    fn wheel(&self) -> Result<PathBuf> {
        let platform = format!("manylinux_{}_{}", crate::glibc('_'), self.architecture.name());
        let mut python = Command::new("python3");
        python.arg(build::workspace().join("python/backend/braid_wheel.py"));
        python.arg(self.built.command.with_file_name("")).arg(self.folder).args([VERSION, &platform]);
        Ok(process::output(&mut python)?.trim().into())
    }
}

/// dpkg and rpm sort a pre-release first only if it follows a tilde.
fn ordered_version() -> String {
    VERSION.replace('-', "~")
}
