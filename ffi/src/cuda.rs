//! Just enough of the CUDA driver to copy to and from device memory.
//!
//! Any of these calls can block for as long as a kernel waits, so make them on a thread that nobody needs.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use crate::dl::function_table;

type Handle = *mut c_void;

function_table! {
    DriverCalls;
    required {
        cuPointerGetAttribute @ None => (*mut c_void, c_int, u64) -> c_int;
        cuDeviceGet @ None => (*mut c_int, c_int) -> c_int;
        cuDevicePrimaryCtxRetain @ None => (*mut Handle, c_int) -> c_int;
        cuDevicePrimaryCtxRelease_v2 @ None => (c_int) -> c_int;
        cuCtxSetCurrent @ None => (Handle) -> c_int;
        cuThreadExchangeStreamCaptureMode @ None => (*mut c_int) -> c_int;
        cuStreamCreate @ None => (*mut Handle, c_uint) -> c_int;
        cuStreamDestroy_v2 @ None => (Handle) -> c_int;
        cuStreamSynchronize @ None => (Handle) -> c_int;
        cuMemcpyHtoDAsync_v2 @ None => (u64, *const c_void, usize, Handle) -> c_int;
        cuMemcpyDtoHAsync_v2 @ None => (*mut c_void, u64, usize, Handle) -> c_int;
    }
    optional {}
}

const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
const STREAM_NON_BLOCKING: c_uint = 1;

#[derive(Debug, thiserror::Error)]
pub enum CudaError {
    #[error("the CUDA driver did not load: {0}")]
    Load(String),
    #[error("{0} failed with CUDA error {1}")]
    Call(&'static str, c_int),
}

macro_rules! call {
    ($calls:expr, $name:ident($($argument:expr),*)) => {
        match ($calls.$name)($($argument),*) {
            0 => Ok(()),
            code => Err(CudaError::Call(stringify!($name), code)),
        }
    };
}

/// A stream of our own that waits for no other. It belongs to the thread that made it.
pub struct Copier {
    calls: DriverCalls,
    device: c_int,
    stream: Handle,
}

impl Copier {
    /// Binds this thread to the device that holds `address`.
    pub fn for_address(address: u64) -> Result<Self, CudaError> {
        let calls = DriverCalls::load(&["libcuda.so.1"]).map_err(CudaError::Load)?;
        let (mut ordinal, mut device, mut context, mut mode) =
            (0, 0, null_mut(), STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: each result points at a variable of the type that the call writes.
        unsafe {
            call!(
                calls,
                cuPointerGetAttribute((&raw mut ordinal).cast(), POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
            )?;
            call!(calls, cuDeviceGet(&mut device, ordinal))?;
            call!(calls, cuDevicePrimaryCtxRetain(&mut context, device))?;
            let mut copier = Self { calls, device, stream: null_mut() };
            call!(copier.calls, cuCtxSetCurrent(context))?;
            // Otherwise our calls would break a graph capture that another thread is running.
            call!(copier.calls, cuThreadExchangeStreamCaptureMode(&mut mode))?;
            call!(copier.calls, cuStreamCreate(&mut copier.stream, STREAM_NON_BLOCKING))?;
            Ok(copier)
        }
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), CudaError> {
        // SAFETY: the driver checks the device range, and the copy ends before the borrow does.
        unsafe {
            call!(
                self.calls,
                cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.stream)
            )?;
            call!(self.calls, cuStreamSynchronize(self.stream))
        }
    }

    /// # Safety
    /// `address` must be device memory, which no Rust code holds.
    pub unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<(), CudaError> {
        // SAFETY: as in `read`.
        unsafe {
            call!(
                self.calls,
                cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream)
            )?;
            call!(self.calls, cuStreamSynchronize(self.stream))
        }
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        // SAFETY: the stream and one count of the context are ours.
        unsafe {
            if !self.stream.is_null() {
                (self.calls.cuStreamDestroy_v2)(self.stream);
            }
            (self.calls.cuDevicePrimaryCtxRelease_v2)(self.device);
        }
    }
}
