//! The profiler plugin: NCCL tells it of each event as it starts, changes state and stops.

use std::ffi::CStr;
use std::num::NonZeroU64;

use crate::Result;

mod calls;
mod event;
#[doc(hidden)]
pub mod export;
mod mask;

pub use event::{Call, Collective, Event, Name, PointToPoint, ProxyOp, State, Transfer};
pub use mask::{Events, Mask};

/// A number by which the plugin knows a communicator or an event.
///
/// NCCL hands back ones that are stale, and under PXN ones that another process made. So it is a number to
/// validate, and never a pointer.
pub type Handle = NonZeroU64;

/// One rank of a communicator.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Communicator {
    /// NCCL's hash, the same on all its ranks.
    pub id: u64,
    /// The application's name for it.
    pub name: Option<String>,
    /// How many hosts it spans.
    pub nodes: u32,
    /// How many ranks it has.
    pub ranks: u32,
    /// Which of them this is.
    pub rank: u32,
    /// The version of the table that NCCL called. Version 5 adds API events, 6 copy engines, and 7 phases and tags.
    pub interface: u32,
}

/// A profiler for NCCL. Export it with [`export_profiler!`](crate::export_profiler).
///
/// One value serves the process, and is never dropped, since events can outlive their communicator. A forked child
/// gets a value of its own if it makes a communicator, and until then calls nothing but the event methods.
///
/// The event methods run on latency-critical threads, and inside CUDA host callbacks. They must not block or call
/// CUDA.
pub trait Profiler: Sized + Send + Sync + 'static {
    /// The name that NCCL logs.
    const NAME: &'static CStr;

    /// Makes the profiler, for the first communicator. After an error, that is logged and no events are asked for.
    fn open(mask: Mask) -> Result<Self>;

    /// Hears of a communicator, and gives the context of its events. Set the mask here at the latest.
    fn init(&self, communicator: &Communicator) -> Result<Handle>;

    /// Hears that a communicator has ended.
    fn finalize(&self, context: Handle);

    /// Hears of an event. `None` declines it, so its states and its stop do not come.
    ///
    /// A parent has usually stopped before its children start, and nothing announces the last child.
    fn start(&self, context: Option<Handle>, parent: Option<Handle>, event: Event<'_>) -> Option<Handle>;

    /// Hears that an event has reached a state.
    fn record(&self, handle: Handle, state: State) {
        let _ = (handle, state);
    }

    /// Hears that an event has stopped. Some never do.
    fn stop(&self, handle: Handle);
}

/// Exports a type that implements [`Profiler`] as `ncclProfiler_v4` to `_v7`.
#[macro_export]
macro_rules! export_profiler {
    ($plugin:ty) => {
        const _: () = {
            use $crate::profiler::export::{self, Exported, Instance};
            use $crate::sys::profiler::{TableV4, TableV5, TableV6, TableV7};

            struct ThisLibrary;

            impl Exported for ThisLibrary {
                type Profiler = $plugin;

                #[inline(always)]
                fn instance() -> &'static Instance<$plugin> {
                    static INSTANCE: Instance<$plugin> = Instance::new();
                    &INSTANCE
                }
            }

            #[unsafe(export_name = "ncclProfiler_v4")]
            static V4: TableV4 = export::v4::<ThisLibrary>();
            #[unsafe(export_name = "ncclProfiler_v5")]
            static V5: TableV5 = export::table::<ThisLibrary, _, 5>();
            #[unsafe(export_name = "ncclProfiler_v6")]
            static V6: TableV6 = export::table::<ThisLibrary, _, 6>();
            #[unsafe(export_name = "ncclProfiler_v7")]
            static V7: TableV7 = export::table::<ThisLibrary, _, 7>();
        };
    };
}
