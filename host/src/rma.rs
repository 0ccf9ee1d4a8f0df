//! The data calls of an RMA table, or of GIN's version 13. They allocate nothing.

use std::ffi::c_int;
use std::ptr;

use crate::error::required;
use crate::net::int;
use crate::one_sided::{Object, Table, Team, Window, common};
use crate::sys::gin::ConfigV13;
use crate::sys::net::Opaque;
pub use crate::sys::rma::{Config, MR_SIGNAL_NEVER_RESET, MR_STRICT_ORDER};
use crate::sys::rma::{Flush, OnObject, SIGNAL_ADD, SIGNAL_INCREMENT, Test};
use crate::{Error, Result, wait};

/// What NCCL's host API asks for.
pub const ONE_CONTEXT: Config = Config { n_contexts: 1, traffic_class: c_int::MIN, rank_stride: 1 };

/// A byte in a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    window: usize,
    offset: u64,
}

impl Place {
    /// What NCCL passes for the payload of a signal that has none.
    pub const NOWHERE: Self = Self { window: 0, offset: 0 };

    /// A place as a kernel might name it.
    ///
    /// # Safety
    /// The plugin checks the handles that it is given. NCCL's own transport does not.
    pub unsafe fn forged(window: usize, offset: u64) -> Self {
        Self { window, offset }
    }
}

impl Window {
    /// The byte at `offset`, at whichever rank an operation means. Checking it is left to the plugin.
    #[inline]
    pub fn at(&self, offset: usize) -> Place {
        Place { window: self.handle(), offset: offset as u64 }
    }
}

/// The bytes of a put or a get.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub from: Place,
    pub to: Place,
    pub len: usize,
}

impl Transfer {
    /// For a signal alone.
    pub const NOTHING: Self = Self { from: Place::NOWHERE, to: Place::NOWHERE, len: 0 };
}

/// An add to a word at the peer.
#[derive(Clone, Copy, Debug)]
pub struct Signal {
    pub at: Place,
    /// `None` is NCCL's increment, which is sent with a value that must be ignored.
    pub add: Option<u64>,
    /// Version 13 has no weak signals.
    pub strong: bool,
}

/// An operation in flight. It must not be tested again once it is done.
#[derive(Debug)]
#[must_use]
pub struct Request(usize);

/// What one `createContext` made. One thread at a time drives it.
pub struct Context {
    object: Object,
    table: Table,
    flush: Option<Flush>,
    test: Test,
    progress: Option<OnObject>,
    /// Which of the configuration's contexts the next operations go to.
    pub index: c_int,
    team: Team,
}

// SAFETY: a table holds only function pointers and a name that nobody writes.
unsafe impl Send for Context {}

/// Makes a put or a get by whichever version the table has. `$v13` and `$v14` are those versions' further arguments.
macro_rules! transfer {
    ($self:ident.$field:ident, $name:literal, $peer:ident, $bytes:ident, ($($v13:expr),*), ($($v14:expr),*)) => {{
        let (Transfer { from, to, len }, mut request) = ($bytes, ptr::null_mut());
        let (raw, index, peer) = ($self.object.raw, $self.index, int($peer)?.cast_unsigned());
        let (source, target) = (from.window as Opaque, to.window as Opaque);
        // SAFETY: the context is open, windows are the plugin's own or it checks them, and `request` is a local.
        let status = unsafe {
            match &$self.table {
                Table::V13(table) => required($name, table.$field)?(
                    raw, index, from.offset, source, len, to.offset, target, peer, $($v13,)* &mut request
                ),
                Table::RmaV14(table) => required($name, table.$field)?(
                    raw, index, from.offset, source, len, to.offset, target, peer, $($v13,)* $($v14,)* &mut request
                ),
                Table::RmaV15(table) => required($name, table.$field)?(
                    raw, index, from.offset, source, len, to.offset, target, peer, $($v13,)* $($v14,)* 0, &mut request
                ),
                Table::GinV14(_) => return Err(Error::Missing($name)),
            }
        };
        $self.object.plugin.check($name, status)?;
        if request.is_null() {
            return Err(Error::Contract(concat!($name, " succeeded without a request").into()));
        }
        Ok(Request(request.expose_provenance()))
    }};
}

