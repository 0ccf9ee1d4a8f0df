//! A GPU's primary context, and a thread's stay in it.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use super::{CudaError, Handle, LIBRARY, call};
use crate::dl::function_table;

function_table! {
    DeviceCalls;
    required {
        cuPointerGetAttribute @ None => (*mut c_void, c_int, u64) -> c_int;
        cuDeviceGet @ None => (*mut c_int, c_int) -> c_int;
        cuDevicePrimaryCtxRetain @ None => (*mut Handle, c_int) -> c_int;
        cuDevicePrimaryCtxRelease_v2 @ None => (c_int) -> c_int;
        cuCtxGetCurrent @ None => (*mut Handle) -> c_int;
        cuCtxSetCurrent @ None => (Handle) -> c_int;
        cuThreadExchangeStreamCaptureMode @ None => (*mut c_int) -> c_int;
    }
    optional {}
}

const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;

/// A hold on one GPU's primary context.
pub struct Device {
    calls: DeviceCalls,
    pub(super) ordinal: c_int,
    handle: c_int,
    context: Handle,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// While it lives, this thread is in the device's context, and breaks no other thread's graph capture.
pub(super) struct Stay<'device> {
    calls: &'device DeviceCalls,
    context_before: Handle,
    mode_before: c_int,
    thread: PhantomData<*mut ()>,
}

impl Device {
    /// The GPU that holds `address`.
    pub fn holding(address: u64) -> Result<Arc<Self>, CudaError> {
        let calls = DeviceCalls::load(LIBRARY).map_err(CudaError::Load)?;
        let mut ordinal: c_int = 0;
        let place = (&raw mut ordinal).cast();
        // SAFETY: this attribute is an integer.
        unsafe { call!(calls, cuPointerGetAttribute(place, POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)) }?;
        Self::numbered(ordinal)
    }

    pub(super) fn numbered(ordinal: c_int) -> Result<Arc<Self>, CudaError> {
        let calls = DeviceCalls::load(LIBRARY).map_err(CudaError::Load)?;
        let (mut handle, mut context) = (0, null_mut());
        // SAFETY: each result points at a variable of the type that the call writes.
        unsafe {
            call!(calls, cuDeviceGet(&mut handle, ordinal))?;
            call!(calls, cuDevicePrimaryCtxRetain(&mut context, handle))?;
        }
        Ok(Arc::new(Self { calls, ordinal, handle, context }))
    }

    pub(super) fn enter(&self) -> Result<Stay<'_>, CudaError> {
        let (calls, mut context_before, mut mode_before) =
            (&self.calls, null_mut(), STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: both results are writable, and the context is retained.
        unsafe {
            call!(calls, cuCtxGetCurrent(&mut context_before))?;
            call!(calls, cuThreadExchangeStreamCaptureMode(&mut mode_before))?;
            let stay = Stay { calls, context_before, mode_before, thread: PhantomData };
            call!(calls, cuCtxSetCurrent(self.context)).map(|()| stay)
        }
    }
}

impl Drop for Stay<'_> {
    fn drop(&mut self) {
        // SAFETY: both values are what this thread had before.
        unsafe {
            (self.calls.cuThreadExchangeStreamCaptureMode)(&mut self.mode_before);
            (self.calls.cuCtxSetCurrent)(self.context_before);
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: one count of the context is ours.
        unsafe { (self.calls.cuDevicePrimaryCtxRelease_v2)(self.handle) };
    }
}
