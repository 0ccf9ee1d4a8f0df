//! The table's calls. They are unsafe for one reason: their pointers must be what NCCL's contract says they are.

use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use super::event::natural;
use super::export::Exported;
use super::{
    Call, Collective, Communicator, Event, Handle, Mask, Name, PointToPoint, Profiler, ProxyOp, State,
    Transfer,
};
use crate::boundary::enter;
use crate::sys::net::Opaque;
use crate::sys::profiler::{self as sys, BodyV7, DescriptorV7};
use crate::sys::{Logger, SUCCESS, Status};
use crate::{Result, logger};

/// The profiler of one library.
pub struct Instance<P> {
    open: AtomicPtr<Open<P>>,
    /// The process that is opening it, or 0. A mutex would stay locked in a child that is forked meanwhile.
    opener: AtomicU32,
}

struct Open<P> {
    plugin: P,
    mask: Mask,
    pid: u32,
}

impl<P: Profiler> Instance<P> {
    /// A library with no profiler open.
    #[allow(clippy::new_without_default, reason = "only ever a static")]
    pub const fn new() -> Self {
        Self { open: AtomicPtr::new(null_mut()), opener: AtomicU32::new(0) }
    }

    #[inline(always)]
    fn get(&self) -> Option<&'static Open<P>> {
        // SAFETY: it is null, or a value that was leaked.
        unsafe { self.open.load(Ordering::Acquire).as_ref() }
    }

    /// The same, unless it is a parent's that came through a fork.
    fn own(&self) -> Option<&'static Open<P>> {
        self.get().filter(|open| open.pid == std::process::id())
    }

    fn acquire(&self) -> Result<&'static Open<P>> {
        let pid = std::process::id();
        while self.opener.swap(pid, Ordering::Acquire) == pid {
            std::thread::yield_now();
        }
        let open = crate::boundary::catch("init", || {
            self.own().map(Ok).unwrap_or_else(|| {
                let mask = Mask::default();
                let open = &*Box::leak(Box::new(Open { plugin: P::open(mask.clone())?, mask, pid }));
                self.open.store(std::ptr::from_ref(open).cast_mut(), Ordering::Release);
                Ok(open)
            })
        });
        self.opener.store(0, Ordering::Release);
        open
    }
}

#[inline(always)]
fn to_handle(raw: Opaque) -> Option<Handle> {
    Handle::new(raw.addr() as u64)
}

#[inline(always)]
fn to_raw(handle: Handle) -> Opaque {
    without_provenance_mut(handle.get().try_into().unwrap_or(0))
}

/// It always succeeds, since a failure upsets NCCL's count of the plugin's users.
pub(super) unsafe extern "C" fn init<E: Exported, const VERSION: u32>(
    context: *mut Opaque,
    id: u64,
    mask: *mut c_int,
    name: *const c_char,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    log: Option<Logger>,
) -> Status {
    // SAFETY: `context` is writable, the name is null or a C string, and the mask and the logger outlive the
    // communicator.
    enter("init", || unsafe {
        context.write(null_mut());
        logger::install(log, E::Profiler::NAME);
        let name = (!name.is_null()).then(|| Name::new(name).text().to_string_lossy().into_owned());
        let [nodes, ranks, rank] = [nodes, ranks, rank].map(natural);
        let open = E::instance().acquire()?;
        let handle = open.plugin.init(&Communicator { id, name, nodes, ranks, rank, interface: VERSION })?;
        open.mask.attach(handle, mask);
        context.write(to_raw(handle));
        Ok(())
    });
    SUCCESS
}

pub(super) unsafe extern "C" fn init_v4<E: Exported>(
    context: *mut Opaque,
    mask: *mut c_int,
    name: *const c_char,
    id: u64,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    log: Option<Logger>,
) -> Status {
    // SAFETY: the same pointers under the same contract.
    unsafe { init::<E, 4>(context, id, mask, name, nodes, ranks, rank, log) }
}

