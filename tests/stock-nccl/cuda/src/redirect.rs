//! Points NCCL's CUDA runtime at the double.
//!
//! NCCL links the runtime statically, so the dynamic linker cannot replace it. Each `cuda*` function is
//! found in the symbol table, and its first bytes become a jump. NCCL then asks that runtime for the driver.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use object::{Object, ObjectSymbol, SymbolKind};
use parking_lot::Mutex;

use crate::api::Error;
use crate::memory::PAGE;
use crate::record;

const JUMP_BYTES: usize = 13;

/// Kernel names by the address of their host stub.
pub static KERNELS: Mutex<BTreeMap<usize, String>> = Mutex::new(BTreeMap::new());

pub fn load(path: &CStr) -> Result<*mut c_void> {
    ensure!(cfg!(target_arch = "x86_64"), "NCCL's runtime can be redirected on x86-64 only");
    // SAFETY: the caller vouches for the library.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    // SAFETY: `dlerror` gives a C string after a failure.
    ensure!(!library.is_null(), "{:?}", unsafe { CStr::from_ptr(libc::dlerror()) });
    let mut link_map: *const usize = std::ptr::null();
    // SAFETY: the handle is open, and a `link_map` starts with the library's load address.
    let base = unsafe {
        ensure!(libc::dlinfo(library, libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast()) == 0);
        *link_map
    };

    let file = braid_dwarf::map(Path::new(path.to_str()?))?;
    let mut redirected = 0;
    for symbol in object::File::parse(&*file)?.symbols() {
        if symbol.kind() != SymbolKind::Text || !symbol.is_definition() {
            continue;
        }
        let (name, address) = (symbol.name()?, base + symbol.address() as usize);
        if name.contains("DevKernel") {
            KERNELS.lock().insert(address, name.to_owned());
        }
        if is_runtime_call(name) && symbol.size() >= JUMP_BYTES as u64 {
            let target = own_symbol(name).unwrap_or_else(|| trap(name));
            // SAFETY: the function is long enough, and no thread has entered NCCL yet.
            unsafe { overwrite(address, &jump(target)) }?;
            redirected += 1;
        }
    }
    ensure!(redirected > 0, "{path:?} has no symbols for its CUDA runtime: is it stripped?");
    Ok(library)
}

fn is_runtime_call(name: &str) -> bool {
    let rest = name.strip_prefix("cuda").unwrap_or_default();
    rest.starts_with(char::is_uppercase) && !rest.contains('.')
}

/// The newest form of a driver call, by the name that `cuGetProcAddress` takes.
pub fn driver_call(name: &str) -> Option<usize> {
    own_symbol(&format!("{name}_v2")).or_else(|| own_symbol(name))
}

fn own_symbol(name: &str) -> Option<usize> {
    static THIS_LIBRARY: LazyLock<usize> = LazyLock::new(|| {
        // SAFETY: `dladdr` fills the zeroed structure, with the name of a library that is already loaded.
        unsafe {
            let mut found = std::mem::zeroed();
            assert!(libc::dladdr(report_missing as *const c_void, &mut found) != 0);
            libc::dlopen(found.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD) as usize
        }
    });
    let name = CString::new(name).ok()?;
    // SAFETY: the handle is open for ever, and the name is a C string.
    Some(unsafe { libc::dlsym(*THIS_LIBRARY as _, name.as_ptr()) } as usize).filter(|&address| address != 0)
}

/// A function that says that the double lacks `name`, and fails.
pub fn trap(name: &str) -> usize {
    static FREE: Mutex<std::ops::Range<usize>> = Mutex::new(0..0);
    let name = CString::new(name).expect("symbol names hold no NUL").into_raw() as usize;
    let load_first_argument = [0x48, 0xbf];
    let code =
        [&load_first_argument, &name.to_le_bytes()[..], &jump(report_missing as *const () as usize)].concat();
    let mut free = FREE.lock();
    if free.len() < code.len() {
        let access = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let page =
            unsafe { libc::mmap(null_mut(), PAGE, access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
        assert!(page != libc::MAP_FAILED, "this system forbids writable code");
        *free = page as usize..page as usize + PAGE;
    }
    let address = free.start;
    free.start += code.len();
    // SAFETY: these bytes of the page are writable, and were never handed out.
    unsafe { std::ptr::copy_nonoverlapping(code.as_ptr(), address as *mut u8, code.len()) };
    address
}

unsafe extern "C" fn report_missing(name: *const c_char) -> c_int {
    // SAFETY: `trap` passes a C string that is never freed.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    eprintln!("CUDA double: NOT DOUBLED: {name}");
    record(format!("missing:{name}"));
    Error::NotSupported as c_int
}

/// `movabs r11, target; jmp r11`.
fn jump(target: usize) -> [u8; JUMP_BYTES] {
    let mut code = [0x49, 0xbb, 0, 0, 0, 0, 0, 0, 0, 0, 0x41, 0xff, 0xe3];
    code[2..10].copy_from_slice(&target.to_le_bytes());
    code
}

/// `address` must be the start of at least `code.len()` bytes of code, in pages that no thread is running.
unsafe fn overwrite(address: usize, code: &[u8]) -> Result<()> {
    let page = address / PAGE * PAGE;
    let protect = |access| {
        // SAFETY: no thread is running these pages.
        let failed =
            unsafe { libc::mprotect(page as _, address + code.len() - page, libc::PROT_READ | access) };
        ensure!(failed == 0, "could not patch NCCL in memory: {}", std::io::Error::last_os_error());
        Ok(())
    };
    protect(libc::PROT_WRITE)?;
    // SAFETY: the range is the caller's to change, and is now writable.
    unsafe { std::ptr::copy_nonoverlapping(code.as_ptr(), address as *mut u8, code.len()) };
    protect(libc::PROT_EXEC)
}
