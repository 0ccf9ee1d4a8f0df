//! The calls of NCCL and of the CUDA double that the steps make.
//!
//! Each is looked up when it is first made, so a release that lacks one fails only the steps that need it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use anyhow::{Result, ensure};

/// `ncclUniqueId`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclWaitSignalDesc_t`.
#[repr(C)]
pub struct SignalWait {
    pub signals: c_int,
    pub peer: c_int,
    pub index: c_int,
    pub context: c_int,
}

/// A communicator, stream, window or registration, or an address of device memory.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Handle(usize);

impl Handle {
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }
}

pub const UINT8: c_int = 1;
pub const FLOAT32: c_int = 7;
pub const SUM: c_int = 0;

/// Opens the double and then NCCL, for the whole process to see.
pub fn load(libnccl: &str) -> Result<()> {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: nothing has used C's stream yet. Whole lines keep NCCL's log in order with ours, and through a crash.
    unsafe { libc::setvbuf(stdout, null_mut(), libc::_IOLBF, 0) };
    // SAFETY: the name is a C string, and the library is the double, which `symbol` then confirms.
    let double = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    ensure!(!double.is_null(), "the CUDA double must be on LD_LIBRARY_PATH as libcuda.so.1");
    let path = CString::new(libnccl)?;
    // SAFETY: this is the double's signature, and the path is a C string.
    let nccl =
        unsafe { symbol::<extern "C" fn(*const c_char) -> *mut c_void>(c"simLoadNccl")?(path.as_ptr()) };
    ensure!(!nccl.is_null(), "could not load {libnccl}");
    Ok(())
}

/// Opens a library that calls NCCL and the double.
pub fn load_beside_nccl(path: &str) -> Result<()> {
    let name = CString::new(path)?;
    // SAFETY: the name is a C string, and the rig built the library.
    let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    ensure!(!library.is_null(), "could not load {path}");
    Ok(())
}

/// Prints which CUDA calls were made.
pub fn report() -> Result<()> {
    // SAFETY: this is the double's signature.
    unsafe { symbol::<extern "C" fn()>(c"simReport") }.map(|report| report())
}

/// `F` must be the type of the function `name`.
pub unsafe fn symbol<F>(name: &CStr) -> Result<F> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(null_mut(), name.as_ptr()) };
    ensure!(!address.is_null(), "neither this NCCL release nor the CUDA double has {name:?}");
    // SAFETY: the caller gave the right type of function pointer.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

/// Declares calls that give 0 on success. Only this program's steps use them, with live handles.
macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments, reason = "as in C")]
        pub fn $name($($argument: $type),*) -> anyhow::Result<()> {
            type Function = extern "C" fn($($type),*) -> c_int;
            static FUNCTION: std::sync::OnceLock<Function> = std::sync::OnceLock::new();
            let function = match FUNCTION.get() {
                Some(function) => function,
                None => {
                    let name = std::ffi::CString::new(stringify!($name))?;
                    // SAFETY: the signature is that of the C header.
                    let found = unsafe { $crate::library::symbol::<Function>(&name) }?;
                    FUNCTION.get_or_init(|| found)
                }
            };
            let status = function($($argument),*);
            anyhow::ensure!(status == 0, "{} gave error {status}", stringify!($name));
            Ok(())
        }
    )*};
}
pub(crate) use calls;

calls! {
    simBeginCapture();
    simEndCapture();
    simBlock(calls: bool, copies: bool);

    cudaSetDevice(device: c_int);
    cudaMalloc(address: &mut Handle, bytes: usize);
    cudaFree(address: Handle);
    cudaStreamCreateWithFlags(stream: &mut Handle, flags: c_int);
    cudaStreamSynchronize(stream: Handle);
    cudaStreamQuery(stream: Handle);

    ncclGetUniqueId(id: &mut UniqueId);
    ncclCommInitRank(comm: &mut Handle, ranks: c_int, id: UniqueId, rank: c_int);
    ncclCommSplit(comm: Handle, colour: c_int, key: c_int, child: &mut Handle, config: Handle);
    ncclCommDestroy(comm: Handle);
    ncclCommAbort(comm: Handle);
    ncclCommGetAsyncError(comm: Handle, error: &mut c_int);
    ncclMemAlloc(address: &mut Handle, bytes: usize);
    ncclMemFree(address: Handle);
    ncclCommRegister(comm: Handle, address: Handle, bytes: usize, registration: &mut Handle);
    ncclCommDeregister(comm: Handle, registration: Handle);
    ncclCommWindowRegister(comm: Handle, address: Handle, bytes: usize, window: &mut Handle, flags: c_int);
    ncclCommWindowDeregister(comm: Handle, window: Handle);
    ncclGroupStart();
    ncclGroupEnd();
    ncclSend(from: Handle, count: usize, kind: c_int, peer: c_int, comm: Handle, stream: Handle);
    ncclRecv(to: Handle, count: usize, kind: c_int, peer: c_int, comm: Handle, stream: Handle);
    ncclAllReduce(from: Handle, to: Handle, count: usize, kind: c_int, op: c_int, comm: Handle, stream: Handle);
    ncclAllGather(from: Handle, to: Handle, count: usize, kind: c_int, comm: Handle, stream: Handle);
    ncclAlltoAll(from: Handle, to: Handle, count: usize, kind: c_int, comm: Handle, stream: Handle);
    ncclPutSignal(
        from: Handle, count: usize, kind: c_int, peer: c_int, window: Handle, offset: usize,
        signal: c_int, context: c_int, flags: c_int, comm: Handle, stream: Handle
    );
    ncclSignal(peer: c_int, signal: c_int, context: c_int, flags: c_int, comm: Handle, stream: Handle);
    ncclWaitSignal(count: c_int, wait: &SignalWait, comm: Handle, stream: Handle);
}

/// Device memory. It is freed only on request, since after a failure a kernel may still be using it.
pub struct Buffer {
    pub address: Handle,
    pub bytes: usize,
    release: fn(Handle) -> Result<()>,
}

impl Buffer {
    pub fn plain(bytes: usize) -> Result<Self> {
        let mut address = Handle::default();
        cudaMalloc(&mut address, bytes).map(|()| Self { address, bytes, release: cudaFree })
    }

    /// From NCCL's own allocator, as registration wants.
    pub fn registrable(bytes: usize) -> Result<Self> {
        let mut address = Handle::default();
        ncclMemAlloc(&mut address, bytes).map(|()| Self { address, bytes, release: ncclMemFree })
    }

    pub fn free(self) -> Result<()> {
        (self.release)(self.address)
    }

    /// The contents, through the double's alias. No operation may be using the buffer.
    pub fn words(&mut self) -> Result<&mut [u32]> {
        // SAFETY: this is the double's signature, and the alias is as long and as aligned as the buffer.
        unsafe {
            let alias = symbol::<extern "C" fn(Handle) -> *mut u32>(c"simHost")?(self.address);
            Ok(std::slice::from_raw_parts_mut(alias, self.bytes / 4))
        }
    }

    /// Reads the first byte as a careless plugin would.
    pub fn touch(&self) {
        // SAFETY: the address is mapped. Where it is protected, the crash is what the caller wants to see.
        unsafe { (self.address.0 as *const u8).read_volatile() };
    }
}
