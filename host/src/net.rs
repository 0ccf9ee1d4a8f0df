use std::ffi::{CStr, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::builtin::{self, LastError};
use crate::error::{check, required};
use crate::library::{Library, text};
use crate::properties::Raw;
use crate::sys::net::{
    CommCalls, CommConfig, GetProperties, MakeVDevice, Opaque, TableV10, TableV11, TableV12, VDeviceProps,
};
use crate::sys::{self, Status};
use crate::{Builtin, Context, Error, Properties, Result, log};

/// A version of the net table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    V10,
    V11,
    V12,
}

impl Version {
    /// Every version, in the order that NCCL looks for them.
    pub const ALL: [Self; 3] = [Self::V12, Self::V11, Self::V10];

    fn symbol(self) -> &'static CStr {
        match self {
            Self::V10 => c"ncclNetPlugin_v10",
            Self::V11 => c"ncclNetPlugin_v11",
            Self::V12 => c"ncclNetPlugin_v12",
        }
    }
}

pub(crate) enum Table {
    V10(TableV10),
    V11(TableV11),
    V12(TableV12),
}

/// Evaluates `$body` on a table of any version, or `$old` on v10 and `$new` on those with contexts.
macro_rules! by_version {
    ($table:expr, $name:ident => $body:expr) => {
        by_version!($table, $name => $body, $name => $body)
    };
    ($table:expr, $v10:pat => $old:expr, $name:ident => $new:expr) => {
        match $table {
            $crate::net::Table::V10($v10) => $old,
            $crate::net::Table::V11($name) => $new,
            $crate::net::Table::V12($name) => $new,
        }
    };
}
pub(crate) use by_version;

/// A loaded net table. The library is closed when this, its clones and all that they made are gone.
#[derive(Clone)]
pub struct Net(Arc<Loaded>);

struct Loaded {
    table: Table,
    version: Version,
    last_error: Option<LastError>,
    /// A v10 table is initialised once, however many communicators use it.
    v10_ready: Mutex<bool>,
    library: Library,
}

// SAFETY: a table holds only function pointers and a name that nobody writes.
unsafe impl Send for Loaded {}

