//! Memory that kernels use: on the device, or on the host and mapped for it.
//!
//! Allocating waits for no kernel. Freeing may wait for all of them, so drop these only on the application's
//! thread, and with no lock that a kernel's progress needs.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use super::copy::STREAM_NON_BLOCKING;
use super::{CudaError, Device, Handle, LIBRARY, call};
use crate::dl::function_table;
use crate::memory::page_size;
use crate::numa::{Word, Words};

function_table! {
    AllocationCalls;
    required {
        cuCtxGetDevice @ None => (*mut c_int) -> c_int;
        cuMemAlloc_v2 @ None => (*mut u64, usize) -> c_int;
        cuMemFree_v2 @ None => (u64) -> c_int;
        cuMemHostRegister_v2 @ None => (usize, usize, c_uint) -> c_int;
        cuMemHostUnregister @ None => (usize) -> c_int;
        cuMemHostGetDevicePointer_v2 @ None => (*mut u64, usize, c_uint) -> c_int;
        cuStreamCreate @ None => (*mut Handle, c_uint) -> c_int;
        cuStreamDestroy_v2 @ None => (Handle) -> c_int;
        cuStreamSynchronize @ None => (Handle) -> c_int;
        cuMemsetD8Async @ None => (u64, u8, usize, Handle) -> c_int;
        cuMemcpyHtoDAsync_v2 @ None => (u64, *const c_void, usize, Handle) -> c_int;
    }
    optional {
        cuMemGetHandleForAddressRange @ None => (*mut c_int, u64, usize, c_int, u64) -> c_int;
    }
}

const HOST_REGISTER_DEVICE_MAP: c_uint = 2;
const RANGE_HANDLE_DMA_BUF: c_int = 1;
const DMA_BUF_MAPPING_PCIE: u64 = 1;
/// The unit in which a GPU shows its memory to a NIC.
const GPU_PAGE: usize = 64 << 10;

type Result<T> = std::result::Result<T, CudaError>;

/// Allocates for one GPU, from any thread.
pub struct Gpu {
    calls: AllocationCalls,
    device: Arc<Device>,
}

impl Gpu {
    /// The calling thread's.
    pub fn current() -> Result<Arc<Self>> {
        let (calls, mut ordinal) = (AllocationCalls::load(LIBRARY).map_err(CudaError::Load)?, 0);
        // SAFETY: the result points at an integer.
        unsafe { call!(calls, cuCtxGetDevice(&mut ordinal)) }?;
        Ok(Arc::new(Self { calls, device: Device::numbered(ordinal)? }))
    }

    fn enter<T>(&self, body: impl FnOnce(&AllocationCalls) -> Result<T>) -> Result<T> {
        let _stay = self.device.enter()?;
        body(&self.calls)
    }

    /// Device memory with any contents. It starts on a page, and shares none of its pages.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<DeviceMemory> {
        let (mut base, padded) = (0, len.saturating_add(2 * GPU_PAGE));
        // SAFETY: the result points at an address.
        self.enter(|calls| unsafe { call!(calls, cuMemAlloc_v2(&mut base, padded)) })?;
        Ok(DeviceMemory { gpu: self.clone(), base, len })
    }

    /// Lets kernels read and write host memory.
    pub fn map<T: Word>(self: &Arc<Self>, words: Words<T>) -> Result<Mapped<T>> {
        let (start, len) = (words.address(), words.bytes());
        // SAFETY: the pages are atomics, and stay mapped until `Mapped` has unregistered them.
        self.enter(|calls| unsafe {
            call!(calls, cuMemHostRegister_v2(start, len, HOST_REGISTER_DEVICE_MAP))
        })?;
        let mut mapped = Mapped { gpu: self.clone(), words, on_device: 0 };
        // SAFETY: the result points at an address.
        self.enter(|calls| unsafe {
            call!(calls, cuMemHostGetDevicePointer_v2(&mut mapped.on_device, start, 0))
        })?;
        Ok(mapped)
    }

    /// A dma-buf for the pages of a range of device memory, and where the range starts in it.
    /// `over_pcie` asks for the mapping that a Data Direct NIC needs.
    pub fn export(&self, address: usize, len: usize, over_pcie: bool) -> Result<(OwnedFd, u64)> {
        const CALL: &str = "cuMemGetHandleForAddressRange";
        let lead = address % page_size();
        let (start, len) = ((address - lead) as u64, (lead + len).next_multiple_of(page_size()));
        let flags = if over_pcie { DMA_BUF_MAPPING_PCIE } else { 0 };
        self.enter(|calls| {
            let export = calls.cuMemGetHandleForAddressRange;
            let export = export.ok_or_else(|| CudaError::Load(format!("the library lacks {CALL}")))?;
            let mut fd = -1;
            // SAFETY: the driver checks the range, and on success gives a new descriptor.
            unsafe {
                match export(&mut fd, start, len, RANGE_HANDLE_DMA_BUF, flags) {
                    0 if fd >= 0 => Ok((OwnedFd::from_raw_fd(fd), lead as u64)),
                    code => Err(CudaError::Call(CALL, code)),
                }
            }
        })
    }
}

/// An allocation on the device.
pub struct DeviceMemory {
    gpu: Arc<Gpu>,
    base: u64,
    len: usize,
}

impl DeviceMemory {
    pub fn address(&self) -> u64 {
        self.base.next_multiple_of(GPU_PAGE as u64)
    }

    /// Fills it with zeros and then `tail`, through a stream that waits for no other.
    pub fn fill(&self, tail: &[u8]) -> Result<()> {
        let zeros = self.len.checked_sub(tail.len()).expect("the tail fits");
        let (start, mut stream) = (self.address(), null_mut());
        // SAFETY: both ranges lie in the allocation, and the copy ends before the borrow does.
        self.gpu.enter(|calls| unsafe {
            call!(calls, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))?;
            let queued = call!(calls, cuMemsetD8Async(start, 0, self.len, stream)).and_then(|()| {
                let to = start + zeros as u64;
                call!(calls, cuMemcpyHtoDAsync_v2(to, tail.as_ptr().cast(), tail.len(), stream))
            });
            let finished = call!(calls, cuStreamSynchronize(stream));
            (calls.cuStreamDestroy_v2)(stream);
            queued.and(finished)
        })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours.
        let _ = self.gpu.enter(|calls| unsafe { call!(calls, cuMemFree_v2(self.base)) });
    }
}

/// Pinned host memory that kernels can reach.
pub struct Mapped<T: Word> {
    gpu: Arc<Gpu>,
    words: Words<T>,
    on_device: u64,
}

impl<T: Word> Mapped<T> {
    /// The address that kernels use for the word at `index`.
    pub fn device_address(&self, index: usize) -> u64 {
        self.on_device + (index * size_of::<T>()) as u64
    }
}

impl<T: Word> std::ops::Deref for Mapped<T> {
    type Target = Words<T>;

    #[inline]
    fn deref(&self) -> &Words<T> {
        &self.words
    }
}

impl<T: Word> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: the registration is ours, and the pages are unmapped only after this.
        let _ = self.gpu.enter(|calls| unsafe { call!(calls, cuMemHostUnregister(self.words.address())) });
    }
}
