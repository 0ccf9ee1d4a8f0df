//! Memory to give a plugin, on the host or on a GPU, with patterns to write and to check.

use std::sync::atomic::Ordering;

use anyhow::Result;
use braid_host::{Buffer, Cuda, Memory};

pub struct Block {
    /// The memory itself, or a copy of the device's.
    host: Buffer,
    device: Option<(Cuda, usize)>,
}

impl Block {
    /// Zeroed memory, on the device if there is a driver.
    pub fn new(len: usize, cuda: Option<Cuda>) -> Result<Self> {
        let device = cuda.map(|cuda| cuda.allocate(len).map(|address| (cuda, address))).transpose()?;
        let block = Self { host: Buffer::host(len)?, device };
        block.copy(0, len, true).map(|()| block)
    }

    /// What to register, and as which kind.
    pub fn registered(&self) -> (Buffer, Memory<'static>) {
        match self.device {
            Some((_, address)) => (self.host.clone().mapped_at(address), Memory::Device),
            None => (self.host.clone(), Memory::Host),
        }
    }

    pub fn fill(&self, offset: usize, len: usize, seed: u64) -> Result<()> {
        self.host.fill(offset, len, seed);
        self.copy(offset, len, true)
    }

    pub fn check(&self, offset: usize, len: usize, seed: u64) -> Result<()> {
        self.copy(offset, len, false)?;
        Ok(self.host.check(offset, len, seed)?)
    }

    pub fn word(&self, index: usize) -> Result<u64> {
        self.copy(index * 8, 8, false)?;
        Ok(self.host.words()[index].load(Ordering::Acquire))
    }

    fn copy(&self, offset: usize, len: usize, to_device: bool) -> Result<()> {
        let Some((cuda, address)) = self.device.filter(|_| len > 0) else { return Ok(()) };
        assert!(offset + len <= self.host.len(), "the range is outside the block");
        let (to, from) =
            if to_device { (address, self.host.address()) } else { (self.host.address(), address) };
        // SAFETY: the range lies in both allocations, and the host's is only ever seen as atomics.
        Ok(unsafe { cuda.copy(to + offset, from + offset, len) }?)
    }
}
