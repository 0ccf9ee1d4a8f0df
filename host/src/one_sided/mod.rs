//! Loads an RMA or GIN table, and makes its teams and windows as NCCL would.
//!
//! A [`Plugin`] has [`Communicator`]s, whose [`Listener`]s become [`Team`]s. Each object keeps the library loaded and
//! closes when dropped, in whatever order the caller drops them, as NCCL's orders differ too.

mod team;

use std::ffi::{CStr, c_void};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
pub use team::{Caller, Listener, Team, Window};

use crate::builtin::{self, LastError};
use crate::error::{check, required};
use crate::library::{Library, text};
use crate::net::{int, sole};
use crate::sys::net::Opaque;
use crate::sys::{Logger, Status, gin, rma};
use crate::{Error, Properties, Result, log};

/// One of the one-sided tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    RmaV13,
    RmaV14,
    RmaV15,
    GinV13,
    GinV14,
}

impl Version {
    /// In the order that NCCL looks for them.
    pub const RMA: [Self; 3] = [Self::RmaV15, Self::RmaV14, Self::RmaV13];
    /// Likewise.
    pub const GIN: [Self; 2] = [Self::GinV14, Self::GinV13];

    fn symbol(self) -> &'static CStr {
        match self {
            Self::RmaV13 => c"ncclRmaPlugin_v13",
            Self::RmaV14 => c"ncclRmaPlugin_v14",
            Self::RmaV15 => c"ncclRmaPlugin_v15",
            Self::GinV13 => c"ncclGinPlugin_v13",
            Self::GinV14 => c"ncclGinPlugin_v14",
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Table {
    /// RMA's or GIN's.
    V13(rma::TableV13),
    RmaV14(rma::TableV14),
    RmaV15(rma::TableV15),
    GinV14(gin::TableV14),
}

/// A field that every table has, with one type.
macro_rules! common {
    ($plugin:expr, $field:ident) => {
        match $plugin.table() {
            $crate::one_sided::Table::V13(table) => table.$field,
            $crate::one_sided::Table::RmaV14(table) => table.$field,
            $crate::one_sided::Table::RmaV15(table) => table.$field,
            $crate::one_sided::Table::GinV14(table) => table.$field,
        }
    };
}
pub(crate) use common;

/// A loaded RMA or GIN table.
#[derive(Clone)]
pub struct Plugin(Arc<Loaded>);

struct Loaded {
    table: Table,
    version: Version,
    last_error: Option<LastError>,
    logger: Logger,
    _library: Library,
}

// SAFETY: a table holds only function pointers and a name that nobody writes.
unsafe impl Send for Loaded {}

impl Plugin {
    /// Loads the first of `versions` from the library that NCCL would open for `name`: a path, a file name or a
    /// suffix. The versions are all RMA's or all GIN's.
    pub fn load(name: impl AsRef<Path>, versions: &[Version]) -> Result<Self> {
        let kind = if versions.iter().all(|version| Version::GIN.contains(version)) { "gin" } else { "rma" };
        let name = name.as_ref().to_string_lossy();
        let failed = |reason| Error::Load { name: format!("{kind} plugin {name}"), reason };
        let library = Library::open_plugin(kind, &name).map_err(failed)?;
        let (table, version) = library.first_of(versions, Version::symbol).map_err(failed)?;
        // SAFETY: the symbol's name says which table it is.
        Ok(unsafe { Self::new(library, table, version, None) })
    }

    /// Loads `ncclRmaIbProxy`, under the conditions of [`Net::builtin`](crate::Net::builtin).
    pub fn builtin_rma(nccl: impl AsRef<Path>) -> Result<Self> {
        let nccl = nccl.as_ref().to_string_lossy();
        let failed = |reason| Error::Load { name: format!("NCCL's own RMA transport from {nccl}"), reason };
        let (library, last_error) = builtin::open(&nccl).map_err(failed)?;
        let version = match builtin::release(&library).map_err(failed)? {
            (2, 30) => Version::RmaV14,
            (2, 31) => Version::RmaV15,
            (major, minor) => return Err(failed(format!("it is NCCL {major}.{minor}, not 2.30.7 to 2.31"))),
        };
        let table = builtin::find_rma(&library).map_err(failed)?;
        // SAFETY: a built-in table has the newest layout that its release knows.
        Ok(unsafe { Self::new(library, table, version, last_error) })
    }

    /// Makes the calls seem to come from this `libnccl.so.2`, for a plugin that asks which release is calling.
    /// Lines then go to that library's logger, and not to [`log`].
    pub fn called_by(self, nccl: impl AsRef<Path>) -> Result<Self> {
        const LOGGER: &str = "_Z12ncclDebugLog17ncclDebugLogLevelmPKciS1_z";
        let nccl = nccl.as_ref().to_string_lossy();
        let failed = |reason| Error::Load { name: format!("NCCL's logger from {nccl}"), reason };
        let (library, last_error) = builtin::open(&nccl).map_err(failed)?;
        let logger = builtin::hidden_symbol(&library, LOGGER).map_err(failed)?;
        // SAFETY: the symbol's name spells out this signature, and the library stays loaded.
        let logger = unsafe { std::mem::transmute::<NonNull<c_void>, Logger>(logger) };
        Ok(Self(Arc::new(Loaded { last_error, logger, ..sole(self.0, "the plugin is in use")? })))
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
                Version::RmaV13 | Version::GinV13 => Table::V13(table.cast().read()),
                Version::RmaV14 => Table::RmaV14(table.cast().read()),
                Version::RmaV15 => Table::RmaV15(table.cast().read()),
                Version::GinV14 => Table::GinV14(table.cast().read()),
            }
        };
        Self(Arc::new(Loaded {
            table,
            version,
            last_error,
            logger: log::braid_host_logger,
            _library: library,
        }))
    }

