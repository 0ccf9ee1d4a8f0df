//! Stand-in GPU memory for tests that run without the CUDA double.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};

use memmap2::MmapRaw;

use crate::Control;
use crate::control::Command;

/// Memory that a fake NIC can reach, but that crashes a CPU which touches [`Self::address`].
pub struct DeviceBuffer {
    file: File,
    trap: MmapRaw,
    alias: MmapRaw,
    control: Control,
}

impl DeviceBuffer {
    /// Zeroed, and rounded up to 64 KiB, a GPU page.
    pub fn new(control: &Control, length: usize) -> Self {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"fake-device-memory".as_ptr(), libc::MFD_CLOEXEC) };
        assert!(fd >= 0, "memfd_create: {}", std::io::Error::last_os_error());
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(length.next_multiple_of(1 << 16) as u64).expect("sizing device memory");
        let [trap, alias] = [(); 2].map(|()| MmapRaw::map_raw(&file).expect("mapping device memory"));
        // SAFETY: the range is exactly our own mapping, to which no reference exists.
        assert_eq!(unsafe { libc::mprotect(trap.as_mut_ptr().cast(), trap.len(), libc::PROT_NONE) }, 0);
        let buffer = Self { file, trap, alias, control: control.clone() };
        buffer.declare(buffer.trap.len());
        buffer
    }

    fn declare(&self, length: usize) {
        let (address, alias) = (self.trap.as_ptr() as u64, self.alias.as_ptr() as u64);
        let inode = self.file.metadata().expect("inspecting device memory").ino();
        self.control.ask("*", Command::DeviceMemory { address, alias, length: length as u64, inode })
    }

    pub fn address(&self) -> *mut u8 {
        self.trap.as_mut_ptr()
    }

    /// Stands for a dma-buf of the whole buffer.
    pub fn dma_buf(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// What the GPU would see.
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, offset as u64).expect("in range");
        bytes
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.alias.len(), "write past the end of device memory");
        self.file.write_all_at(bytes, offset as u64).expect("in range");
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.declare(0);
        }
    }
}
