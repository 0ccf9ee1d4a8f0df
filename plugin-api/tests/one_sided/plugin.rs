//! A plugin that only writes down what it is asked, in safe Rust.
#![deny(unsafe_code)]

use std::ffi::CStr;
use std::sync::Mutex;
use std::task::Poll;

use nccl_plugin_api::gin::{self, Backend, DeviceHandle, Gin};
use nccl_plugin_api::net::{Handle, Memory, Properties};
use nccl_plugin_api::one_sided::{Nccl, OneSided, Roster, Window, WindowOptions};
use nccl_plugin_api::rma::{self, REQUEST_BITS, Request, Rma, Route, Signal, Transfer};
use nccl_plugin_api::{Error, ErrorKind, Result};

pub static DIARY: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// A put to this rank fails, and one to the next panics.
pub const BAD_PEER: u32 = 7;
/// The largest request, which is the only one that is ever done.
const PUT: Request = (1 << REQUEST_BITS) - 1;

fn note(text: String) {
    DIARY.lock().unwrap().push(text);
}

pub struct Named(&'static str);

impl Drop for Named {
    fn drop(&mut self) {
        note(format!("drop {}", self.0));
    }
}

impl OneSided for Named {
    const NAME: &'static CStr = c"Diary";

    type Listener = Named;
    type Team = Named;
    type Context = Named;

    fn open(_: &Nccl) -> Result<Self> {
        Ok(Self("plugin"))
    }

    fn devices(&self) -> usize {
        2
    }

    fn properties(&self, device: usize) -> Result<Properties> {
        let mut properties = Properties::new("diary");
        properties.max_group = 2 + device;
        Ok(properties)
    }

    fn listen(&self, _: u64, _: usize) -> Result<(Named, Handle)> {
        Ok((Self("listener"), [1; _]))
    }

    fn connect(&self, _: &mut Named, roster: &Roster<'_>) -> Result<Named> {
        note(format!("rank {} of {}, host API {}", roster.rank, roster.handles.len(), roster.host_api));
        Ok(Self("team"))
    }

    fn register(_: &Named, memory: Memory<'_>, options: WindowOptions) -> Result<Window> {
        note(format!("register {:?}, strict {}", memory.kind, options.strict));
        Ok(memory.len as u64)
    }

    fn deregister(_: &Named, window: Window) -> Result<()> {
        note(format!("deregister {window}"));
        Ok(())
    }

    fn check(_: &Named) -> Result<()> {
        Ok(())
    }
}

impl Rma for Named {
    fn create_context(_: &Named, config: &rma::Config) -> Result<Named> {
        note(format!("{config:?}"));
        Ok(Self("context"))
    }

    fn put(_: &Named, route: Route, bytes: Transfer, signal: Option<Signal>) -> Result<Request> {
        assert!(route.peer <= BAD_PEER as usize);
        if route.peer == BAD_PEER as usize {
            return Err(Error::new(ErrorKind::Remote, "that peer is gone"));
        }
        let Transfer { from, to, len } = bytes;
        let signal = signal.map(|it| (it.at.window, it.at.offset, it.add, it.strong));
        let (from, to) = ((from.window, from.offset), (to.window, to.offset));
        note(format!("put {len} from {from:?} to {to:?} of {} on {}, {signal:?}", route.peer, route.index));
        Ok(PUT)
    }

    fn get(_: &Named, _: Route, _: Transfer) -> Result<Request> {
        Ok(0)
    }

    fn flush(_: &Named, _: Route, window: Option<Window>) -> Result<Option<Request>> {
        Ok(window)
    }

    fn test(_: &Named, request: Request) -> Result<Poll<()>> {
        Ok(if request == PUT { Poll::Ready(()) } else { Poll::Pending })
    }
}

impl Gin for Named {
    const BACKEND: Backend = Backend::Gpi;
    const STRONG_SIGNALS: bool = true;
    const VA_SIGNALS: bool = false;

    fn create_context(_: &Named, config: &gin::Config) -> Result<(Named, DeviceHandle)> {
        let (address, version) = (config.signals, config.backend_version.try_into().unwrap());
        Ok((
            Self("queues"),
            DeviceHandle { backend: Backend::Proxy, version, address, needs_progress: false },
        ))
    }
}

nccl_plugin_api::export_rma!(Named);
nccl_plugin_api::export_gin!(Named);
nccl_plugin_api::export_gin_proxy!(Named);
