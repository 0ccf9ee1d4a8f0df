//! NCCL's names, as codes. Each is read once, and then known by its address.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use braid_record::{Algorithm, Datatype, Function, Protocol};
use nccl_plugin_api::profiler::Name;

const WAYS: usize = 256;

/// Each entry is an address above a code.
struct Cache([AtomicU64; WAYS]);

impl Default for Cache {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; WAYS])
    }
}

#[derive(Default)]
pub(crate) struct Names {
    caches: [Cache; 4],
    /// The first name that this release has no code for.
    pub unknown: OnceLock<String>,
}

macro_rules! lookups {
    ($($method:ident: $type:ident = $cache:literal),*) => {$(
        #[inline(always)]
        pub fn $method(&self, name: Name<'_>) -> $type {
            $type::from_code(self.code(&self.caches[$cache], name, |text| $type::from_name(text) as u8).into())
        }
    )*};
}

impl Names {
    lookups!(function: Function = 0, datatype: Datatype = 1, algorithm: Algorithm = 2, protocol: Protocol = 3);

    #[inline(always)]
    fn code(&self, cache: &Cache, name: Name<'_>, parse: fn(&str) -> u8) -> u8 {
        let place = &cache.0[(name.address() ^ name.address() >> 8) % WAYS];
        let entry = place.load(Relaxed);
        if entry >> 8 == name.address() as u64 {
            entry.to_le_bytes()[0]
        } else {
            self.learn(place, name, parse)
        }
    }

    #[cold]
    #[inline(never)]
    fn learn(&self, place: &AtomicU64, name: Name<'_>, parse: fn(&str) -> u8) -> u8 {
        let text = name.text().to_str().unwrap_or("not UTF-8");
        let code = parse(text);
        // "Unknown" is what NCCL itself calls `ncclUint8`, and a symmetric kernel's algorithm.
        if code == 0 && !["", "Unknown"].contains(&text) {
            self.unknown.get_or_init(|| text.chars().take(64).collect());
        }
        place.store((name.address() as u64) << 8 | u64::from(code), Relaxed);
        code
    }

    /// NCCL may have been loaded anew since the last communicator.
    pub fn forget(&self) {
        self.caches.iter().flat_map(|cache| &cache.0).for_each(|entry| entry.store(0, Relaxed));
    }
}
