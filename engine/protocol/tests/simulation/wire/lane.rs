//! One strand of the simulated wire, for the protocol's quick forms.

use braid_protocol::net::{
    Buffer, BufferId, LARGE, LoneOffer, Offer, Part, Piece, ReceiveLane, SendLane, slot_of,
};
use braid_protocol::{Event, Nanos, Outlet, StrandId, Wire};

use super::SimulatedWire;
use crate::network::Work;

pub struct Lane<'wire> {
    wire: &'wire mut SimulatedWire,
    id: StrandId,
}

impl SimulatedWire {
    pub(super) fn lane(&mut self, id: StrandId) -> Option<Lane<'_>> {
        self.slots[usize::from(id)].pair.is_some().then_some(Lane { wire: self, id })
    }
}

impl Lane<'_> {
    /// Takes events for as long as `take` does, and tells whether none is left.
    fn take_events(&mut self, mut take: impl FnMut(Event) -> bool) -> bool {
        let (network, pair) = (&mut *self.wire.network.borrow_mut(), self.wire.pair(self.id));
        let (now, pair) = (network.now, &mut network.pairs[pair]);
        while let Some((_, event)) =
            pair.completions.pop_front_if(|(at, it)| *at <= now && it.as_ref().is_ok_and(|&it| take(it)))
        {
            if let Ok(Event::Acked(position)) = event {
                pair.activity.acked = position;
            }
        }
        let next = pair.completions.front().map_or(Nanos::MAX, |next| next.0);
        network.stir(self.wire.link, self.wire.side, next);
        next > now
    }
}

impl SendLane for Lane<'_> {
    fn room(&mut self) -> u64 {
        let (activity, manner) = (self.wire.activity(self.id), self.wire.manner);
        (manner.queue_depth - manner.reserve).saturating_sub(activity.posted - activity.acked)
    }

    fn offer(&self, group: u64) -> Option<LoneOffer> {
        let (network, place) =
            (self.wire.network.borrow(), self.wire.paths[usize::from(self.id)].key_place());
        let offer = network.pairs[self.wire.pair(self.id)].offers[slot_of(group)].first().copied();
        let Offer { address, len, tag, keys, takes_copies, .. } =
            offer.filter(|it| it.group == group && it.count == 1)?;
        Some(LoneOffer { address, key: keys[place], len, tag, takes_copies })
    }

    fn write(&mut self, id: BufferId, source: Buffer, offer: &LoneOffer) -> Option<u64> {
        (1..LARGE).contains(&source.len).then(|| self.write_large(id, source, offer))
    }

    fn write_large(&mut self, id: BufferId, source: Buffer, offer: &LoneOffer) -> u64 {
        let piece = Piece::new(id, 0, source.len, source.len);
        let work = Work::Piece { piece, source: source.address, target: offer.address, key: offer.key };
        self.wire.post(self.id, work, false, 0).expect("a run stays within its room")
    }

    fn ring(&mut self) {
        self.wire.ring(self.id);
    }

    fn is_quiet(&mut self) -> bool {
        self.take_events(|_| false)
    }

    fn take_acknowledgements(&mut self) -> (u64, bool) {
        let is_all = self.take_events(|event| matches!(event, Event::Acked(_)));
        (self.wire.activity(self.id).acked, is_all)
    }
}

impl ReceiveLane for Lane<'_> {
    fn has_room(&self) -> bool {
        let activity = self.wire.activity(self.id);
        activity.posted - activity.acked + 4 < self.wire.manner.queue_depth
    }

    fn write_offers(&mut self, group: u64, buffers: &[Buffer], receipt: bool) {
        let (wire, id) = (&mut *self.wire, self.id);
        let takes_copies = wire.manner.takes_copies && buffers.len() == 1;
        let (count, keys, activity) =
            (if receipt { 0 } else { buffers.len() as u8 }, wire.keys, wire.activity(id));
        let offer = |(index, &Buffer { address, len, tag, .. })| Offer {
            group,
            index,
            count,
            takes_copies,
            address,
            len,
            tag,
            keys,
        };
        let signalled = activity.posted - activity.signalled >= wire.manner.queue_depth / 4;
        let offers = Work::Offers((0..).zip(buffers).map(offer).collect());
        wire.post(id, offers, signalled, 4).unwrap();
        wire.doorbell(id);
    }

    fn is_quiet(&mut self) -> bool {
        self.take_events(|_| false)
    }

    fn take_messages(&mut self, mut land: impl FnMut(BufferId, u32) -> bool) -> bool {
        self.take_events(|event| match event {
            Event::Arrived(Piece { buffer, len, part: Part::Whole }) => land(buffer, len),
            event => matches!(event, Event::Acked(_)),
        })
    }
}
