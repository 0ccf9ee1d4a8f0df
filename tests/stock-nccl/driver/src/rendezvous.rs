//! What ranks share without NCCL's help: a barrier and the communicator's id, in a file that each rank
//! gets as its standard input.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use memmap2::MmapRaw;

use crate::library::UniqueId;

#[repr(C)]
struct Shared {
    arrivals: AtomicUsize,
    /// For a step to use as it likes.
    shared_count: AtomicU32,
    id: [AtomicU8; size_of::<UniqueId>()],
}

pub fn create() -> Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"rendezvous".as_ptr(), libc::MFD_CLOEXEC) };
    ensure!(descriptor >= 0, "memfd_create: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new, and nobody else has it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(size_of::<Shared>() as u64)?;
    Ok(file)
}

pub struct Rendezvous {
    map: MmapRaw,
    ranks: usize,
}

impl Rendezvous {
    pub fn join(ranks: usize) -> Result<Self> {
        let map = MmapRaw::map_raw(libc::STDIN_FILENO)?;
        ensure!(map.len() == size_of::<Shared>(), "a rank must be started by the driver");
        Ok(Self { map, ranks })
    }

    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is aligned and long enough, and `Shared` is atomics, valid as zeroes.
        unsafe { &*self.map.as_ptr().cast() }
    }

    pub fn barrier(&self) {
        let arrivals = &self.shared().arrivals;
        let complete = (arrivals.fetch_add(1, Ordering::AcqRel) + 1).next_multiple_of(self.ranks);
        while arrivals.load(Ordering::Acquire) < complete {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn shared_count(&self) -> &AtomicU32 {
        &self.shared().shared_count
    }

    /// Every rank calls this, one with the id, and all get it.
    pub fn broadcast(&self, id: Option<UniqueId>) -> UniqueId {
        for (shared, byte) in self.shared().id.iter().zip(id.iter().flat_map(|id| id.0)) {
            shared.store(byte, Ordering::Relaxed);
        }
        self.barrier();
        UniqueId(self.shared().id.each_ref().map(|byte| byte.load(Ordering::Relaxed)))
    }
}
