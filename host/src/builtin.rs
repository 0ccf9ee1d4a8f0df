//! NCCL's own transports. They are not exported, but NVIDIA's wheels keep the full symbol table.

use std::ffi::{c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::ptr::{self, NonNull};

use object::{Object, ObjectSymbol};

use crate::Version;
use crate::library::Library;

/// A transport inside `libnccl.so.2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builtin {
    /// `ncclNetIb`.
    Ib,
    /// `ncclNetSocket`.
    Socket,
}

/// `ncclGetLastError`, which has the warnings of a built-in transport: they bypass the logger it is given.
pub(crate) type LastError = unsafe extern "C" fn(comm: *mut c_void) -> *const c_char;

/// Finds the table of `which` in NCCL, and readies it to run with no GPU.
pub(crate) fn find(nccl: &Library, which: Builtin) -> Result<(NonNull<c_void>, Version), String> {
    // A built-in table has the newest layout that its release knows.
    let version = match release(nccl)? {
        (2, 28..=29) => Version::V11,
        (2, 30..=32) => Version::V12,
        (major, minor) => {
            return Err(format!("it is NCCL {major}.{minor}; only 2.28 to 2.32 have known tables"));
        }
    };
    let table = match which {
        Builtin::Ib => hidden_symbol(nccl, "ncclNetIb")?,
        Builtin::Socket => {
            // The transport wants the device only to name its threads, but fails without one.
            // SAFETY: `cudaGetDevice` is longer than the patch, and no communicator runs in this NCCL.
            unsafe { succeed_at_once(hidden_symbol(nccl, "cudaGetDevice")?) }
                .map_err(|error| format!("cannot replace its cudaGetDevice: {error}"))?;
            hidden_symbol(nccl, "ncclNetSocket")?
        }
    };
    Ok((table, version))
}

/// Finds `ncclRmaIbProxy`, and readies it to run on host memory with a NIC that has no GPUDirect.
pub(crate) fn find_rma(nccl: &Library) -> Result<NonNull<c_void>, String> {
    // Only set-up asks, and `init` fails on a no.
    // SAFETY: `ncclIbGdrSupport` is longer than the patch, and no communicator runs in this NCCL.
    unsafe { succeed_at_once(hidden_symbol(nccl, "_Z16ncclIbGdrSupportv")?) }
        .map_err(|error| format!("cannot replace its ncclIbGdrSupport: {error}"))?;
    hidden_symbol(nccl, "ncclRmaIbProxy")
}

/// Opens NCCL for good: its IB transport leaves a thread running, so its code must never be unmapped.
pub(crate) fn open(nccl: &str) -> Result<(Library, Option<LastError>), String> {
    let library = Library::open(nccl)?;
    std::mem::forget(Library::open(nccl)?);
    // SAFETY: this is the signature in `nccl.h`.
    let cast = |symbol| unsafe { std::mem::transmute::<NonNull<c_void>, LastError>(symbol) };
    let last_error = library.symbol(c"ncclGetLastError").map(cast);
    Ok((library, last_error))
}

/// The address of a symbol that is not exported.
pub(crate) fn hidden_symbol(nccl: &Library, name: &str) -> Result<NonNull<c_void>, String> {
    let file = File::open(nccl.path()).map_err(|error| error.to_string())?;
    // SAFETY: the loader has this file mapped too, so nobody may change it.
    let bytes = unsafe { memmap2::Mmap::map(&file) }.map_err(|error| error.to_string())?;
    let elf = object::File::parse(&*bytes).map_err(|error| error.to_string())?;
    let offset = elf.symbol_by_name(name).and_then(|symbol| usize::try_from(symbol.address()).ok());
    offset.and_then(|offset| NonNull::new((nccl.load_bias() + offset) as *mut c_void)).ok_or_else(|| {
        format!("it has no symbol {name}; use the library in NVIDIA's wheel, which is not stripped")
    })
}

/// The major and minor version.
pub(crate) fn release(nccl: &Library) -> Result<(c_int, c_int), String> {
    let symbol = nccl.symbol(c"ncclGetVersion").ok_or("it is not NCCL: there is no ncclGetVersion")?;
    let mut code = 0;
    // SAFETY: this is the signature in `nccl.h`.
    unsafe {
        let get: unsafe extern "C" fn(*mut c_int) -> c_int = std::mem::transmute(symbol);
        get(&mut code);
    }
    Ok((code / 10_000, code / 100 % 100))
}

/// Makes a C function return 0 and do nothing else.
///
/// # Safety
/// `function` has room for the patch, and no thread is running it.
unsafe fn succeed_at_once(function: NonNull<c_void>) -> io::Result<()> {
    // endbr64; xor eax, eax; ret
    #[cfg(target_arch = "x86_64")]
    const PATCH: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa, 0x31, 0xc0, 0xc3];
    // mov w0, #0; ret
    #[cfg(target_arch = "aarch64")]
    const PATCH: &[u8] = &[0x00, 0x00, 0x80, 0x52, 0xc0, 0x03, 0x5f, 0xd6];

    // SAFETY: `sysconf` has no preconditions.
    let page = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).map_err(io::Error::other)?;
    let lead = function.addr().get() % page;
    let protect = |protection| {
        // SAFETY: the pages hold the function, and stay executable for other code on them.
        match unsafe { libc::mprotect(function.as_ptr().byte_sub(lead), lead + PATCH.len(), protection) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    protect(libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC)?;
    // SAFETY: the pages are now writable, and the caller vouches for the room.
    unsafe { ptr::copy_nonoverlapping(PATCH.as_ptr(), function.as_ptr().cast(), PATCH.len()) };
    protect(libc::PROT_READ | libc::PROT_EXEC)
}
