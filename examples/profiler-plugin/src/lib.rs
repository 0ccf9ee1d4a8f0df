//! A complete profiler. As each communicator ends, it logs what the process has done so far.
#![forbid(unsafe_code)]

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nccl_plugin_api::profiler::{Communicator, Event, Events, Handle, Mask, Profiler, State};
use nccl_plugin_api::{Result, export_profiler};

export_profiler!(Tally);

/// Events come on threads that must not wait, so these are atomics and not behind a lock.
#[derive(Default)]
struct Tally {
    collectives: AtomicU64,
    transfers: AtomicU64,
    channel_nanos: AtomicU64,
}

impl Profiler for Tally {
    const NAME: &'static CStr = c"Tally";

    fn open(mask: Mask) -> Result<Self> {
        mask.set(Events::COLLECTIVE | Events::POINT_TO_POINT | Events::KERNEL_CHANNEL);
        Ok(Self::default())
    }

    fn init(&self, communicator: &Communicator) -> Result<Handle> {
        Ok(Handle::new(communicator.id).unwrap_or(Handle::MIN))
    }

    fn finalize(&self, communicator: Handle) {
        log::info!(
            "at the end of {communicator:#x}: collectives={} transfers={} channel_us={}",
            self.collectives.load(Relaxed),
            self.transfers.load(Relaxed),
            self.channel_nanos.load(Relaxed) / 1000
        );
    }

    /// A handle is any number. A channel's is its start time, so an event that never stops leaves nothing behind.
    fn start(&self, _context: Option<Handle>, _parent: Option<Handle>, event: Event<'_>) -> Option<Handle> {
        match event {
            Event::Collective(_) => self.collectives.fetch_add(1, Relaxed),
            Event::PointToPoint(_) => self.transfers.fetch_add(1, Relaxed),
            Event::KernelChannel { gpu_time, .. } => return Handle::new(gpu_time),
            _ => 0,
        };
        Some(Handle::MIN)
    }

    fn record(&self, handle: Handle, state: State) {
        if let State::KernelStopped(gpu_time) = state {
            self.channel_nanos.fetch_add(gpu_time.saturating_sub(handle.get()), Relaxed);
        }
    }

    fn stop(&self, _: Handle) {}
}
