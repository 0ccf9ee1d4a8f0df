//! Remembers each part that this process built or fetched, and passes them on to a process that can do
//! neither, such as a test in the lab guest.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow, bail};

/// Set in a process that must be given every part.
const HANDED_OVER: &str = "RIG_HANDED_OVER";

type Parts = BTreeMap<String, Result<PathBuf, String>>;

fn parts() -> MutexGuard<'static, Parts> {
    static PARTS: Mutex<Parts> = Mutex::new(BTreeMap::new());
    PARTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The path of the part `name`. `make` runs at most once in a process, and must not ask for another part.
pub fn part(name: &str, make: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
    let variable = format!("RIG_PART_{}", name.to_uppercase().replace(['-', '.'], "_"));
    let find = || match (is_handed_over(), std::env::var_os(&variable)) {
        (false, _) => make(),
        (true, Some(path)) => Ok(path.into()),
        (true, None) => bail!("{name} was not handed over: ask for it before starting this process"),
    };
    let mut parts = parts();
    let found = parts.entry(variable.clone()).or_insert_with(|| find().map_err(|error| format!("{error:#}")));
    found.clone().map_err(|message| anyhow!(message))
}

/// Whether this process was started with [`variables`], and so builds, fetches and installs nothing.
pub fn is_handed_over() -> bool {
    std::env::var_os(HANDED_OVER).is_some()
}

/// The environment that gives a child every part that this process has asked for so far.
pub fn variables() -> Vec<(String, String)> {
    parts()
        .iter()
        .filter_map(|(variable, path)| Some((variable.clone(), path.as_ref().ok()?.display().to_string())))
        .chain([(HANDED_OVER.to_owned(), "1".to_owned())])
        .collect()
}
