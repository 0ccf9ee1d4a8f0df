//! NCCL's GIN device API, which `gin/device.cc` offers as C calls.

use std::ffi::c_int;

use crate::library::{Handle, calls};

/// In place of a context or a peer.
pub const ALL: c_int = -1;
pub const NO_COUNTER: c_int = -1;

/// The bits of `ncclGinFenceLevel`.
pub const NO_FENCE: u32 = 0;
pub const PUT_FENCE: u32 = 1;
pub const GET_FENCE: u32 = 2;

#[repr(C)]
pub struct Needs {
    pub contexts: c_int,
    pub depth: c_int,
    pub signals: c_int,
    pub counters: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct Facts {
    pub contexts: c_int,
    pub reported_type: c_int,
    pub backend: c_int,
    pub has_fences: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub window: Handle,
    pub offset: usize,
}

impl Place {
    /// The place of an indexed signal.
    pub fn indexed(index: usize) -> Self {
        Self { window: Handle::default(), offset: index }
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// The default is no signal. An `add` of 1 goes as an increment.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Signal {
    pub at: Place,
    pub add: u64,
    pub strong: bool,
}

impl Signal {
    pub fn increment(index: usize, strong: bool) -> Self {
        Self { at: Place::indexed(index), add: 1, strong }
    }
}

calls! {
    ginOpen(comm: Handle, needs: &Needs, device: &mut Handle, facts: &mut Facts);
    ginClose(device: Handle);
    ginWindow(device: Handle, window: Handle, seen: &mut Handle);
    ginPut(
        device: Handle, context: c_int, peer: c_int, to: Place, from: Place, bytes: usize, signal: &Signal,
        counter: c_int
    );
    ginPutValue(device: Handle, context: c_int, peer: c_int, to: Place, value: u64, bytes: usize, signal: &Signal);
    ginSignal(device: Handle, context: c_int, peer: c_int, signal: &Signal);
    ginGet(device: Handle, context: c_int, peer: c_int, to: Place, from: Place, bytes: usize);
    ginFlush(device: Handle, context: c_int, peer: c_int);
    ginAwaitSignal(device: Handle, context: c_int, at: Place, least: u64, found: &mut u64);
    ginResetSignal(device: Handle, context: c_int, at: Place);
    ginAwaitCounter(device: Handle, context: c_int, counter: c_int, least: u64, found: &mut u64);
    ginResetCounter(device: Handle, context: c_int, counter: c_int);
    ginBarrier(device: Handle, context: c_int, fence: u32);
    ginPostDamaged(device: Handle, peer: c_int, window: Handle, word: c_int, flip: u64);
}
