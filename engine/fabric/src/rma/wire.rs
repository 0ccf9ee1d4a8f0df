//! Batches and manifests, on a link's wires.

use braid_ffi::verbs::{Local, Remote};
use braid_protocol::rma::{Add, Manifest, OriginWire, TargetWire, Transfer};
use braid_protocol::{Outlet, StrandId};

use super::applier::add_in_host_memory;
use super::load::Batches;
use crate::link::{Slot, Wires};
use crate::rdma::Strand;

impl Outlet for Wires<Batches> {
    #[inline(always)]
    fn has_room(&mut self, id: StrandId) -> bool {
        match self.slots.get_mut(usize::from(id)) {
            Some(slot) => slot.strand.as_mut().is_some_and(|strand| strand.has_room_for_batch()),
            None => self.socket.has_room(),
        }
    }

    #[inline]
    fn ring(&mut self, id: StrandId) {
        match self.verbs(id) {
            Some(strand) => strand.ring(),
            None => self.send_on_socket(),
        }
    }
}

impl OriginWire for Wires<Batches> {
    #[inline(always)]
    fn transfer(&mut self, id: StrandId, is_get: bool, transfer: Transfer) {
        let Some(slot) = self.slots.get_mut(usize::from(id)) else { return self.load.parcels.pack(transfer) };
        match (self.load.resolve(transfer, slot), &mut slot.strand) {
            (Some((local, remote)), Some(strand)) => strand.transfer(is_get, local, remote),
            _ => slot.lacks_keys(),
        }
    }

    #[inline(always)]
    fn seal(&mut self, id: StrandId, manifest: Option<&Manifest>, bytes: u32) -> u64 {
        match self.verbs(id) {
            Some(strand) => strand.seal(manifest, bytes),
            None => self.seal_on_socket(manifest),
        }
    }
}

impl Batches {
    /// The lane has checked both ranges.
    #[inline(always)]
    fn resolve(&self, Transfer { local, remote, len }: Transfer, slot: &Slot) -> Option<(Local, Remote)> {
        let (here, there) =
            (self.windows.get(local.window)?, self.windows.get(remote.window)?.part(self.peer)?);
        let mut near = Local::new(here.ours.address + local.offset, len, here.ours.key(slot.ports[0])?);
        if len <= Strand::INLINE_BYTES && here.is_host {
            // SAFETY: it lies in a host window, and the request is posted before this copy of the windows can go.
            near = unsafe { near.readable() };
        }
        Some((
            near,
            Remote { address: there.address.wrapping_add(remote.offset), key: there.key(slot.ports[1])? },
        ))
    }
}

impl TargetWire for Wires<Batches> {
    /// The keeper reads the socket.
    #[inline(always)]
    fn may_have_manifest(&mut self, id: StrandId) -> bool {
        self.verbs(id).is_some_and(|strand| strand.may_have_manifest())
    }

    #[inline]
    fn take_manifest(&mut self, id: StrandId, into: &mut Manifest) -> bool {
        match self.verbs(id) {
            Some(strand) => strand.take_manifest(into),
            None => self.load.parcels.take_manifest(into),
        }
    }

    /// A completion, even a flushed one, has shown writes to host memory, and the ferry leaves nothing to flush.
    #[inline]
    fn wrote(&mut self, id: StrandId) {
        if let Some(slot) = self.slots.get(usize::from(id)).filter(|_| self.load.windows.has_device_memory) {
            self.load.dirty |= 1 << slot.ports[0];
        }
    }

    #[inline]
    fn apply(&mut self, adds: &[Add]) {
        let load = &mut self.load;
        for &add in adds {
            let is_next = load.dirty == 0 && load.due.is_empty() && !load.hub.applier.is_busy();
            match is_next.then(|| load.windows.locate_signal(add)).flatten() {
                // SAFETY: the link holds the window.
                Some((entry, address)) if entry.is_host => unsafe { add_in_host_memory(address, add.amount) },
                _ => load.due.push(add),
            }
        }
    }
}
