//! A profiler that asks for the proxy's steps.

use std::ffi::CStr;

use nccl_plugin_api::profiler::{Communicator, Event, Events, Handle, Mask, Profiler};
use nccl_plugin_api::{Result, export_profiler};

use crate::fault;

export_profiler!(Careless);

struct Careless;

impl Profiler for Careless {
    const NAME: &'static CStr = c"Faulty";

    fn open(mask: Mask) -> Result<Self> {
        mask.set(Events::PROXY_STEP);
        Ok(Self)
    }

    fn init(&self, communicator: &Communicator) -> Result<Handle> {
        if fault("needs-name") && communicator.name.is_none() {
            std::process::abort();
        }
        Ok(allocate())
    }

    fn finalize(&self, _: Handle) {}

    fn start(&self, context: Option<Handle>, _: Option<Handle>, _: Event<'_>) -> Option<Handle> {
        if let Some(context) = context.filter(|_| fault("trusts-context")) {
            // SAFETY: none under PXN, which is the fault.
            unsafe { (context.get() as *const u64).read_volatile() };
        }
        Some(if fault("unbounded") { allocate() } else { Handle::MIN })
    }

    fn stop(&self, _: Handle) {}
}

fn allocate() -> Handle {
    Handle::new(Box::into_raw(Box::new([1_u64; 4])).expose_provenance() as u64).unwrap()
}
