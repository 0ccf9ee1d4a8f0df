//! The buffers of one link, which check every write that lands in them.

use std::collections::BTreeMap;

/// Each buffer has an address range of its own, far from the others.
const SPACING: u64 = 1 << 32;

/// What the NIC read from a source: part of a message, or garbage if that was already released.
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    pub message: Option<u64>,
    pub offset: u32,
    pub len: u32,
}

#[derive(Default)]
pub struct Memory {
    /// The message in each source buffer, and the one that each posted buffer awaits.
    sources: BTreeMap<u64, u64>,
    targets: BTreeMap<u64, Target>,
    pub violation: Option<String>,
}

struct Target {
    message: u64,
    /// Offsets and lengths of the pieces that arrived whole.
    arrived: Vec<(u32, u32)>,
}

/// The lowest free address, so that a buffer is reused at once.
fn lowest_free<T>(used: &BTreeMap<u64, T>) -> u64 {
    (1..).map(|index| index * SPACING).find(|address| !used.contains_key(address)).unwrap()
}

impl Memory {
    pub fn fill_source(&mut self, message: u64) -> u64 {
        let address = lowest_free(&self.sources);
        self.sources.insert(address, message);
        address
    }

    pub fn release_source(&mut self, address: u64) {
        self.sources.remove(&address);
    }

    pub fn post_target(&mut self, message: u64) -> u64 {
        let address = lowest_free(&self.targets);
        self.targets.insert(address, Target { message, arrived: Vec::new() });
        address
    }

    pub fn read(&self, address: u64, len: u32) -> Bytes {
        Bytes {
            message: self.sources.get(&(address / SPACING * SPACING)).copied(),
            offset: (address % SPACING) as u32,
            len,
        }
    }

    /// A write that is not `whole` was cut short, and brings no completion.
    pub fn write(&mut self, address: u64, bytes: Bytes, whole: bool) {
        let offset = (address % SPACING) as u32;
        match self.targets.get_mut(&(address - u64::from(offset))) {
            Some(target) if Some(target.message) == bytes.message && offset == bytes.offset => {
                target.arrived.extend(whole.then_some((offset, bytes.len)));
            }
            _ => self
                .violate(format!("a late write: {bytes:?} landed in a buffer that was not waiting for it")),
        }
        if !offset.is_multiple_of(128) {
            self.violate(format!("a message was split at {offset}"));
        }
    }

    /// Checks a buffer that was reported full, and frees it.
    pub fn complete_target(&mut self, address: u64, len: u32) {
        let mut target = self.targets.remove(&address).unwrap();
        target.arrived.sort_unstable();
        let end =
            target.arrived.iter().try_fold(0, |end, &(offset, len)| (offset == end).then_some(end + len));
        if end != Some(len) || target.arrived.is_empty() || (len == 0 && target.arrived.len() > 1) {
            self.violate(format!(
                "message {} of {len} bytes arrived as {:?}",
                target.message, target.arrived
            ));
        }
    }

    pub fn violate(&mut self, what: String) {
        self.violation.get_or_insert(what);
    }
}
