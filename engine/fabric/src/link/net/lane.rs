//! One verbs strand, for the protocol's quick forms.

use braid_ffi::verbs::{Local, Remote};
use braid_protocol::StrandId;
use braid_protocol::net::{Buffer, BufferId, LoneOffer, Piece, ReceiveLane, SendLane};

use super::Messages;
use crate::link::Wires;
use crate::rdma::Strand;

pub(super) struct Lane<'wires> {
    strand: &'wires mut Strand,
    load: &'wires Messages,
    /// The places of our key and of the peer's. It takes sends only if both come first.
    keys: [&'wires usize; 2],
}

impl<'wires> Lane<'wires> {
    #[inline(always)]
    pub fn of(wires: &'wires mut Wires<Messages>, id: StrandId) -> Option<Self> {
        let slot = wires.slots.get_mut(usize::from(id))?;
        Some(Self {
            strand: slot.strand.as_mut()?,
            load: &wires.load,
            keys: [&slot.local_key, &slot.remote_key],
        })
    }
}

impl SendLane for Lane<'_> {
    #[inline(always)]
    fn room(&mut self) -> u64 {
        if self.keys == [&0; 2] { self.strand.room() } else { 0 }
    }

    #[inline(always)]
    fn offer(&self, group: u64) -> Option<LoneOffer> {
        self.strand.lone_offer(group)
    }

    #[inline(always)]
    fn write(
        &mut self,
        id: BufferId,
        source: Buffer,
        &LoneOffer { address, key, .. }: &LoneOffer,
    ) -> Option<u64> {
        let (key, remote) = (self.load.regions[source.region as usize].local[0], Remote { address, key });
        // Each arm compiles to less than the two together.
        match source.len {
            0 => None,
            1..=Strand::INLINE_BYTES => {
                self.strand.write_listable(id, source.len, self.load.local(source, 0), remote)
            }
            len => self.strand.write_listable(id, len, Local::new(source.address, len, key), remote),
        }
    }

    #[inline(always)]
    fn write_large(
        &mut self,
        id: BufferId,
        source: Buffer,
        &LoneOffer { address, key, .. }: &LoneOffer,
    ) -> u64 {
        let piece = Piece::new(id, 0, source.len, source.len);
        self.strand.write_alone(piece, self.load.local(source, 0), Remote { address, key })
    }

    #[inline(always)]
    fn ring(&mut self) {
        self.strand.ring();
    }

    #[inline(always)]
    fn is_quiet(&mut self) -> bool {
        self.strand.is_quiet()
    }

    #[inline(always)]
    fn take_acknowledgements(&mut self) -> (u64, bool) {
        let is_all = self.strand.take_acknowledgements();
        (self.strand.activity.acked, is_all)
    }
}

impl ReceiveLane for Lane<'_> {
    #[inline(always)]
    fn has_room(&self) -> bool {
        self.strand.has_room_for_offers()
    }

    #[inline(always)]
    fn write_offers(&mut self, group: u64, buffers: &[Buffer], receipt: bool) {
        self.strand.write_offers(
            (group, receipt),
            buffers,
            #[inline(always)]
            |region| {
                let keys = &self.load.regions[region as usize];
                (&keys.remote, keys.flags)
            },
        );
    }

    #[inline(always)]
    fn is_quiet(&mut self) -> bool {
        self.strand.is_quiet()
    }

    #[inline(always)]
    fn take_messages(&mut self, land: impl FnMut(BufferId, u32) -> bool) -> bool {
        self.strand.take_messages(land)
    }
}
