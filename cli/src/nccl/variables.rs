//! The environment as a plugin sees it: NCCL first adds its configuration files.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use braid_fabric::settings;

/// A variable's value, if it has one.
pub fn get(name: &str) -> Option<String> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

/// The variables of NCCL and Braid that are set.
pub fn ours() -> Vec<(String, String)> {
    let mut all = settings::environment();
    all.retain(|(name, _)| name.starts_with("NCCL_") || name.starts_with("BRAID_"));
    all
}

/// What NCCL's files add to the environment: each name, with its value and its file.
pub fn from_files() -> BTreeMap<String, (String, PathBuf)> {
    let own = get("NCCL_CONF_FILE").or_else(|| Some(get("HOME")? + "/.nccl.conf"));
    let mut added = BTreeMap::new();
    for file in own.into_iter().chain(["/etc/nccl.conf".into()]) {
        let text = fs::read(&file).unwrap_or_default();
        for line in String::from_utf8_lossy(&text).lines().filter(|it| !it.starts_with('#')) {
            let Some((name, value)) = line.split_once('=') else { continue };
            if env::var_os(name).is_none() {
                added.entry(name.to_owned()).or_insert_with(|| (value.to_owned(), PathBuf::from(&file)));
            }
        }
    }
    added
}

/// Sets a variable, unless no environment could hold it.
///
/// # Safety
/// The process must have no other thread.
pub unsafe fn set(name: &str, value: &str) {
    if !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0') {
        // SAFETY: the caller's promise.
        unsafe { env::set_var(name, value) };
    }
}

/// Adds NCCL's files to this process's environment, and gives the file of each variable that they set.
///
/// # Safety
/// As for [`set`].
pub unsafe fn apply_files() -> BTreeMap<String, PathBuf> {
    let apply = |(name, (value, file)): (String, (String, PathBuf))| {
        // SAFETY: the caller's promise.
        unsafe { set(&name, &value) };
        (name, file)
    };
    from_files().into_iter().map(apply).collect()
}
