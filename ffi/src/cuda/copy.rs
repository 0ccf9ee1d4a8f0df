//! Copies on a stream of our own, which waits for no other.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::{CudaError, Device, Handle, LIBRARY, call, check};
use crate::dl::function_table;

function_table! {
    CopyCalls;
    required {
        cuDriverGetVersion @ None => (*mut c_int) -> c_int;
        cuStreamCreateWithPriority @ None => (*mut Handle, c_uint, c_int) -> c_int;
        cuStreamDestroy_v2 @ None => (Handle) -> c_int;
        cuStreamSynchronize @ None => (Handle) -> c_int;
        cuMemcpyAsync @ None => (u64, u64, usize, Handle) -> c_int;
    }
    optional {
        cuGetProcAddress_v2 @ None => (*const c_char, *mut *mut c_void, c_int, u64, *mut c_int) -> c_int;
    }
}

pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
/// The driver clamps it. Streams of unlike priority do not share a hardware queue, and the user's is waiting for us.
const HIGHEST_PRIORITY: c_int = -100;
const SOURCE_IN_STREAM_ORDER: c_int = 1;
/// A copy that took an SM could wait for the kernel that waits for it.
const PREFER_COPY_ENGINES: c_uint = 1;

#[repr(C)]
struct Attributes {
    source_order: c_int,
    location_hints: [c_int; 4],
    flags: c_uint,
}

type Targets = *const u64;
type Counts = *const usize;

/// `cuMemcpyBatchAsync`. Its first form has an argument for the copy that failed.
#[derive(Clone, Copy)]
enum Batch {
    Absent,
    Cuda12(BatchInCuda12),
    Cuda13(BatchInCuda13),
}
type BatchInCuda12 = unsafe extern "C" fn(
    Targets,
    Targets,
    Counts,
    usize,
    *const Attributes,
    Counts,
    usize,
    *mut usize,
    Handle,
) -> c_int;
type BatchInCuda13 =
    unsafe extern "C" fn(Targets, Targets, Counts, usize, *const Attributes, Counts, usize, Handle) -> c_int;

/// One copy.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub from: u64,
    pub to: u64,
    pub len: usize,
}

/// A stream. Each call returns once its copies are over, also after an error.
pub struct Copier {
    calls: CopyCalls,
    device: Arc<Device>,
    stream: Handle,
    batch: Batch,
}

impl Copier {
    /// A stream on the GPU that holds `address`.
    pub fn for_address(address: u64) -> Result<Self, CudaError> {
        let (device, calls) = (Device::holding(address)?, CopyCalls::load(LIBRARY).map_err(CudaError::Load)?);
        let (stay, mut stream) = (device.enter()?, null_mut());
        // SAFETY: the result is writable.
        unsafe {
            call!(calls, cuStreamCreateWithPriority(&mut stream, STREAM_NON_BLOCKING, HIGHEST_PRIORITY))
        }?;
        drop(stay);
        Ok(Self { batch: Batch::find(&calls), calls, device, stream })
    }

    /// Makes the copies one after another.
    ///
    /// # Safety
    /// Each range is device memory, or host memory that the caller may so read or write.
    pub unsafe fn copy_in_turn(&self, copies: &[Stretch]) -> Result<(), CudaError> {
        // SAFETY: the caller's promise.
        self.run(|| unsafe { self.start_each(copies) })
    }

    /// Makes the batches one after another, and the copies of each in any order.
    ///
    /// # Safety
    /// As for [`Copier::copy_in_turn`].
    pub unsafe fn copy_together(&self, batches: &[&[Stretch]]) -> Result<(), CudaError> {
        // SAFETY: the caller's promise.
        self.run(|| batches.iter().try_for_each(|copies| unsafe { self.start_batch(copies) }))
    }

    unsafe fn start_each(&self, copies: &[Stretch]) -> Result<(), CudaError> {
        // SAFETY: the caller's promise.
        copies.iter().try_for_each(|it| unsafe {
            call!(self.calls, cuMemcpyAsync(it.to, it.from, it.len, self.stream))
        })
    }

    unsafe fn start_batch(&self, copies: &[Stretch]) -> Result<(), CudaError> {
        let (to, from): (Vec<_>, Vec<_>) = copies.iter().map(|it| (it.to, it.from)).unzip();
        let lens: Vec<_> = copies.iter().map(|it| it.len).collect();
        let (to, from, lens, count) = (to.as_ptr(), from.as_ptr(), lens.as_ptr(), copies.len());
        let for_all = Attributes {
            source_order: SOURCE_IN_STREAM_ORDER,
            location_hints: [0; 4],
            flags: PREFER_COPY_ENGINES,
        };
        // SAFETY: the three arrays have `count` entries, one set of attributes applies from the first copy on, and
        // the ranges are the caller's promise.
        check("cuMemcpyBatchAsync", unsafe {
            match self.batch {
                Batch::Cuda12(batch) if count > 0 => {
                    batch(to, from, lens, count, &for_all, &0, 1, &mut 0, self.stream)
                }
                Batch::Cuda13(batch) if count > 0 => {
                    batch(to, from, lens, count, &for_all, &0, 1, self.stream)
                }
                _ => return self.start_each(copies),
            }
        })
    }

    fn run(&self, start: impl FnOnce() -> Result<(), CudaError>) -> Result<(), CudaError> {
        let _stay = self.device.enter()?;
        let started = start();
        // SAFETY: the stream is ours.
        started.and(unsafe { call!(self.calls, cuStreamSynchronize(self.stream)) })
    }
}

impl Batch {
    fn find(calls: &CopyCalls) -> Self {
        let (mut driver, mut function) = (0, null_mut());
        let Some(look_up) = calls.cuGetProcAddress_v2 else { return Self::Absent };
        // SAFETY: the results are writable, and the driver gives the form of the version that we name.
        unsafe {
            (calls.cuDriverGetVersion)(&mut driver);
            let Some(version) = [13_000, 12_080].into_iter().find(|&version| driver >= version) else {
                return Self::Absent;
            };
            match look_up(c"cuMemcpyBatchAsync".as_ptr(), &mut function, version, 0, &mut 0) {
                code if code != 0 || function.is_null() => Self::Absent,
                _ if version == 13_000 => {
                    Self::Cuda13(std::mem::transmute::<*mut c_void, BatchInCuda13>(function))
                }
                _ => Self::Cuda12(std::mem::transmute::<*mut c_void, BatchInCuda12>(function)),
            }
        }
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        let _stay = self.device.enter();
        // SAFETY: the stream is ours, and this is its last use.
        unsafe { (self.calls.cuStreamDestroy_v2)(self.stream) };
    }
}
