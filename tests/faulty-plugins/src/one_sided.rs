//! Ranks that copy between each other's windows with the CPU, so device memory always crashes them.
//!
//! The GIN table of version 14 is always at fault too: it reports the proxy type, and never reads its queues.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use nccl_plugin_api::gin::{self, Backend, DeviceHandle, Gin};
use nccl_plugin_api::net::{Handle, Memory, Properties};
use nccl_plugin_api::one_sided::{Nccl, OneSided, Roster, Window, WindowOptions};
use nccl_plugin_api::rma::{self, Place, Request, Rma, Route, Signal, Transfer};
use nccl_plugin_api::{Error, ErrorKind, Result, export_gin, export_gin_proxy, export_rma};

use crate::{fault, hang, new_handle};

export_rma!(Copies);
export_gin!(Copies);
export_gin_proxy!(Copies);

/// How many tests a late copy waits for.
const LATENESS: u64 = 50;

/// Each rank's windows, by number.
type Addresses = Arc<Mutex<BTreeMap<usize, Vec<usize>>>>;

#[derive(Default)]
struct Copies {
    teams: Mutex<BTreeMap<Handle, Addresses>>,
}

#[derive(Clone)]
struct Rank {
    addresses: Addresses,
    rank: usize,
    ranks: usize,
}

struct Context {
    team: Rank,
    /// Copies that were put off, as source, target and length.
    late: Mutex<Vec<[usize; 3]>>,
    tests: AtomicU64,
    has_progressed: AtomicU64,
}

impl Context {
    fn new(team: &Rank) -> Self {
        Self { team: team.clone(), late: Mutex::default(), tests: 0.into(), has_progressed: 0.into() }
    }

    fn address(&self, rank: usize, place: Place) -> usize {
        let [window, offset] = [place.window, place.offset].map(|it| usize::try_from(it).unwrap());
        self.team.addresses.lock().unwrap()[&rank][window - 1] + offset
    }
}

fn copy([from, to, len]: [usize; 3]) {
    // SAFETY: the checker names only ranges of its windows.
    unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
}

impl OneSided for Copies {
    const NAME: &'static CStr = c"Faulty";

    type Listener = ();
    type Team = Rank;
    type Context = Context;

    fn open(_: &Nccl) -> Result<Self> {
        Ok(Self::default())
    }

    fn devices(&self) -> usize {
        1
    }

    fn properties(&self, _: usize) -> Result<Properties> {
        Ok(Properties::new("copies"))
    }

    fn listen(&self, _: u64, _: usize) -> Result<((), Handle)> {
        Ok(((), new_handle()))
    }

    fn connect(&self, (): &mut (), roster: &Roster<'_>) -> Result<Rank> {
        if fault("no-host-api") && roster.host_api {
            return Err(Error::new(ErrorKind::Argument, "the context is not ours"));
        }
        let addresses = self.teams.lock().unwrap().entry(roster.handles[0]).or_default().clone();
        Ok(Rank { addresses, rank: roster.rank, ranks: roster.handles.len() })
    }

    fn register(team: &Rank, memory: Memory<'_>, _: WindowOptions) -> Result<Window> {
        let mut addresses = team.addresses.lock().unwrap();
        let windows = addresses.entry(team.rank).or_default();
        windows.push(memory.address);
        Ok(windows.len() as u64)
    }

    fn deregister(_: &Rank, _: Window) -> Result<()> {
        if fault("collective-close") { hang() } else { Ok(()) }
    }

    fn progress(context: &Context) -> Result<()> {
        context.has_progressed.store(1, SeqCst);
        Ok(())
    }

    fn check(_: &Context) -> Result<()> {
        if fault("false-alarm") { Err(Error::new(ErrorKind::Remote, "wolf")) } else { Ok(()) }
    }
}

impl Rma for Copies {
    fn create_context(team: &Rank, _: &rma::Config) -> Result<Context> {
        Ok(Context::new(team))
    }

    fn put(context: &Context, route: Route, bytes: Transfer, signal: Option<Signal>) -> Result<Request> {
        if bytes.len > 0 {
            let len = bytes.len + usize::from(fault("overrun"));
            let job =
                [context.address(context.team.rank, bytes.from), context.address(route.peer, bytes.to), len];
            let is_late =
                fault("early-signal") || fault("shallow") || (fault("weak-only") && signal.is_none());
            let mut late = context.late.lock().unwrap();
            if late.len() == 16 && fault("shallow") {
                return Err(Error::new(ErrorKind::Internal, "no request is free"));
            }
            if is_late { late.push(job) } else { copy(job) }
        }
        if let Some(Signal { at, add, .. }) = signal {
            // SAFETY: the checker names only aligned words of its windows.
            let word = unsafe { AtomicU64::from_ptr(context.address(route.peer, at) as *mut u64) };
            word.fetch_add(if fault("double-add") { 2 * add } else { add }, SeqCst);
        }
        Ok(0)
    }

    fn get(context: &Context, route: Route, bytes: Transfer) -> Result<Request> {
        let len = if fault("short-get") { bytes.len.min(4096) } else { bytes.len };
        copy([context.address(route.peer, bytes.from), context.address(context.team.rank, bytes.to), len]);
        Ok(0)
    }

    fn flush(_: &Context, _: Route, _: Option<Window>) -> Result<Option<Request>> {
        Ok(None)
    }

    fn test(context: &Context, _: Request) -> Result<Poll<()>> {
        let mut late = context.late.lock().unwrap();
        if context.tests.fetch_add(1, SeqCst) % LATENESS == LATENESS - 1 {
            late.drain(..).for_each(copy);
        }
        let is_stuck = fault("lazy-test") && context.has_progressed.load(SeqCst) == 0;
        Ok(if late.is_empty() && !is_stuck { Poll::Ready(()) } else { Poll::Pending })
    }
}

impl Gin for Copies {
    const BACKEND: Backend = Backend::Proxy;
    const STRONG_SIGNALS: bool = true;
    const VA_SIGNALS: bool = true;

    fn create_context(team: &Rank, _: &gin::Config) -> Result<(Context, DeviceHandle)> {
        const DEPTH: usize = 8;
        let keep = |words: Vec<usize>| words.leak().as_mut_ptr().expose_provenance();
        let arrays = [(); 5].map(|()| keep(vec![0; team.ranks * DEPTH * 16]));
        let address = keep([team.ranks | DEPTH << 32].into_iter().chain(arrays).collect());
        Ok((
            Context::new(team),
            DeviceHandle { backend: Backend::Proxy, version: 100, address, needs_progress: false },
        ))
    }
}
