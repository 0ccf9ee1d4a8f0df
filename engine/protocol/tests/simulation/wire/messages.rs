//! Offers and pieces on the simulated wire.

use braid_protocol::net::{Buffer, GROUP_SIZE, KEYS, Offer, ReceiveWire, SendWire, Write, slot_of};
use braid_protocol::{Event, StrandId, Wire};

use super::SimulatedWire;
use crate::network::Work;
use crate::socket::Segment;

impl SendWire for SimulatedWire {
    fn read_offers(&mut self, id: StrandId, group: u64, into: &mut [Offer; GROUP_SIZE]) -> bool {
        let (network, Some(pair)) = (self.network.borrow(), self.slots[usize::from(id)].pair) else {
            return false;
        };
        let offers = &network.pairs[pair].offers[slot_of(group)];
        let is_there = offers.first().is_some_and(|offer| offer.group == group);
        if is_there {
            into[..offers.len()].copy_from_slice(offers);
        }
        is_there
    }

    fn write(&mut self, id: StrandId, Write { piece, offset, source, target }: Write<'_>) -> u64 {
        let source = source.address + u64::from(offset);
        if self.is_socket(id) {
            let network = &mut *self.network.borrow_mut();
            let bytes = network.memories[self.link].read(source, piece.len);
            network.send_segment(
                self.link,
                self.side,
                Segment::Piece { life: self.socket.life, piece, bytes },
            );
            self.socket.count += 1;
            return self.socket.count;
        }
        let key = target.keys[self.paths[usize::from(id)].key_place()];
        let work = Work::Piece { piece, source, target: target.address + u64::from(offset), key };
        self.post(id, work, piece.len >= 16 << 10, 0).unwrap()
    }
}

impl ReceiveWire for SimulatedWire {
    fn write_offers(&mut self, id: StrandId, group: u64, buffers: &[Buffer]) -> bool {
        let (count, keys, activity) = (buffers.len() as u8, self.keys, self.activity(id));
        let offer = |(index, &Buffer { address, len, tag, .. })| Offer {
            group,
            index,
            count,
            address,
            len,
            tag,
            keys,
        };
        let signalled = activity.posted - activity.signalled >= self.manner.queue_depth / 4;
        let offers = Work::Offers((0..).zip(buffers).map(offer).collect());
        self.post(id, offers, signalled, 4).inspect(|_| self.doorbell(id)).is_some()
    }

    fn place(&mut self, _: StrandId, buffer: &Buffer, offset: u32) {
        let (network, socket) = (&mut *self.network.borrow_mut(), &mut self.socket);
        let (piece, bytes) = socket.carried.take().unwrap();
        network.memories[self.link].write(buffer.address + u64::from(offset), bytes, true);
        socket.events.push_front((Event::Arrived(piece), None));
        socket.count += 1;
        network.send_segment(
            self.link,
            self.side,
            Segment::Placed { life: socket.life, count: socket.count, got: Vec::new() },
        );
    }

    fn keys(&self, _: u32) -> [u32; KEYS] {
        self.keys
    }
}
