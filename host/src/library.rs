use std::ffi::{CStr, CString, c_char, c_void};
use std::path::PathBuf;
use std::ptr::{self, NonNull};

/// An open shared library.
pub(crate) struct Library(NonNull<c_void>);

// SAFETY: the loader's handles may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: as for `Send`.
unsafe impl Sync for Library {}

/// The start of glibc's `link_map`.
#[repr(C)]
struct LinkMap {
    load_bias: usize,
    path: *const c_char,
}

impl Library {
    /// Opens `name` with NCCL's flags, or gives the loader's complaint.
    pub fn open(name: &str) -> Result<Self, String> {
        let name = CString::new(name).map_err(|error| error.to_string())?;
        // SAFETY: the name is a C string. Running the library's constructors is what the caller asked for.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        // SAFETY: after a failure `dlerror` gives a C string that lasts until this thread's next call.
        NonNull::new(handle).map(Self).ok_or_else(|| unsafe { text(libc::dlerror()) }.unwrap_or_default())
    }

    /// Opens what NCCL would for `NCCL_<KIND>_PLUGIN=value`.
    pub fn open_plugin(kind: &str, value: &str) -> Result<Self, String> {
        Self::open(value).or_else(|first| {
            if value.contains('/') || (value.starts_with("lib") && value.ends_with(".so")) {
                return Err(first);
            }
            Self::open(&format!("libnccl-{kind}-{value}.so")).map_err(|second| format!("{first}; {second}"))
        })
    }

    /// The address of an exported symbol.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open and the name is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }

    /// The first of `versions` whose table is exported, with that table.
    pub fn first_of<V: Copy>(
        &self,
        versions: &[V],
        symbol: fn(V) -> &'static CStr,
    ) -> Result<(NonNull<c_void>, V), String> {
        versions.iter().find_map(|&version| Some((self.symbol(symbol(version))?, version))).ok_or_else(|| {
            let symbols: Vec<_> = versions.iter().map(|&version| symbol(version).to_string_lossy()).collect();
            format!("{} does not export {}", self.path().display(), symbols.join(" or "))
        })
    }

    /// The file that the loader chose.
    pub fn path(&self) -> PathBuf {
        // SAFETY: the loader keeps the name while the library is open.
        unsafe { text(self.link_map().path) }.unwrap_or_default().into()
    }

    /// What to add to an address in the file to get the one in memory.
    pub fn load_bias(&self) -> usize {
        self.link_map().load_bias
    }

    fn link_map(&self) -> &LinkMap {
        let mut map: *const LinkMap = ptr::null();
        // SAFETY: this request stores one pointer, to a map that lives while the library is open.
        unsafe {
            libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut map).cast());
            map.as_ref().expect("an open library has a link map")
        }
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and whatever uses the library holds this object.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

/// Opens what NCCL would for `NCCL_<KIND>_PLUGIN=name`, for good. It gives the file, and each version of that kind's
/// table in it, newest first, whether or not this crate can call it.
pub fn exports(kind: &str, name: &str) -> Result<(PathBuf, Vec<u32>), String> {
    const NEWEST: u32 = 40;
    let library = Box::leak(Box::new(Library::open_plugin(kind, name)?));
    let stem = match kind {
        "net" => "ncclNetPlugin",
        "rma" => "ncclRmaPlugin",
        "gin" => "ncclGinPlugin",
        _ => "ncclProfiler",
    };
    let is_exported = |version: &u32| {
        CString::new(format!("{stem}_v{version}")).is_ok_and(|symbol| library.symbol(&symbol).is_some())
    };
    Ok((library.path(), (1..=NEWEST).rev().filter(is_exported).collect()))
}

/// Copies a C string.
///
/// # Safety
/// `string` is null or a C string.
pub(crate) unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned())
}
