//! Shared libraries, opened for good: providers and drivers leave threads and handlers behind.
//!
//! `libloading` cannot ask for a symbol's version, and libibverbs keeps older layouts under the same names.

use std::ffi::{CStr, CString, c_void};
use std::ptr::NonNull;

pub(crate) struct Library(NonNull<c_void>);

impl Library {
    /// Opens the first of `names` that loads. The error has the loader's words on the last.
    pub fn open(names: &[&str]) -> Result<Self, String> {
        let mut why = String::new();
        for name in names {
            let name = CString::new(*name).map_err(|error| error.to_string())?;
            // SAFETY: the name is a C string, and the message is read before this thread's next loader call.
            unsafe {
                if let Some(handle) = NonNull::new(libc::dlopen(name.as_ptr(), libc::RTLD_NOW)) {
                    return Ok(Self(handle));
                }
                if let Some(message) = NonNull::new(libc::dlerror()) {
                    why = CStr::from_ptr(message.as_ptr()).to_string_lossy().into_owned();
                }
            }
        }
        Err(why)
    }

    /// # Safety
    /// `F` must be the function's pointer type.
    pub unsafe fn function<F: Copy>(&self, name: &str, version: Option<&CStr>) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        let name = CString::new(name).ok()?;
        // SAFETY: the handle is open and the names are C strings; the type is the caller's promise.
        unsafe {
            let address = match version {
                Some(version) => libc::dlvsym(self.0.as_ptr(), name.as_ptr(), version.as_ptr()),
                None => libc::dlsym(self.0.as_ptr(), name.as_ptr()),
            };
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }
}

/// Declares a table of C functions, and a `load` that fills it. An optional function may be missing.
macro_rules! function_table {
    (
        $table:ident;
        required { $($name:ident @ $version:expr => ($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $($extra:ident @ $since:expr => ($($extra_argument:ty),*) -> $extra_result:ty;)* }
    ) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> $extra_result>,)*
        }

        impl $table {
            pub(crate) fn load(names: &[&str]) -> std::result::Result<Self, String> {
                let library = $crate::dl::Library::open(names)?;
                // SAFETY: each type is the one that the library's header declares.
                unsafe {
                    Ok(Self {
                        $($name: library
                            .function(stringify!($name), $version)
                            .ok_or(concat!("the library lacks ", stringify!($name)))?,)*
                        $($extra: library.function(stringify!($extra), $since),)*
                    })
                }
            }
        }
    };
}

pub(crate) use function_table;
