//! Device memory from a CUDA driver, or from a stand-in for one.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;

use crate::library::Library;
use crate::{Error, Result};

/// The first GPU's primary context. The driver stays loaded, and allocations last as long as the process.
#[derive(Clone, Copy)]
pub struct Cuda {
    library: &'static Library,
    context: usize,
}

macro_rules! call {
    ($library:expr, $name:literal($($argument:expr => $type:ty),*)) => {
        std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn($($type),*) -> c_int>(
            function($library, $name)?
        )($($argument),*).succeeded($name)
    };
}

fn unusable(reason: String) -> Error {
    Error::Load { name: "the CUDA driver".into(), reason }
}

fn function(library: &Library, name: &CStr) -> Result<NonNull<c_void>> {
    library.symbol(name).ok_or_else(|| unusable(format!("it has no {name:?}")))
}

trait Code {
    fn succeeded(self, call: &CStr) -> Result<()>;
}

impl Code for c_int {
    fn succeeded(self, call: &CStr) -> Result<()> {
        if self == 0 { Ok(()) } else { Err(Error::Usage(format!("{call:?} gave CUDA error {self}"))) }
    }
}

impl Cuda {
    /// Opens the driver `name`, and binds this thread.
    pub fn open(name: &str) -> Result<Self> {
        let library = &*Box::leak(Library::open(name).map_err(unusable)?.into());
        let (mut device, mut context) = (0, 0);
        // SAFETY: these are the signatures in `cuda.h`, and the results are locals.
        unsafe {
            call!(library, c"cuInit"(0 => u32))?;
            call!(library, c"cuDeviceGet"(&mut device => *mut c_int, 0 => c_int))?;
            call!(library, c"cuDevicePrimaryCtxRetain"(&mut context => *mut usize, device => c_int))?;
        }
        let cuda = Self { library, context };
        cuda.bind().map(|()| cuda)
    }

    /// Gives this thread the context, as NCCL does before it sets a plugin up.
    pub fn bind(self) -> Result<()> {
        // SAFETY: this is the signature, and the context is retained.
        unsafe { call!(self.library, c"cuCtxSetCurrent"(self.context => usize)) }
    }

    /// The address of `len` new bytes on the device.
    pub fn allocate(self, len: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: this is the signature, and the result is a local.
        unsafe { call!(self.library, c"cuMemAlloc_v2"(&mut address => *mut usize, len => usize)) }?;
        Ok(address)
    }

    /// Copies in any direction, and waits for the end.
    ///
    /// # Safety
    /// Each range is device memory, or host memory that the caller may so read or write.
    pub unsafe fn copy(self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: these are the signatures, and the ranges are the caller's promise.
        unsafe {
            call!(self.library, c"cuMemcpy"(to => usize, from => usize, len => usize))?;
            call!(self.library, c"cuStreamSynchronize"(0 => usize))
        }
    }
}
