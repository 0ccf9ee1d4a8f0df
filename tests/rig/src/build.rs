//! Builds workspace packages for tests to load or run.
//!
//! Each function asks cargo once in a process, so a part is never stale and never built twice.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::{cache, handover, process};

/// The kinds of plugin, as NCCL spells them in a library's name. Each is the package `braid-<kind>`.
pub const PLUGINS: [&str; 4] = ["net", "rma", "gin", "profiler"];

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this package is two folders deep")
}

/// Cargo's target folder.
pub fn target_folder() -> PathBuf {
    workspace().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Cargo, in the workspace, without the variables that an enclosing cargo set for its own package.
pub fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    process::remove_inherited(&mut command, &["CARGO_PKG_", "CARGO_MANIFEST_"]);
    command.current_dir(workspace());
    command
}

/// The dev build of `package`'s cdylib.
pub fn cdylib(package: &str) -> Result<PathBuf> {
    handover::part(&format!("lib-{package}"), || compile(package, Kind::Cdylib, Profile::Dev))
}

/// The dev build of `package`'s cdylib, under the file name `name`. All such files share one folder.
pub fn cdylib_named(package: &str, name: &str) -> Result<PathBuf> {
    let built = cdylib(package)?;
    handover::part(name, || install(&built, &target_folder().join("rig/lib").join(name)))
}

/// The release build of `package`'s cdylib.
pub fn release_cdylib(package: &str) -> Result<PathBuf> {
    handover::part(&format!("release-lib-{package}"), || compile(package, Kind::Cdylib, Profile::Release))
}

/// The dev build of `package`'s only binary.
pub fn binary(package: &str) -> Result<PathBuf> {
    handover::part(&format!("bin-{package}"), || compile(package, Kind::Binary, Profile::Dev))
}

/// `target/braid/lib`, where plugins are staged.
pub fn plugin_folder() -> PathBuf {
    target_folder().join("braid/lib")
}

/// [`plugin_folder`], holding every plugin.
pub fn staged_plugins() -> Result<PathBuf> {
    PLUGINS.into_iter().try_for_each(|kind| staged_plugin(kind).map(drop))?;
    Ok(plugin_folder())
}

/// A release build of one of [`PLUGINS`], under NCCL's name for it.
pub fn staged_plugin(kind: &str) -> Result<PathBuf> {
    handover::part(&format!("staged-{kind}"), || {
        let built = compile(&format!("braid-{kind}"), Kind::Cdylib, Profile::Release)?;
        install(&built, &plugin_folder().join(format!("libnccl-{kind}-braid.so")))
    })
}

/// `target/braid/lib/libnccl-net-braid.so`.
pub fn staged_net_plugin() -> Result<PathBuf> {
    staged_plugin("net")
}

/// `target/braid/bin/braid`, a release build.
pub fn staged_command() -> Result<PathBuf> {
    handover::part("staged-command", || {
        let built = compile("braid-cli", Kind::Binary, Profile::Release)?;
        install(&built, &target_folder().join("braid/bin/braid"))
    })
}

#[derive(Clone, Copy)]
enum Kind {
    Cdylib,
    Binary,
}

#[derive(Clone, Copy)]
enum Profile {
    Dev,
    Release,
}

fn compile(package: &str, kind: Kind, profile: Profile) -> Result<PathBuf> {
    let mut cargo = cargo();
    cargo.args(["build", "--message-format=json-render-diagnostics", "--package", package]);
    cargo.arg(match kind {
        Kind::Cdylib => "--lib",
        Kind::Binary => "--bins",
    });
    match profile {
        // Cargo gives a cdylib's files no hash, so a build with other features would overwrite the rlib
        // that the running suite was linked against.
        Profile::Dev => cargo.arg("--target-dir").arg(target_folder().join("rig")),
        Profile::Release => cargo.arg("--release"),
    };
    if std::io::IsTerminal::is_terminal(&std::io::stderr()) {
        cargo.stderr(Stdio::inherit());
    }
    // A package is reported after everything that it depends on.
    let messages = process::output(&mut cargo)?;
    let artifact = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let path = match kind {
            Kind::Binary => message["executable"].as_str(),
            Kind::Cdylib => {
                let mut files = message["filenames"].as_array()?.iter().filter_map(|file| file.as_str());
                files.find(|file| file.ends_with(".so") && message["target"]["kind"][0] != "proc-macro")
            }
        };
        path.map(PathBuf::from)
    });
    artifact.with_context(|| format!("{package} has no target of the kind that was asked for"))
}

/// Replaces `to` in one step, since other processes may have it loaded.
fn install(from: &Path, to: &Path) -> Result<PathBuf> {
    let _lock = cache::lock(&target_folder().join("rig/install.lock"))?;
    let replace = || {
        if fs::read(to).ok() == Some(fs::read(from)?) {
            return Ok(());
        }
        to.parent().map_or(Ok(()), fs::create_dir_all)?;
        let partial = to.with_extension("partial");
        fs::copy(from, &partial)?;
        fs::rename(&partial, to)
    };
    replace().with_context(|| format!("could not copy {} to {}", from.display(), to.display()))?;
    Ok(to.to_owned())
}