    /// The name that NCCL logs.
    pub fn name(&self) -> String {
        // SAFETY: a table's name is a C string.
        unsafe { text(common!(self, name)) }.unwrap_or_default()
    }

    /// The version of the table in use.
    pub fn version(&self) -> Version {
        self.0.version
    }

    /// Calls `getGinProperties`, which only GIN's version 14 has.
    pub fn gin_properties(&self) -> Result<gin::Properties> {
        let Table::GinV14(table) = self.table() else { return Err(Error::Missing("getGinProperties")) };
        let (get, mut properties) =
            (required("getGinProperties", table.get_gin_properties)?, Default::default());
        // SAFETY: the pointer is to a local.
        self.check("getGinProperties", unsafe { get(&mut properties) }).map(|()| properties)
    }

    /// Makes the context of the communicator with hash `comm_id`.
    pub fn init(&self, comm_id: u64) -> Result<Communicator> {
        let (init, mut raw) = (required("init", common!(self, init))?, ptr::null_mut());
        // SAFETY: the pointer is to a local, and the logger lasts for ever.
        self.check("init", unsafe { init(&mut raw, comm_id, Some(self.0.logger)) })?;
        Ok(Communicator(Object::new(self, raw, "finalize", common!(self, finalize))))
    }

    #[inline]
    pub(crate) fn table(&self) -> &Table {
        &self.0.table
    }

    #[inline]
    pub(crate) fn check(&self, call: &'static str, status: Status) -> Result<()> {
        check(&self.0.last_error, call, status)
    }
}

/// One communicator's use of a table.
pub struct Communicator(Object);

impl Communicator {
    /// Calls `devices`.
    pub fn devices(&self) -> Result<usize> {
        let (plugin, mut count) = (&self.0.plugin, -1);
        // SAFETY: the pointer is to a local.
        plugin.check("devices", unsafe { required("devices", common!(plugin, devices))?(&mut count) })?;
        count.try_into().map_err(|_| Error::Contract(format!("devices gave a count of {count}")))
    }

    /// Calls `getProperties`.
    pub fn properties(&self, device: usize) -> Result<Properties> {
        let plugin = &self.0.plugin;
        Properties::ask(common!(plugin, get_properties), int(device)?, &plugin.0.last_error)
    }

    /// Calls `finalize`.
    pub fn finalize(mut self) -> Result<()> {
        self.0.close()
    }

    /// Calls `finalize` twice, as NCCL does when it passes over a GIN plugin and finds no other.
    pub fn finalize_twice(mut self) -> Result<()> {
        let closer = self.0.closer;
        self.0.close()?;
        self.0.closer = closer;
        self.0.close()
    }

    /// Never calls `finalize`, as some releases do not.
    pub fn abandon(mut self) {
        self.0.abandon();
    }
}

/// An object of the plugin's, with the call that frees it.
pub(crate) struct Object {
    pub raw: Opaque,
    pub plugin: Plugin,
    closer: Option<(&'static str, rma::OnObject)>,
}

// SAFETY: NCCL makes, uses and closes these objects on different threads.
unsafe impl Send for Object {}
// SAFETY: as for `Send`. The calls that NCCL makes from one thread at a time take `&mut` of a wrapper.
unsafe impl Sync for Object {}

impl Object {
    pub fn new(plugin: &Plugin, raw: Opaque, name: &'static str, call: Option<rma::OnObject>) -> Self {
        Self { raw, plugin: plugin.clone(), closer: call.map(|call| (name, call)) }
    }

    pub fn close(&mut self) -> Result<()> {
        let Some((name, call)) = self.closer.take() else { return Ok(()) };
        // SAFETY: the call belongs to this kind of object, and `take` lets it happen once.
        self.plugin.check(name, unsafe { call(self.raw) })
    }

    pub fn abandon(&mut self) {
        self.closer = None;
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // A caller that wants the answer calls `close`.
        let _ = self.close();
    }
}
