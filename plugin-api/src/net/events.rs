//! The net plugin's events for NCCL's profiler: one for each message, from its start until it is done.

use std::ptr::null_mut;

use super::MAX_GROUP;
use super::memory::{SLOTS, Slot};
use super::properties::int;
use crate::sys::ProfilerCallback;
use crate::sys::net::Opaque;
use crate::sys::profiler::{self as sys, NetIb, NetSocket, Qp, Sock};

/// What a connection's messages mostly travel on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// RDMA.
    QueuePair {
        /// The plugin's device.
        device: usize,
        /// The queue pair's number.
        number: u32,
    },
    /// A socket.
    Socket {
        /// Its descriptor.
        descriptor: i32,
    },
}

pub(super) struct Events {
    callback: ProfilerCallback,
    /// By request, with null where NCCL wanted no event.
    open: Vec<[Opaque; MAX_GROUP]>,
    count: usize,
}

impl Events {
    pub fn new(callback: ProfilerCallback) -> Box<Self> {
        Box::new(Self { callback, open: vec![[null_mut(); MAX_GROUP]; SLOTS], count: 0 })
    }

    #[inline]
    pub fn has_any(&self) -> bool {
        self.count > 0
    }

    /// # Safety
    /// Each message's parent is null, or what NCCL passed with it.
    pub unsafe fn start(
        &mut self,
        slot: Slot,
        route: Route,
        sending: bool,
        messages: impl Iterator<Item = (Opaque, usize)>,
    ) {
        // As NCCL's own transports number them: verbs' write with immediate data, and a socket's receive.
        const WRITE_WITH_IMMEDIATE: i32 = 1;
        let (r#type, wr_id, op) = (sys::NET_TRANSFER, slot.into(), (!sending).into());
        let events = self.open[usize::from(slot)].iter_mut();
        // NCCL follows the parent unchecked.
        for (event, (parent, length)) in events.zip(messages).filter(|it| !it.1.0.is_null()) {
            // SAFETY: the caller's promise, and each payload is of the kind that its id names.
            let mut start =
                |id, payload| unsafe { (self.callback)(event, sys::NET_EVENT_START, parent, id, payload) };
            match route {
                Route::QueuePair { device, number } => {
                    let (device, qp_num) = (int(device), number.cast_signed());
                    let qp = Qp { device, wr_id, opcode: WRITE_WITH_IMMEDIATE, qp_num, length };
                    start(sys::NET_IB_V1, std::ptr::from_mut(&mut NetIb { r#type, qp }).cast())
                }
                Route::Socket { descriptor: fd } => {
                    let mut payload = NetSocket { r#type, sock: Sock { fd, op, length } };
                    start(sys::NET_SOCKET_V1, (&raw mut payload).cast())
                }
            };
            self.count += usize::from(!event.is_null());
        }
    }

    #[cold]
    #[inline(never)]
    pub fn stop(&mut self, slot: Slot) {
        for event in self.open[usize::from(slot)].iter_mut().filter(|event| !event.is_null()) {
            // SAFETY: NCCL made the event, and a stop reads nothing else.
            unsafe { (self.callback)(event, sys::NET_EVENT_STOP, null_mut(), 0, null_mut()) };
            (*event, self.count) = (null_mut(), self.count - 1);
        }
    }
}
