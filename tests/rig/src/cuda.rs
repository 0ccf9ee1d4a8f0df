//! The CUDA double in this process, for tests that call a plugin without NCCL.

use std::ffi::{CString, c_char, c_int};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Result, ensure};

use crate::nccl;

/// The double, which stays loaded. From then on it is this process's `libcuda.so.1`.
#[derive(Clone, Copy)]
pub struct Double(usize);

impl Double {
    /// In a child that is handed its parts, the parent must have asked for [`nccl::doubles`].
    pub fn load() -> Result<Self> {
        let path = CString::new(nccl::doubles()?.join("libcuda.so.1").into_os_string().into_vec())?;
        // SAFETY: the path is a C string, and the library is ours.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        ensure!(!library.is_null(), "could not load {path:?}");
        Ok(Self(library as usize))
    }

    /// An exported function.
    ///
    /// # Safety
    /// `F` must be its pointer type.
    pub unsafe fn function<F>(self, name: &str) -> Option<F> {
        let name = CString::new(name).ok()?;
        // SAFETY: the library is open for ever, and the type is the caller's promise.
        unsafe {
            let address = libc::dlsym(self.0 as _, name.as_ptr());
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }

    /// Makes a memfd exportable device memory, and gives its device address. It binds no context.
    pub fn adopt(self, memory: BorrowedFd) -> Result<usize> {
        // SAFETY: this is the double's signature.
        let address = unsafe { self.control::<extern "C" fn(BorrowedFd) -> usize>("simAdopt") }(memory);
        ensure!(address != 0, "the CUDA double could not map the memory");
        Ok(address)
    }

    /// Runs `work` while another thread captures a graph in global mode, and fails if that was invalidated.
    pub fn during_capture<T>(self, work: impl FnOnce() -> T) -> Result<T> {
        let [begin, end] = ["simBeginCapture", "simEndCapture"].map(|name| {
            // SAFETY: this is the double's signature for both.
            unsafe { self.control::<extern "C" fn() -> c_int>(name) }
        });
        begin();
        let result = work();
        ensure!(end() == 0, "a CUDA call invalidated the capture");
        Ok(result)
    }

    /// Sets whether driver calls that need a context wait, and whether copies that were accepted do.
    pub fn block(self, calls: bool, copies: bool) {
        // SAFETY: this is the double's signature.
        let block = unsafe { self.control::<extern "C" fn(bool, bool) -> c_int>("simBlock") };
        block(calls, copies);
    }

    /// Makes the `number`th allocation from now fail, counted from 1, or with 0 none. Memory, pinned ranges,
    /// mappings, handles, streams, events and counts of a context are all allocations.
    pub fn fail_allocation(self, number: usize) {
        // SAFETY: this is the double's signature.
        let fail = unsafe { self.control::<extern "C" fn(usize)>("simFailAllocation") };
        fail(number);
    }

    /// How many allocations have not been given back.
    pub fn live(self) -> usize {
        self.count("allocations") - self.count("releases")
    }

    /// As [`nccl::Outcome::cuda_counts`].
    pub fn count(self, name: &str) -> usize {
        // SAFETY: this is the double's signature.
        let count = unsafe { self.control::<extern "C" fn(*const c_char) -> usize>("simCount") };
        CString::new(name).map_or(0, |name| count(name.as_ptr()))
    }

    unsafe fn control<F>(self, name: &str) -> F {
        // SAFETY: the caller gives the right type.
        unsafe { self.function(name) }.expect("the double has its own controls")
    }
}
