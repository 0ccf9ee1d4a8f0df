//! Loads a profiler's table, and gives it events as NCCL would, or as NCCL should not.

use std::ffi::{CStr, CString, c_int};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::{AtomicI32, Ordering};

use crate::error::required;
use crate::library::Library;
use crate::sys::net::Opaque;
use crate::sys::profiler::{self as sys, BodyV7, DescriptorV7, StateArgs, TableV4, TableV7, Tagged};
use crate::{Error, Result, log};

/// A context or an event, as a number. Zero is none. Any number may be passed back.
pub type Handle = usize;

/// One rank of a communicator.
#[derive(Clone, Copy, Debug)]
pub struct Member<'a> {
    pub id: u64,
    pub name: &'a str,
    pub nodes: c_int,
    pub ranks: c_int,
    pub rank: c_int,
}

/// A collective on floats, on a ring in the Simple protocol.
#[derive(Clone, Copy, Debug)]
pub struct Collective {
    pub function: &'static CStr,
    pub sequence: u64,
    pub count: usize,
    pub channels: u8,
}

impl Collective {
    pub fn all_reduce(sequence: u64) -> Self {
        Self { function: c"AllReduce", sequence, count: 1 << 18, channels: 2 }
    }
}

/// An event to start, with the fields that Braid's tests vary.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event {
    /// One of these types, with all its fields zero.
    Plain(u64),
    Call {
        collective: Collective,
        captured: bool,
    },
    Collective(Collective),
    CopyCollective(Collective),
    KernelChannel {
        channel: u8,
        gpu_time: u64,
    },
    ProxyOp {
        pid: u32,
        channel: u8,
        sending: bool,
    },
    ProxyStep(c_int),
}

/// A profiler's table, of any version from 4 to 7.
pub struct Profiler {
    /// The versions differ only in `init`'s arguments, and in how much of a descriptor they read.
    table: &'static TableV7,
    version: u32,
    /// The plugin may keep its address.
    mask: &'static AtomicI32,
}

fn raw(handle: Handle) -> Opaque {
    without_provenance_mut(handle)
}

impl Profiler {
    /// Opens what NCCL would for `NCCL_PROFILER_PLUGIN=name`, for good.
    pub fn load(name: &str, version: u32) -> Result<Self> {
        let failed = |reason| Error::Load { name: name.into(), reason };
        let library = Box::leak(Library::open_plugin("profiler", name).map_err(failed)?.into());
        let symbol = CString::new(format!("ncclProfiler_v{version}")).unwrap_or_default();
        let table = library.symbol(&symbol).filter(|_| (4..=7).contains(&version));
        let table = table.ok_or_else(|| failed(format!("it has no {symbol:?} that this host can call")))?;
        // SAFETY: the tables have one layout, and the library stays open.
        Ok(Self { table: unsafe { table.cast().as_ref() }, version, mask: Box::leak(Box::default()) })
    }

    /// The events that the plugin asks for now.
    pub fn mask(&self) -> u64 {
        self.mask.load(Ordering::Relaxed).cast_unsigned().into()
    }

    /// Gives the context. An empty name goes as NULL, like that of a communicator that has none.
    pub fn init(&self, Member { id, name, nodes, ranks, rank }: Member<'_>) -> Result<Handle> {
        let name = CString::new(name).map_err(|error| Error::Usage(error.to_string()))?;
        let name = if name.is_empty() { std::ptr::null() } else { name.as_ptr() };
        let (mut context, mask, logger) = (null_mut(), self.mask.as_ptr(), Some(log::braid_host_logger as _));
        // SAFETY: each version gets its own arguments, and the mask lasts.
        let status = unsafe {
            if self.version == 4 {
                let init = required("init", (*std::ptr::from_ref(self.table).cast::<TableV4>()).init)?;
                init(&mut context, mask, name, id, nodes, ranks, rank, logger)
            } else {
                required("init", self.table.init)?(&mut context, id, mask, name, nodes, ranks, rank, logger)
            }
        };
        crate::error::check(&None, "init", status).map(|()| context.addr())
    }

    pub fn finalize(&self, context: Handle) {
        // SAFETY: NCCL itself passes handles of other processes, so a plugin must take any number.
        self.table.finalize.map(|finalize| unsafe { finalize(raw(context)) });
    }

