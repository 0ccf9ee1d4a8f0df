//! How files are named, and found.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::Source;

/// The file in a directory of records by which a user switches the profiler's level.
pub const LEVEL_FILE: &str = "level";
/// How many levels of directories below the given one are searched.
const DEEPEST: usize = 3;

/// The files that one library of one process wrote. Any other file is a series by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Series {
    /// What the names share. It stays the same while files come and go.
    pub stem: PathBuf,
    /// Oldest first.
    pub files: Vec<PathBuf>,
}

/// Text that is safe in a file's name.
pub(crate) fn plain(text: &str) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() || it == '-' { it } else { '_' };
    text.chars().take(64).map(plain).collect()
}

pub(crate) fn file_name(source: &Source) -> String {
    let Source { pid, plugin, part, .. } = source;
    let unique = source.process ^ source.monotonic.rotate_left(32);
    format!("{}-{pid}-{unique:016x}.{plugin}.{part}.braid", plain(&source.host))
}

/// A path's stem and part.
pub(crate) fn split(path: &Path) -> Option<(PathBuf, u32)> {
    let (stem, part) = path.file_name()?.to_str()?.strip_suffix(".braid")?.rsplit_once('.')?;
    Some((path.with_file_name(stem), part.parse().ok()?))
}

/// The file that would follow this one.
pub(crate) fn successor(path: &Path) -> Option<PathBuf> {
    let (stem, part) = split(path)?;
    Some(stem.with_added_extension(format!("{}.braid", part.checked_add(1)?)))
}

/// The files of the same series that come after this one, as its directory now stands.
pub(crate) fn later_than(path: &Path) -> Vec<PathBuf> {
    let (Some((stem, part)), Some(directory)) = (split(path), path.parent()) else { return Vec::new() };
    let series = list(directory).unwrap_or_default().into_iter().find(|series| series.stem == stem);
    let later = |file: &PathBuf| split(file).is_some_and(|it| it.1 > part);
    series.into_iter().flat_map(|series| series.files).filter(later).collect()
}

/// Every series in a directory and those below it, by name. Hidden files and the level's file are left out.
pub fn list(directory: &Path) -> io::Result<Vec<Series>> {
    let mut found = BTreeMap::new();
    gather(directory, DEEPEST, &mut found)?;
    let series = |(stem, mut files): (PathBuf, Vec<(u32, PathBuf)>)| {
        files.sort();
        Series { stem, files: files.into_iter().map(|file| file.1).collect() }
    };
    Ok(found.into_iter().map(series).collect())
}

fn gather(
    directory: &Path,
    depth: usize,
    found: &mut BTreeMap<PathBuf, Vec<(u32, PathBuf)>>,
) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let (name, path) = (entry.file_name(), entry.path());
        if name == LEVEL_FILE || name.as_encoded_bytes().starts_with(b".") {
            continue;
        }
        // A directory that cannot be searched is listed, so that the reader names it.
        if depth == 0 || !entry.file_type()?.is_dir() || gather(&path, depth - 1, found).is_err() {
            let (stem, part) = split(&path).unwrap_or_else(|| (path.clone(), 0));
            found.entry(stem).or_default().push((part, path));
        }
    }
    Ok(())
}
