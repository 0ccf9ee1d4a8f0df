//! Offers and pieces on the simulated wire.

use braid_protocol::net::{
    Buffer, GROUP_SIZE, KEYS, Offer, Piece, ReceiveLane, ReceiveWire, SendLane, SendWire, Write, slot_of,
};
use braid_protocol::{Event, StrandId};

use super::SimulatedWire;
use crate::memory::Bytes;
use crate::network::Work;
use crate::socket::Segment;

impl SendWire for SimulatedWire {
    fn send_lane(&mut self) -> Option<impl SendLane> {
        self.lane(0)
    }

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

    fn write_copy(&mut self, id: StrandId, piece: Piece, source: Buffer) -> u64 {
        self.post(id, Work::Copy { piece, source: source.address }, false, 0).unwrap()
    }
}

impl ReceiveWire for SimulatedWire {
    fn receive_lane(&mut self, id: StrandId) -> Option<impl ReceiveLane> {
        self.lane(id)
    }

    fn take_copy(&mut self, id: StrandId, cell: usize, len: u32, buffer: &Buffer) -> bool {
        let network = &mut *self.network.borrow_mut();
        let bytes = network.pairs[self.pair(id)].copies[cell].unwrap();
        if self.manner.takes_copies {
            network.memories[self.link].write(buffer.address, Bytes { len, ..bytes }, true);
            self.copies_taken += 1;
        }
        self.manner.takes_copies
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