pub(super) unsafe extern "C" fn finalize<E: Exported>(context: Opaque) -> Status {
    enter("finalize", || {
        if let Some((open, context)) = E::instance().own().zip(to_handle(context)) {
            open.mask.detach(context);
            open.plugin.finalize(context);
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn stop_event<E: Exported>(handle: Opaque) -> Status {
    enter("stopEvent", || {
        if let Some((open, handle)) = E::instance().get().zip(to_handle(handle)) {
            open.plugin.stop(handle);
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn record_event_state<E: Exported>(
    handle: Opaque,
    state: c_int,
    arguments: *mut sys::StateArgs,
) -> Status {
    enter("recordEventState", || {
        if let Some((open, handle)) = E::instance().get().zip(to_handle(handle)) {
            // SAFETY: NCCL's contract.
            open.plugin.record(handle, unsafe { State::new(state, arguments) });
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn start_event<E: Exported, D, const VERSION: u32>(
    context: Opaque,
    handle: *mut Opaque,
    descriptor: *mut D,
) -> Status {
    // SAFETY: `handle` is writable. Every version's descriptor is laid out as the start of version 7's, but for
    // the width of its type.
    enter("startEvent", || unsafe {
        handle.write(null_mut());
        let Some(open) = E::instance().get().filter(|_| !descriptor.is_null()) else { return Ok(()) };
        let descriptor = descriptor.cast::<DescriptorV7>();
        let kind = if VERSION == 4 { descriptor.cast::<u8>().read().into() } else { (*descriptor).r#type };
        let (context, parent) = (to_handle(context), to_handle((*descriptor).parent_obj));
        let started = with_event::<VERSION>(
            kind,
            &raw const (*descriptor).body,
            #[inline(always)]
            |event| open.plugin.start(context, parent, event),
        );
        handle.write(started.map_or(null_mut(), to_raw));
        Ok(())
    })
}

/// Calls `start` from each arm, so that a plugin's own match on the event compiles to nothing.
///
/// # Safety
/// `body` holds the fields that this version gives to an event of this kind. No others are read.
#[inline(always)]
unsafe fn with_event<const VERSION: u32>(
    kind: u64,
    body: *const BodyV7,
    start: impl FnOnce(Event<'_>) -> Option<Handle>,
) -> Option<Handle> {
    macro_rules! since_v7 {
        ($($field:ident).+) => {
            if VERSION >= 7 { (*body).$($field).+ } else { Default::default() }
        };
    }
    macro_rules! call {
        ($api:ident, $root:expr) => {{
            let it = &(*body).$api.event;
            let (function, datatype, tag) =
                (Name::new(it.func), Name::new(it.datatype), since_v7!($api.user_tag));
            Call { function, count: it.count as u64, datatype, root: $root, captured: it.graph_captured, tag }
        }};
    }
    macro_rules! collective {
        ($it:expr, $($rest:tt)*) => {
            Collective {
                sequence: $it.seq_number,
                function: Name::new($it.func),
                count: $it.count as u64,
                datatype: Name::new($it.datatype),
                root: natural($it.root),
                $($rest)*
            }
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        match kind {
            sys::KERNEL_CH => {
                let it = &(*body).kernel_ch;
                start(Event::KernelChannel { channel: it.channel_id, gpu_time: it.p_timer })
            }
            sys::COLL => {
                let it = &(*body).coll.v5.v4;
                start(Event::Collective(collective!(it,
                    channels: it.n_channels,
                    algorithm: Name::new(it.algo),
                    protocol: Name::new(it.proto),
                    symmetric: since_v7!(coll.is_sym_coll),
                    tag: since_v7!(coll.user_tag),
                )))
            }
            sys::P2P => {
                let it = &(*body).p2p.event.v4;
                start(Event::PointToPoint(PointToPoint {
                    function: Name::new(it.func),
                    count: it.count as u64,
                    datatype: Name::new(it.datatype),
                    peer: natural(it.peer),
                    channels: it.n_channels,
                    tag: since_v7!(p2p.user_tag),
                }))
            }
            sys::GROUP => start(Event::Group),
            sys::GROUP_API => start(Event::GroupCall { captured: (*body).group_api.graph_captured }),
            sys::COLL_API => {
                start(Event::CollectiveCall(call!(coll_api, natural((*body).coll_api.event.root))))
            }
            sys::P2P_API => start(Event::PointToPointCall(call!(p2p_api, 0))),
            sys::KERNEL_LAUNCH => start(Event::KernelLaunch),
            sys::PROXY_OP => start(Event::ProxyOp(proxy_op(&(*body).proxy_op))),
            sys::PROXY_STEP => start(Event::ProxyStep { step: natural((*body).proxy_step.step) }),
            sys::PROXY_CTRL => start(Event::ProxyControl),
            sys::NET_PLUGIN => start(Event::Net(transfer(&(*body).net_plugin))),
            sys::CE_COLL if VERSION >= 6 => start(Event::CopyCollective(collective!((*body).ce_coll.event,
                channels: 0,
                algorithm: Name::new(null()),
                protocol: Name::new(null()),
                symmetric: false,
                tag: since_v7!(ce_coll.user_tag),
            ))),
            sys::CE_SYNC if VERSION >= 6 => {
                start(Event::CopySync { ranks: natural((*body).ce_coll_sync.n_ranks) })
            }
            sys::CE_BATCH if VERSION >= 6 => {
                let it = &(*body).ce_coll_batch;
                start(Event::CopyBatch { copies: natural(it.num_ops), bytes: it.total_bytes as u64 })
            }
            sys::KERNEL_PHASE if VERSION >= 7 => {
                let it = &(*body).kernel_phase;
                let (channel, phase, name) = (it.channel_id, it.phase_id, Name::new(it.phase_name));
                start(Event::KernelPhase { channel, phase, name, gpu_time: it.p_timer })
            }
            _ => None,
        }
    }
}

#[inline(always)]
fn proxy_op(op: &sys::ProxyOp) -> ProxyOp {
    let [pid, peer, steps, chunk_bytes] = [op.pid, op.peer, op.n_steps, op.chunk_size].map(natural);
    ProxyOp { pid, channel: op.channel_id, peer, steps, chunk_bytes, sending: op.is_send != 0 }
}

/// # Safety
/// The payload is null, or of the kind that the id names.
unsafe fn transfer(event: &sys::NetPlugin) -> Option<Transfer> {
    // SAFETY: the caller's promise.
    unsafe {
        match event.id {
            sys::NET_IB_V1 => {
                let qp =
                    event.data.cast::<sys::NetIb>().as_ref().filter(|it| it.r#type == sys::NET_TRANSFER)?.qp;
                Some(Transfer::QueuePair {
                    device: natural(qp.device),
                    number: natural(qp.qp_num),
                    bytes: qp.length,
                })
            }
            sys::NET_SOCKET_V1 => {
                let payload = event.data.cast::<sys::NetSocket>().as_ref();
                let sock = payload.filter(|it| it.r#type == sys::NET_TRANSFER)?.sock;
                Some(Transfer::Socket { descriptor: sock.fd, bytes: sock.length })
            }
            _ => None,
        }
    }
}
