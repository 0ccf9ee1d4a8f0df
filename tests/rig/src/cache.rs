//! The folder that keeps downloads between runs. Checkouts and parallel tests share it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// `${XDG_CACHE_HOME:-~/.cache}/braid`.
pub fn folder() -> Result<PathBuf> {
    let base = match std::env::var_os("XDG_CACHE_HOME").filter(|value| !value.is_empty()) {
        Some(base) => PathBuf::from(base),
        None => std::env::home_dir().context("set HOME or XDG_CACHE_HOME for the cache")?.join(".cache"),
    };
    Ok(base.join("braid"))
}

/// The cached folder `name`, which `fill` makes on first use. Nobody ever sees it half made.
///
/// An entry is never refreshed, so `name` must change with whatever goes into it.
pub fn entry(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    entry_in(&folder()?, name, fill)
}

fn entry_in(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let entry = cache.join(name);
    if entry.exists() {
        return Ok(entry);
    }
    let _lock = lock(&cache.join(format!("{name}.lock")))?;
    if !entry.exists() {
        let partial = cache.join(format!("{name}.partial"));
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        fill(&partial).with_context(|| format!("could not make {}", entry.display()))?;
        fs::rename(&partial, &entry)?;
    }
    Ok(entry)
}

/// Excludes other threads and processes that lock `path`, until the result is dropped.
pub fn lock(path: &Path) -> Result<File> {
    let open = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::create(path)?;
        file.lock().map(|()| file)
    };
    open().with_context(|| format!("could not lock {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn racing_callers_fill_an_entry_once() {
        let cache = tempfile::tempdir().unwrap();
        let fills = AtomicUsize::new(0);
        let fill = |folder: &Path| {
            fills.fetch_add(1, Ordering::Relaxed);
            std::thread::sleep(std::time::Duration::from_millis(20));
            Ok(fs::write(folder.join("file"), "")?)
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert!(entry_in(cache.path(), "a", fill).unwrap().join("file").exists()));
            }
        });
        assert_eq!(fills.into_inner(), 1);
    }

    #[test]
    fn a_failed_fill_leaves_nothing_for_the_next_caller() {
        let cache = tempfile::tempdir().unwrap();
        let fail = |folder: &Path| {
            fs::write(folder.join("half"), "")?;
            anyhow::bail!("interrupted")
        };
        assert!(entry_in(cache.path(), "a", fail).is_err());
        assert!(!entry_in(cache.path(), "a", |_| Ok(())).unwrap().join("half").exists());
    }
}
