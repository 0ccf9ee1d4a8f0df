//! Reading the kernel's one-line files.

use std::path::{Path, PathBuf};

pub(crate) fn read(path: impl AsRef<Path>) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(path)?.trim().to_owned())
}

pub(crate) fn rdma_device(name: &str) -> PathBuf {
    Path::new("/sys/class/infiniband").join(name)
}

pub(crate) fn interface(name: &str) -> PathBuf {
    Path::new("/sys/class/net").join(name)
}

/// An interface's speed in Mbit/s, if it knows it.
pub(crate) fn interface_speed(name: &str) -> Option<u32> {
    read(interface(name).join("speed")).ok()?.parse().ok().filter(|&speed| speed > 0)
}

/// The names in a folder, sorted; none if it cannot be read.
pub(crate) fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// An interface, and then what it is a VLAN, macvlan or bond of.
pub(crate) fn interface_and_lower(name: &str) -> impl Iterator<Item = String> {
    let lower = |name: &String| {
        names_in(interface(name)).iter().find_map(|link| link.strip_prefix("lower_").map(str::to_owned))
    };
    std::iter::successors(Some(name.to_owned()), lower).take(4)
}
