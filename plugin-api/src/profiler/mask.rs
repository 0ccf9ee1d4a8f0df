//! Which events NCCL delivers.

use std::ffi::c_int;
use std::ops::BitOr;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Handle;
use crate::sys::profiler as sys;

/// A set of kinds of [`Event`](super::Event). NCCL also delivers the ancestors of each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events(u64);

impl Events {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// [`Event::GroupCall`](super::Event::GroupCall).
    pub const GROUP_CALL: Self = Self(sys::GROUP_API);
    /// [`Event::CollectiveCall`](super::Event::CollectiveCall).
    pub const COLLECTIVE_CALL: Self = Self(sys::COLL_API);
    /// [`Event::PointToPointCall`](super::Event::PointToPointCall).
    pub const POINT_TO_POINT_CALL: Self = Self(sys::P2P_API);
    /// [`Event::KernelLaunch`](super::Event::KernelLaunch).
    pub const KERNEL_LAUNCH: Self = Self(sys::KERNEL_LAUNCH);
    /// [`Event::Group`](super::Event::Group).
    pub const GROUP: Self = Self(sys::GROUP);
    /// [`Event::Collective`](super::Event::Collective).
    pub const COLLECTIVE: Self = Self(sys::COLL);
    /// [`Event::PointToPoint`](super::Event::PointToPoint).
    pub const POINT_TO_POINT: Self = Self(sys::P2P);
    /// [`Event::KernelChannel`](super::Event::KernelChannel).
    /// It changes NCCL's sequence numbers under CUDA graphs, so give all ranks the same.
    pub const KERNEL_CHANNEL: Self = Self(sys::KERNEL_CH);
    /// [`Event::KernelPhase`](super::Event::KernelPhase).
    /// NCCL turns on `KERNEL_CHANNEL` with it.
    pub const KERNEL_PHASE: Self = Self(sys::KERNEL_PHASE);
    /// [`Event::ProxyOp`](super::Event::ProxyOp).
    pub const PROXY_OP: Self = Self(sys::PROXY_OP);
    /// [`Event::ProxyStep`](super::Event::ProxyStep).
    pub const PROXY_STEP: Self = Self(sys::PROXY_STEP);
    /// [`Event::ProxyControl`](super::Event::ProxyControl).
    pub const PROXY_CONTROL: Self = Self(sys::PROXY_CTRL);
    /// [`Event::Net`](super::Event::Net).
    pub const NET: Self = Self(sys::NET_PLUGIN);
    /// [`Event::CopyCollective`](super::Event::CopyCollective).
    pub const COPY_COLLECTIVE: Self = Self(sys::CE_COLL);
    /// [`Event::CopySync`](super::Event::CopySync).
    pub const COPY_SYNC: Self = Self(sys::CE_SYNC);
    /// [`Event::CopyBatch`](super::Event::CopyBatch).
    pub const COPY_BATCH: Self = Self(sys::CE_BATCH);
}

impl Events {
    /// The set as NCCL spells it.
    pub fn bits(self) -> u32 {
        self.0.try_into().unwrap_or(u32::MAX)
    }

    /// Whether it has all of `other`.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Events {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// NCCL's mask of events, which is one for the whole process. Any thread may change it, at any time.
#[derive(Clone, Default)]
pub struct Mask(Arc<Mutex<Places>>);

#[derive(Default)]
struct Places {
    wanted: Events,
    /// Where each open communicator was told that the mask is. NCCL may be unloaded after the last.
    open: Vec<(Handle, &'static AtomicI32)>,
}

impl Mask {
    /// Asks for these events. NCCL reads the mask at each API call.
    pub fn set(&self, events: Events) {
        let mut places = self.lock();
        places.wanted = events;
        places.open.iter().for_each(|place| place.1.store(events.bits().cast_signed(), Ordering::Relaxed));
    }

    /// The events in force. From NCCL 2.31, an operator can override them through RAS.
    pub fn get(&self) -> Events {
        let places = self.lock();
        let read = |place: &(_, &AtomicI32)| Events(place.1.load(Ordering::Relaxed).cast_unsigned().into());
        places.open.first().map_or(places.wanted, read)
    }

    /// # Safety
    /// `place` is null, or stays valid until `detach`.
    pub(super) unsafe fn attach(&self, context: Handle, place: *mut c_int) {
        // SAFETY: the caller's promise; NCCL too reads the mask atomically.
        let Some(place) = (unsafe { place.cast::<AtomicI32>().as_ref() }) else { return };
        let mut places = self.lock();
        place.store(places.wanted.bits().cast_signed(), Ordering::Relaxed);
        places.open.push((context, place));
    }

    pub(super) fn detach(&self, context: Handle) {
        let open = &mut self.lock().open;
        open.iter().position(|place| place.0 == context).map(|index| open.remove(index));
    }

    fn lock(&self) -> MutexGuard<'_, Places> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