impl Net {
    /// Loads the table that NCCL would for `NCCL_NET_PLUGIN=name`: a path, a file name or a suffix.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::load_first(name.as_ref(), &Version::ALL)
    }

    /// Like [`Net::load`], for an NCCL that knows only `version`.
    pub fn load_version(name: impl AsRef<Path>, version: Version) -> Result<Self> {
        Self::load_first(name.as_ref(), &[version])
    }

    fn load_first(name: &Path, versions: &[Version]) -> Result<Self> {
        let name = name.to_string_lossy();
        let failed = |reason| Error::Load { name: format!("net plugin {name}"), reason };
        let library = Library::open_plugin("net", &name).map_err(failed)?;
        let (table, version) = library.first_of(versions, Version::symbol).map_err(failed)?;
        // SAFETY: the symbol's name says which table it is.
        Ok(unsafe { Self::new(library, table, version, None) })
    }

    /// Loads a transport of the NCCL at `nccl`, which must have its symbol table.
    ///
    /// That NCCL stays loaded, reads each variable once per process, and must not also run communicators.
    /// It logs by `NCCL_DEBUG`, not to [`log`].
    pub fn builtin(nccl: impl AsRef<Path>, which: Builtin) -> Result<Self> {
        let nccl = nccl.as_ref().to_string_lossy();
        let failed = |reason| Error::Load { name: format!("NCCL's own transport from {nccl}"), reason };
        let (library, last_error) = builtin::open(&nccl).map_err(failed)?;
        let (table, version) = builtin::find(&library, which).map_err(failed)?;
        // SAFETY: `find` gave the table's version.
        Ok(unsafe { Self::new(library, table, version, last_error) })
    }

    /// # Safety
    /// `table` is a table of `version` in `library`.
    unsafe fn new(
        library: Library,
        table: NonNull<c_void>,
        version: Version,
        last_error: Option<LastError>,
    ) -> Self {
        // SAFETY: the caller's promise.
        let table = unsafe {
            match version {
                Version::V10 => Table::V10(table.cast().read()),
                Version::V11 => Table::V11(table.cast().read()),
                Version::V12 => Table::V12(table.cast().read()),
            }
        };
        Self(Arc::new(Loaded { table, version, last_error, v10_ready: Mutex::new(false), library }))
    }

    /// The name that `NCCL_NET` is compared with.
    pub fn name(&self) -> String {
        // SAFETY: a table's name is a C string.
        unsafe { text(by_version!(self.table(), table => table.name)) }.unwrap_or_default()
    }

    /// The version of the table in use.
    pub fn version(&self) -> Version {
        self.0.version
    }

    /// The file that the table came from.
    pub fn path(&self) -> PathBuf {
        self.0.library.path()
    }

    /// Makes the context of a communicator that has no traffic class.
    pub fn init(&self) -> Result<Context> {
        self.init_with(0, -1)
    }

    /// Makes the context of the communicator with hash `comm_id`.
    pub fn init_with(&self, comm_id: u64, traffic_class: c_int) -> Result<Context> {
        let config = CommConfig { traffic_class };
        let (logger, profiler) = (Some(log::braid_host_logger as _), Some(no_profiler as _));
        let mut raw = ptr::null_mut();
        by_version!(self.table(),
            table => {
                let mut ready = self.0.v10_ready.lock();
                if !*ready {
                    // SAFETY: both callbacks last for ever.
                    self.check("init", unsafe { required("init", table.init)?(logger, profiler) })?;
                    *ready = true;
                }
            },
            table => {
                let init = required("init", table.init)?;
                // SAFETY: the pointers are to locals, and both callbacks last for ever.
                self.check("init", unsafe { init(&mut raw, comm_id, &config, logger, profiler) })?;
            }
        );
        Ok(Context::new(self.clone(), raw, config))
    }

    /// Closes the library, as NCCL does after its last communicator.
    pub fn unload(self) -> Result<()> {
        sole(self.0, "the library still has a context or a clone").map(drop)
    }

    pub(crate) fn table(&self) -> &Table {
        &self.0.table
    }

    pub(crate) fn comm_calls(&self) -> CommCalls {
        by_version!(self.table(), table => table.comm)
    }

    #[inline]
    pub(crate) fn check(&self, call: &'static str, status: Status) -> Result<()> {
        check(&self.0.last_error, call, status)
    }

    pub(crate) fn properties<P: Raw>(
        &self,
        get: Option<GetProperties<P>>,
        device: c_int,
    ) -> Result<Properties> {
        Properties::ask(get, device, &self.0.last_error)
    }

    pub(crate) fn fuse<const N: usize>(
        &self,
        make: Option<MakeVDevice<N>>,
        members: &[usize],
    ) -> Result<usize> {
        if members.len() > N {
            return Err(Error::Usage(format!("this table fuses at most {N} devices, not {}", members.len())));
        }
        let mut props = VDeviceProps { ndevs: int(members.len())?, devs: [0; N] };
        for (slot, &member) in props.devs.iter_mut().zip(members) {
            *slot = int(member)?;
        }
        let mut device = -1;
        // SAFETY: the pointers are to locals.
        self.check("makeVDevice", unsafe { required("makeVDevice", make)?(&mut device, &props) })?;
        usize::try_from(device).map_err(|_| Error::Contract(format!("makeVDevice gave device {device}")))
    }
}

/// The callback of a job with no profiler, which leaves the event slot alone.
extern "C" fn no_profiler(_: *mut Opaque, _: c_int, _: Opaque, _: i64, _: Opaque) -> Status {
    sys::SUCCESS
}

/// A count or an index as NCCL passes it.
#[inline]
pub(crate) fn int(value: usize) -> Result<c_int> {
    c_int::try_from(value).map_err(|_| Error::Usage(format!("{value} does not fit NCCL's int")))
}

/// Takes an object in order to close it, which NCCL does only after closing its children.
pub(crate) fn sole<T>(object: Arc<T>, otherwise: &str) -> Result<T> {
    Arc::into_inner(object).ok_or_else(|| Error::Usage(otherwise.to_owned()))
}

/// An object of the plugin's, with the call that frees it.
pub(crate) struct Owned {
    pub raw: Opaque,
    pub net: Net,
    close: Option<(&'static str, sys::net::Close)>,
}

// SAFETY: NCCL makes, uses and closes these objects on different threads. The calls that it makes from one
// thread at a time take `&mut` of a wrapper.
unsafe impl Send for Owned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Owned {}

impl Owned {
    pub fn new(net: &Net, raw: Opaque, name: &'static str, close: Option<sys::net::Close>) -> Self {
        Self { raw, net: net.clone(), close: close.map(|close| (name, close)) }
    }

    pub fn close(&mut self) -> Result<()> {
        // SAFETY: the call belongs to this kind of object, and `take` lets it happen once.
        self.close.take().map_or(Ok(()), |(name, close)| self.net.check(name, unsafe { close(self.raw) }))
    }

    /// Leaves the object to the plugin.
    pub fn abandon(&mut self) {
        self.close = None;
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // A caller that wants the answer calls `close`.
        let _ = self.close();
    }
}
