//! Under `LD_PRELOAD`, sends the C library's path calls for the fake's part of sysfs to its tree.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::host_directory;

/// These come from the tree even where it lacks them, which hides the machine's own.
const REPLACED: [&str; 3] =
    ["/sys/class/infiniband", "/sys/kernel/mm/memory_peers", "/sys/module/nvidia_peermem"];
/// Here the tree adds to what the machine has.
const OVERLAID: [&str; 4] =
    ["/sys/class/net/", "/sys/class/pci_bus/", "/sys/bus/pci/devices/", "/sys/devices/pci"];

/// The C library's own function.
macro_rules! real {
    ($name:expr, fn($($type:ty),*) -> $result:ty) => {{
        static FOUND: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
        if FOUND.load(Relaxed).is_null() {
            let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY);
            FOUND.store(libc::dlsym(library, $name.as_ptr()), Relaxed);
        }
        std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $result>(FOUND.load(Relaxed))
    }};
}

unsafe fn redirect(path: *const c_char) -> Option<CString> {
    // SAFETY: a path that is not null is a C string.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?.to_bytes();
    let under = |prefixes: &[&str]| prefixes.iter().any(|prefix| path.starts_with(prefix.as_bytes()));
    let replaced = under(&REPLACED);
    if !replaced && !under(&OVERLAID) {
        return None;
    }
    let moved = CString::new([host_directory()?.as_os_str().as_bytes(), path].concat()).ok()?;
    // SAFETY: `moved` is a C string.
    (replaced || unsafe { libc::access(moved.as_ptr(), libc::F_OK) } == 0).then_some(moved)
}

macro_rules! redirected {
    ($($name:ident = $real:literal($($dir:ident,)? @ $(, $arg:ident: $type:ty)*) -> $result:ty;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($dir: c_int,)? path: *const c_char $(, $arg: $type)*) -> $result {
            // SAFETY: the C library's function gets the caller's arguments, with one C string for another.
            unsafe {
                let moved = redirect(path);
                let real = real!($real, fn($(redirected!(@int $dir),)? *const c_char $(, $type)*) -> $result);
                real($($dir,)? moved.as_deref().map_or(path, CStr::as_ptr) $(, $arg)*)
            }
        }
    )*};
    (@int $dir:ident) => { c_int };
}

redirected! {
    fake_fopen = c"fopen"(@, mode: *const c_char) -> *mut c_void;
    fake_fopen64 = c"fopen64"(@, mode: *const c_char) -> *mut c_void;
    fake_opendir = c"opendir"(@) -> *mut c_void;
    fake_access = c"access"(@, mode: c_int) -> c_int;
    fake_readlink = c"readlink"(@, out: *mut c_char, size: usize) -> isize;
    fake_stat = c"stat"(@, out: *mut c_void) -> c_int;
    fake_stat64 = c"stat64"(@, out: *mut c_void) -> c_int;
    fake_lstat = c"lstat"(@, out: *mut c_void) -> c_int;
    fake_lstat64 = c"lstat64"(@, out: *mut c_void) -> c_int;
    fake_statx = c"statx"(dir, @, flags: c_int, mask: c_uint, out: *mut c_void) -> c_int;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_openat(dir: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the C library gets the caller's arguments, and only a descriptor of our own is closed.
    unsafe {
        let open = real!(c"openat", fn(c_int, *const c_char, c_int, c_uint) -> c_int);
        let Some(moved) = redirect(path) else { return open(dir, path, flags, mode) };
        let fd = open(dir, moved.as_ptr(), flags, mode);
        let mut about: libc::stat = std::mem::zeroed();
        if fd >= 0
            && libc::fstat(fd, &mut about) == 0
            && about.st_mode & libc::S_IFMT == libc::S_IFREG
            && about.st_size == 0
        {
            // An unreadable attribute opens, and reading it gives EINVAL. So does an epoll descriptor.
            libc::close(fd);
            return libc::epoll_create1(libc::EPOLL_CLOEXEC);
        }
        fd
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the same contract.
    unsafe { fake_openat(libc::AT_FDCWD, path, flags, mode) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_realpath(path: *const c_char, out: *mut c_char) -> *mut c_char {
    // SAFETY: the C library gets the caller's arguments. Its result is a C string, which only shrinks.
    unsafe {
        let resolve = real!(c"realpath", fn(*const c_char, *mut c_char) -> *mut c_char);
        let Some(moved) = redirect(path) else { return resolve(path, out) };
        let resolved = resolve(moved.as_ptr(), out);
        if !resolved.is_null() {
            let tail = resolved.add(moved.count_bytes() - libc::strlen(path));
            std::ptr::copy(tail, resolved, libc::strlen(tail) + 1);
        }
        resolved
    }
}
