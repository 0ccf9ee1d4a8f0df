//! Offers and pieces, on a link's wires.

use braid_ffi::verbs::{Local, Remote};
use braid_protocol::net::{Buffer, GROUP_SIZE, KEYS, Offer, ReceiveWire, SendWire, Write};
use braid_protocol::{Outlet, StrandId};

use super::Messages;
use crate::link::{Slot, Wires};
use crate::rdma::Strand;

impl Outlet for Wires<Messages> {
    #[inline(always)]
    fn has_room(&mut self, id: StrandId) -> bool {
        match self.slots.get_mut(usize::from(id)) {
            Some(slot) => slot.strand.as_mut().is_some_and(|strand| strand.has_room()),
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

impl SendWire for Wires<Messages> {
    #[inline(always)]
    fn read_offers(&mut self, id: StrandId, group: u64, into: &mut [Offer; GROUP_SIZE]) -> bool {
        self.verbs(id).is_some_and(|strand| strand.read_offers(group, into))
    }

    #[inline(always)]
    fn write(&mut self, id: StrandId, Write { piece, offset, source, target }: Write<'_>) -> u64 {
        let address = source.address + u64::from(offset);
        let Some(Slot { strand: Some(strand), local_key, remote_key, .. }) =
            self.slots.get_mut(usize::from(id))
        else {
            return self.queue_on_socket(piece.mark(), piece.len, offset, address, source.region);
        };
        if piece.len == 0 {
            return strand.write(piece, Local::EMPTY, strand.nowhere());
        }
        let keys = &self.load.regions[source.region as usize];
        let mut local = Local::new(address, piece.len, keys.local[*local_key]);
        if piece.len <= Strand::INLINE_BYTES && keys.is_host_memory(address, piece.len) {
            // SAFETY: it is registered host memory, and deregistering it under a send shuts the strand first.
            local = unsafe { local.readable() };
        }
        let remote =
            Remote { address: target.address.wrapping_add(offset.into()), key: target.keys[*remote_key] };
        strand.write(piece, local, remote)
    }
}

impl ReceiveWire for Wires<Messages> {
    #[inline(always)]
    fn write_offers(&mut self, id: StrandId, group: u64, buffers: &[Buffer]) -> bool {
        let Some(Slot { strand: Some(strand), .. }) = self.slots.get_mut(usize::from(id)) else {
            return false;
        };
        strand.write_offers(group, buffers, |region| {
            let keys = &self.load.regions[region as usize];
            (&keys.remote, keys.places > 1)
        })
    }

    fn place(&mut self, _: StrandId, buffer: &Buffer, offset: u32) {
        self.place_from_socket(buffer.address + u64::from(offset), buffer.region);
    }

    fn keys(&self, region: u32) -> [u32; KEYS] {
        self.load.regions[region as usize].remote
    }
}