impl Context {
    /// Calls `createContext`. Collective.
    pub fn new(team: &Team, config: Config) -> Result<Self> {
        let (Object { raw: on, plugin, .. }, mut raw) = (team.object(), ptr::null_mut());
        let Config { n_contexts, traffic_class, .. } = config;
        let v13 = ConfigV13 { n_signals: 0, n_counters: 0, n_contexts, queue_depth: 0, traffic_class };
        macro_rules! create {
            ($table:ident, $($argument:expr),*) => {{
                // SAFETY: the team is open, and the other pointers are to locals.
                let status = unsafe { required("createContext", $table.create_context)?(*on, $($argument),*) };
                (status, $table.iflush, $table.test, $table.progress)
            }};
        }
        let (status, flush, test, progress) = match plugin.table() {
            Table::V13(table) => create!(table, &v13, &mut raw, &mut ptr::null_mut()),
            Table::RmaV14(table) => create!(table, &config, &mut raw),
            Table::RmaV15(table) => create!(table, &config, &mut raw),
            Table::GinV14(_) => return Err(Error::Missing("data calls")),
        };
        plugin.check("createContext", status)?;
        let object = Object::new(plugin, raw, "destroyContext", common!(plugin, destroy_context));
        let (table, test) = (*plugin.table(), required("test", test)?);
        Ok(Self { object, table, flush, test, progress, index: 0, team: team.clone() })
    }

    /// Calls `iput`.
    #[inline]
    pub fn put(&mut self, peer: usize, bytes: Transfer) -> Result<Request> {
        transfer!(self.iput, "iput", peer, bytes, (), ())
    }

    /// Calls `iputSignal`.
    #[inline]
    pub fn put_signal(&mut self, peer: usize, bytes: Transfer, signal: Signal) -> Result<Request> {
        let Signal { at, add, strong } = signal;
        let (value, operation) = add.map_or((0xdead, SIGNAL_INCREMENT), |add| (add, SIGNAL_ADD));
        let window = at.window as Opaque;
        transfer!(
            self.iput_signal,
            "iputSignal",
            peer,
            bytes,
            (at.offset, window, value, operation),
            (strong)
        )
    }

    /// Calls `iget`. The source is the peer's.
    #[inline]
    pub fn get(&mut self, peer: usize, bytes: Transfer) -> Result<Request> {
        transfer!(self.iget, "iget", peer, bytes, (), ())
    }

    /// Calls `iflush`. `None` means that there is nothing to wait for.
    pub fn flush(&mut self, window: Option<&Window>) -> Result<Option<Request>> {
        let (flush, mut request) = (required("iflush", self.flush)?, ptr::null_mut());
        let (window, rank) =
            (window.map_or(0, Window::handle) as Opaque, int(self.team.rank())?.cast_unsigned());
        // SAFETY: the context is open, and `request` is a local.
        let status = unsafe { flush(self.object.raw, self.index, window, rank, &mut request) };
        self.object.plugin.check("iflush", status)?;
        Ok((!request.is_null()).then(|| Request(request.expose_provenance())))
    }

    /// Calls `test`.
    #[inline]
    pub fn test(&mut self, request: &mut Request) -> Result<bool> {
        assert!(request.0 != 0, "the request is done already");
        let mut done = 0;
        // SAFETY: the request is in flight, and `done` is a local.
        let status = unsafe { (self.test)(self.team.object().raw, request.0 as Opaque, &mut done) };
        self.object.plugin.check("test", status)?;
        if done != 0 {
            request.0 = 0;
        }
        Ok(done != 0)
    }

    /// Calls only `test` until the request is done, as NCCL does for its own flush.
    pub fn wait(&mut self, mut request: Request) -> Result<()> {
        wait("an RMA request", || Ok(self.test(&mut request)?.then_some(())))
    }

    /// Calls `rmaProgress`, if the table has one.
    #[inline]
    pub fn progress(&mut self) -> Result<()> {
        let Some(progress) = self.progress else { return Ok(()) };
        // SAFETY: the context is open.
        self.object.plugin.check("rmaProgress", unsafe { progress(self.object.raw) })
    }

    /// Calls `queryLastError`, if the table has one.
    pub fn has_failed(&self) -> Result<bool> {
        let (plugin, mut failed) = (&self.object.plugin, false);
        if let Some(query) = common!(plugin, query_last_error) {
            // SAFETY: the context is open, and `failed` is a local.
            plugin.check("queryLastError", unsafe { query(self.object.raw, &mut failed) })?;
        }
        Ok(failed)
    }

    /// Calls `destroyContext`.
    pub fn destroy(mut self) -> Result<()> {
        self.object.close()
    }

    /// Leaves the context for `closeColl`.
    pub fn abandon(mut self) {
        self.object.abandon();
    }
}
