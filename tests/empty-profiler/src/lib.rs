//! A profiler that takes every event and does nothing: what the calls alone cost.

use std::ffi::CStr;

use nccl_plugin_api::profiler::{Communicator, Event, Handle, Mask, Profiler};
use nccl_plugin_api::{Result, export_profiler};

export_profiler!(Empty);

struct Empty;

impl Profiler for Empty {
    const NAME: &'static CStr = c"Empty";

    fn open(_: Mask) -> Result<Self> {
        Ok(Self)
    }

    fn init(&self, _: &Communicator) -> Result<Handle> {
        Ok(Handle::MIN)
    }

    fn finalize(&self, _: Handle) {}

    fn start(&self, _: Option<Handle>, _: Option<Handle>, _: Event<'_>) -> Option<Handle> {
        Some(Handle::MIN)
    }

    fn stop(&self, _: Handle) {}
}