    #[inline(always)]
    pub fn start(&self, context: Handle, parent: Handle, event: Event) -> Handle {
        // SAFETY: zeros are valid for every field.
        let mut descriptor: DescriptorV7 = unsafe { std::mem::zeroed() };
        (descriptor.r#type, descriptor.parent_obj) = (describe(event, &mut descriptor.body), raw(parent));
        let mut handle = null_mut();
        // SAFETY: as in `finalize`. Each version's descriptor is the start of this one.
        self.table.start_event.map(|start| unsafe { start(raw(context), &mut handle, &mut descriptor) });
        handle.addr()
    }

    /// `value` is the state's time or size. As in NCCL, an event that was declined hears nothing.
    #[inline(always)]
    pub fn record(&self, handle: Handle, state: c_int, value: u64) {
        let call = self.table.record_event_state.filter(|_| handle != 0);
        // SAFETY: as in `finalize`.
        call.map(|record| unsafe { record(raw(handle), state, &mut StateArgs { p_timer: value }) });
    }

    #[inline(always)]
    pub fn stop(&self, handle: Handle) {
        // SAFETY: as in `finalize`.
        self.table.stop_event.filter(|_| handle != 0).map(|stop| unsafe { stop(raw(handle)) });
    }

    /// Starts an event and stops it.
    #[inline(always)]
    pub fn pass(&self, context: Handle, parent: Handle, event: Event) -> Handle {
        let handle = self.start(context, parent, event);
        self.stop(handle);
        handle
    }

    /// The caller's part of a collective, for the events in `mask`. It gives the parent of the rest.
    pub fn enqueue(&self, context: Handle, collective: Collective, mask: u64) -> Handle {
        let (mut outer, mut call) = (0, 0);
        if self.version > 4 {
            outer = self.start(context, 0, Event::Plain(sys::GROUP_API));
            self.record(outer, sys::GROUP_START_API_STOP, 0);
            call = self.pass(context, outer, Event::Call { collective, captured: false });
            self.record(outer, sys::GROUP_END_API_START, 0);
        }
        let group = self.start(context, 0, Event::Plain(sys::GROUP));
        let handle =
            self.pass(context, if self.version > 4 { call } else { group }, Event::Collective(collective));
        self.stop(group);
        if self.version > 4 && mask & sys::KERNEL_LAUNCH != 0 {
            self.pass(context, outer, Event::Plain(sys::KERNEL_LAUNCH));
        }
        self.stop(outer);
        handle
    }

    /// One channel of a kernel, with its times on the GPU's clock.
    #[inline(always)]
    pub fn run_channel(&self, context: Handle, parent: Handle, channel: u8, [start, stop]: [u64; 2]) {
        let handle = self.start(context, parent, Event::KernelChannel { channel, gpu_time: start });
        self.record(handle, sys::KERNEL_CH_STOP, stop);
        self.stop(handle);
    }

    /// A kernel's channels all start before any stops.
    fn run_channels(&self, context: Handle, parent: Handle, channels: u8, gpu_time: u64) {
        let Some(channel) = channels.checked_sub(1) else { return };
        let handle = self.start(context, parent, Event::KernelChannel { channel, gpu_time });
        self.run_channels(context, parent, channel, gpu_time);
        self.record(handle, sys::KERNEL_CH_STOP, gpu_time + 10_000);
        self.stop(handle);
    }

    /// A whole collective that runs for 10 us, for the events in `mask`. Each channel sends and receives two steps.
    pub fn play(&self, context: Handle, collective: Collective, mask: u64, pid: u32) {
        const SENDS: [c_int; 3] = [sys::STEP_SEND_GPU_WAIT, sys::STEP_SEND_PEER_WAIT, sys::STEP_SEND_WAIT];
        const RECEIVES: [c_int; 3] =
            [sys::STEP_RECV_WAIT, sys::STEP_RECV_FLUSH_WAIT, sys::STEP_RECV_GPU_WAIT];
        let parent = self.enqueue(context, collective, mask);
        let start = 1_800_000_000_000_000_000 + 20_000 * collective.sequence;
        for channel in 0..collective.channels {
            for (sending, states) in
                [(true, SENDS), (false, RECEIVES)].into_iter().filter(|_| mask & sys::PROXY_OP != 0)
            {
                let op = self.start(context, parent, Event::ProxyOp { pid, channel, sending });
                self.record(op, sys::OP_IN_PROGRESS, 0);
                for step in (0..2).filter(|_| mask & sys::PROXY_STEP != 0) {
                    let step = self.start(context, op, Event::ProxyStep(step));
                    states.into_iter().for_each(|state| self.record(step, state, 1 << 18));
                    self.pass(context, step, Event::Plain(sys::NET_PLUGIN));
                    self.stop(step);
                }
                self.stop(op);
            }
        }
        if mask & sys::KERNEL_CH != 0 {
            self.run_channels(context, parent, collective.channels, start);
        }
    }
}

/// Fills in a zeroed body, and gives the type.
#[inline(always)]
fn describe(event: Event, body: &mut BodyV7) -> u64 {
    let datatype = c"ncclFloat32".as_ptr();
    match event {
        Event::Plain(kind) => kind,
        Event::Call { collective: Collective { function, count, .. }, captured: graph_captured } => {
            let event = sys::CollApi {
                func: function.as_ptr(),
                count,
                datatype,
                graph_captured,
                ..Default::default()
            };
            body.coll_api = Tagged { event, user_tag: 0 };
            sys::COLL_API
        }
        Event::Collective(Collective { function, sequence: seq_number, count, channels: n_channels }) => {
            let (func, algo, proto) = (function.as_ptr(), c"RING".as_ptr(), c"SIMPLE".as_ptr());
            body.coll.v5.v4 = sys::CollV4 {
                seq_number,
                func,
                count,
                datatype,
                n_channels,
                algo,
                proto,
                ..Default::default()
            };
            sys::COLL
        }
        Event::CopyCollective(Collective { function, sequence: seq_number, count, .. }) => {
            body.ce_coll.event =
                sys::CeColl { seq_number, func: function.as_ptr(), count, datatype, ..Default::default() };
            sys::CE_COLL
        }
        Event::KernelChannel { channel, gpu_time } => {
            body.kernel_ch = sys::KernelCh { channel_id: channel, p_timer: gpu_time };
            sys::KERNEL_CH
        }
        Event::ProxyOp { pid, channel: channel_id, sending } => {
            let (pid, is_send) = (pid.cast_signed(), sending.into());
            body.proxy_op =
                sys::ProxyOp { pid, channel_id, peer: 1, n_steps: 2, chunk_size: 1 << 18, is_send };
            sys::PROXY_OP
        }
        Event::ProxyStep(step) => {
            body.proxy_step = sys::ProxyStep { step };
            sys::PROXY_STEP
        }
    }
}
