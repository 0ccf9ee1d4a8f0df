//! Who this process is, to its peers.

use std::os::unix::fs::MetadataExt;

use crate::settings::Settings;
use crate::sysfs;

pub(crate) struct Host {
    /// For messages.
    pub name: String,
    /// What its records call this process.
    pub process: u64,
    /// The kernel's boot id and the network namespace. Two processes share a loopback only if these are equal.
    pub loopback: ([u8; 16], u64),
}

impl Host {
    pub fn this(settings: &Settings) -> Self {
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let alias = settings.host_id.as_ref().filter(|id| **id != hostname).map(|id| format!("/{id}"));
        let boot_id = sysfs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default().replace('-', "");
        let boot_id = u128::from_str_radix(&boot_id, 16).unwrap_or(0).to_be_bytes();
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        let process = braid_record::journal::process_identity();
        Self { process, name: hostname + &alias.unwrap_or_default(), loopback: (boot_id, namespace) }
    }
}
