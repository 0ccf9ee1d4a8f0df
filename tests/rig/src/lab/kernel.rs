//! The guest's kernel: the distribution's own package, unpacked into the cache and never installed.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::system_command;
use crate::archive::Archive;
use crate::{cache, packages, process};

/// The first that exists is used: they are for Debian 12, Debian 13, Ubuntu 22.04 and later Ubuntu.
const METAPACKAGES: [&str; 4] =
    ["linux-image-6.12-amd64", "linux-image-amd64", "linux-image-generic-hwe-22.04", "linux-image-generic"];

/// What it takes to mount the host's files. Other modules load from those on demand.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p"];

const INIT: &str = include_str!("init.sh");

/// A folder with `vmlinuz`, `initrd`, and the modules under `root`.
pub fn fetch() -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (METAPACKAGES, BOOT_MODULES, INIT).hash(&mut hasher);
    cache::entry(&format!("lab-kernel-{:016x}", hasher.finish()), |folder| {
        process::announce(&format!(
            "Fetching the lab's kernel with apt-get into {}",
            cache::folder()?.display()
        ));
        let root = folder.join("root");
        unpack(&root)?;
        if !root.join("lib").exists() {
            symlink("usr/lib", root.join("lib"))?;
        }
        let modules =
            fs::read_dir(root.join("lib/modules"))?.next().context("the kernel has no modules")??;
        let release = modules.file_name().to_string_lossy().into_owned();
        process::output(system_command("depmod").arg("--basedir").arg(&root).arg(&release))?;
        let image = first_existing(
            &root,
            &[&format!("boot/vmlinuz-{release}"), &format!("lib/modules/{release}/vmlinuz")],
        )?;
        fs::rename(image, folder.join("vmlinuz"))?;
        build_initrd(&root, &release, &folder.join("initrd"))
    })
}

/// Downloads the kernel and a static shell, and unpacks them under `root`.
fn unpack(root: &Path) -> Result<()> {
    let archive = Archive::open().context("the lab needs Debian or Ubuntu on x86-64")?;
    let parts_of = |package: &str| archive.depends(package).map(|text| kernel_parts(&text));
    let mut unvisited = METAPACKAGES
        .iter()
        .find_map(|package| parts_of(package).ok().filter(|parts| !parts.is_empty()))
        .with_context(|| format!("apt has none of {}", METAPACKAGES.join(", ")))?;
    let mut wanted = BTreeSet::from(["busybox-static".to_owned()]);
    while let Some(package) = unvisited.pop() {
        if wanted.insert(package.clone()) {
            unvisited.extend(parts_of(&package)?);
        }
    }
    archive.unpack(&wanted, root)
}

/// The packages in the output of `apt-cache depends` that hold a kernel or its modules.
fn kernel_parts(depends: &str) -> Vec<String> {
    let names = depends.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    let is_part =
        |name: &&str| ["linux-image-", "linux-modules-"].iter().any(|start| name.starts_with(start));
    names.filter(is_part).map(str::to_owned).collect()
}

fn build_initrd(root: &Path, release: &str, initrd: &Path) -> Result<()> {
    let tree = tempfile::tempdir()?;
    let tree = tree.path();
    for folder in ["bin", "host", "modules"] {
        fs::create_dir(tree.join(folder))?;
    }
    let busybox = first_existing(root, &["bin/busybox", "usr/bin/busybox"])?;
    fs::copy(&busybox, tree.join("bin/busybox"))?;
    fs::write(tree.join("init"), INIT)?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;

    let mut modprobe = system_command("modprobe");
    modprobe.args(["--config=/dev/null", "--show-depends", "--all", "--set-version", release]);
    let steps = process::output(modprobe.arg("--dirname").arg(root).args(BOOT_MODULES))?;
    let mut seen = BTreeSet::new();
    let modules = steps.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim_end);
    for (order, module) in modules.filter(|&module| seen.insert(module)).enumerate() {
        fs::write(tree.join(format!("modules/{order:02}.ko")), decompress(&busybox, module)?)?;
    }

    let mut archive = Command::new(&busybox);
    archive.args(["sh", "-c", r#""$0" find . | "$0" cpio -o -H newc > "$1""#]).arg(&busybox).arg(initrd);
    process::output(archive.current_dir(tree)).map(drop)
}

fn decompress(busybox: &Path, module: &str) -> Result<Vec<u8>> {
    let output = match module.rsplit('.').next() {
        Some("xz") => Command::new(busybox).args(["xzcat", module]).output()?,
        Some("zst") => {
            packages::ensure_programs(&[("zstdcat", "zstd")])?;
            Command::new("zstdcat").arg(module).output()?
        }
        _ => return Ok(fs::read(module)?),
    };
    ensure!(output.status.success(), "could not decompress {module}");
    Ok(output.stdout)
}

fn first_existing(root: &Path, paths: &[&str]) -> Result<PathBuf> {
    let found = paths.iter().map(|path| root.join(path)).find(|path| path.exists());
    found.with_context(|| format!("the packages hold none of {}", paths.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_split_over_packages_is_fetched_whole_and_without_firmware() {
        let depends = "linux-image-generic\n  Depends: linux-image-6.8.0-31-generic\n  \
                       Depends: linux-modules-extra-6.8.0-31-generic\n  Depends: linux-firmware\n  \
                       Conflicts: linux-image-unsigned-6.8.0-31-generic\n";
        assert_eq!(
            kernel_parts(depends),
            ["linux-image-6.8.0-31-generic", "linux-modules-extra-6.8.0-31-generic"]
        );
    }
}
