//! What `export_profiler!` expands to. Not for direct use.

pub use super::calls::Instance;
use super::{Profiler, calls};
use crate::sys::profiler::{Init, Table, TableV4};

/// Ties a plugin to the static that holds it, since a generic function cannot have one.
pub trait Exported {
    type Profiler: Profiler;

    fn instance() -> &'static Instance<Self::Profiler>;
}

const fn with_init<E: Exported, I: Copy, D, const VERSION: u32>(init: I) -> Table<I, D> {
    Table {
        name: E::Profiler::NAME.as_ptr(),
        init: Some(init),
        start_event: Some(calls::start_event::<E, D, VERSION>),
        stop_event: Some(calls::stop_event::<E>),
        record_event_state: Some(calls::record_event_state::<E>),
        finalize: Some(calls::finalize::<E>),
    }
}

pub const fn v4<E: Exported>() -> TableV4 {
    with_init::<E, _, _, 4>(calls::init_v4::<E>)
}

pub const fn table<E: Exported, D, const VERSION: u32>() -> Table<Init, D> {
    with_init::<E, _, _, VERSION>(calls::init::<E, VERSION>)
}
