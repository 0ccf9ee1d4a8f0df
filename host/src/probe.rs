//! A look into a library that calls nothing in it.

use std::ffi::{CString, c_char};
use std::path::PathBuf;

use crate::library::{Library, text};

/// An open library. Errors are in the loader's own words.
pub struct Probe(Library);

impl Probe {
    /// Opens a path or a file name.
    pub fn library(name: &str) -> Result<Self, String> {
        Library::open(name).map(Self)
    }

    /// Opens what NCCL would for `NCCL_<KIND>_PLUGIN=value`.
    pub fn plugin(kind: &str, value: &str) -> Result<Self, String> {
        Library::open_plugin(kind, value).map(Self)
    }

    /// The file that the loader chose.
    pub fn path(&self) -> PathBuf {
        self.0.path()
    }

    /// The name in a plugin's table, such as `ncclNetPlugin_v12`, if the library exports it.
    pub fn table_name(&self, table: &str) -> Option<String> {
        let table = self.0.symbol(&CString::new(table).ok().filter(|_| table.starts_with("nccl"))?)?;
        // SAFETY: each of NCCL's tables, in every version, opens with a name that is null or a C string.
        Some(unsafe { text(table.cast::<*const c_char>().read()) }.unwrap_or_default())
    }
}
