//! Finds out which NCCL is calling.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use crate::sys::{Logger, SUCCESS, Status};

/// The NCCL that loaded the plugin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Nccl {
    /// As `ncclGetVersion` gives it: 23007 is 2.30.7. `None` if the caller does not export that function.
    pub version: Option<u32>,
}

impl Nccl {
    /// A process can hold several copies of NCCL. The caller is the one that `logger` lies in.
    pub(crate) fn behind(logger: Option<Logger>) -> Self {
        Self { version: logger.and_then(|logger| version_beside(logger as *const c_void)) }
    }
}

fn file_holding(address: *const c_void) -> Option<libc::Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` takes any address, and fills `info` when it succeeds.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}

fn version_beside(address: *const c_void) -> Option<u32> {
    let file = file_holding(address)?;
    // SAFETY: both names are C strings. `RTLD_NOLOAD` only counts a reference to a loaded library, which outlives
    // the `dlclose`. For a program that links NCCL in, the handle is null, which searches the global scope.
    let symbol = unsafe {
        let library = libc::dlopen(file.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let symbol = libc::dlsym(library, c"ncclGetVersion".as_ptr());
        if !library.is_null() {
            libc::dlclose(library);
        }
        symbol
    };
    if file_holding(symbol)?.dli_fbase != file.dli_fbase {
        return None;
    }
    let mut version = 0;
    // SAFETY: this is the signature of `ncclGetVersion`.
    let status = unsafe {
        std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut c_int) -> Status>(symbol)(&mut version)
    };
    version.try_into().ok().filter(|_| status == SUCCESS)
}
