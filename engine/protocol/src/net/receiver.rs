//! The receiving end: offers buffers, and counts what lands in them.

use super::{
    Buffer, BufferId, GROUP_SIZE, GROUPS, Offer, POLLS_PER_TENDING, Part, Piece, ReceiveWire, slot_of,
};
use crate::link::{Config, Failure, Link, Traffic};
use crate::{Control, StrandId};

const MISFIT: Failure = Failure::Protocol("a piece does not fit any buffer on offer");

/// The receiving end of a link.
pub struct Receiver {
    pub link: Link,
    inbox: Inbox,
    polls: u32,
}

struct Inbox {
    groups: Box<[Group; GROUPS]>,
    next: u64,
    unfinished: usize,
}

#[derive(Clone, Copy, Default)]
struct Group {
    number: u64,
    /// Zero when the slot is free.
    count: u8,
    /// A bit for each buffer that is not yet full.
    unfilled: u8,
    /// Whether it was offered by control message as well as by strand.
    offered_twice: bool,
    /// A bit for each strand that brought a piece, modulo 64.
    strands: u64,
    buffers: [Buffer; GROUP_SIZE],
    fills: [Fill; GROUP_SIZE],
}

#[derive(Clone, Copy, Default)]
struct Fill {
    arrived: u32,
    total: Option<u32>,
}

impl Receiver {
    pub fn new(config: Config) -> Self {
        let inbox =
            Inbox { groups: Box::new([Group::default(); GROUPS]), next: config.first_number, unfinished: 0 };
        Self { link: Link::new(config, false), inbox, polls: 0 }
    }

    /// Offers 1 to 8 buffers, and gives the slot to test. `None` means that the ring is full.
    #[inline(always)]
    pub fn receive(
        &mut self,
        buffers: impl ExactSizeIterator<Item = Buffer>,
        wire: &mut impl ReceiveWire,
    ) -> Result<Option<usize>, Failure> {
        if let Some(failure) = self.link.failure() {
            return Err(failure);
        }
        let (number, count) = (self.inbox.next, buffers.len());
        let group = &mut self.inbox.groups[slot_of(number)];
        if group.count != 0 {
            return Ok(None);
        }
        (group.number, group.strands) = (number, 0);
        group.count = count.clamp(1, GROUP_SIZE).try_into().unwrap_or(0);
        group.unfilled = u8::MAX >> (8 - group.count);
        for ((place, fill), buffer) in group.buffers.iter_mut().zip(&mut group.fills).zip(buffers) {
            (*place, *fill) = (buffer, Fill::default());
        }
        // If the slot's last group finished without its written offer, that may still land on top of this one.
        let slot_is_safe = !std::mem::take(&mut group.offered_twice);
        let strand = self.link.lead().filter(|_| slot_is_safe);
        let written = match strand {
            Some(strand) => wire.write_offers(strand, number, &group.buffers[..count]),
            None => false,
        };
        if !written {
            group.tell(&mut self.link, wire);
            self.link.flush(wire);
        }
        self.inbox.next = number.wrapping_add(1);
        self.inbox.unfinished += 1;
        Ok(Some(slot_of(number)))
    }

    /// Makes progress. Once every byte of the group is in place, frees its slot, fills `sizes`, and gives a bit
    /// for each strand that brought a piece, modulo 64.
    #[inline(always)]
    pub fn test(
        &mut self,
        slot: usize,
        sizes: &mut [usize],
        wire: &mut impl ReceiveWire,
    ) -> Result<Option<u64>, Failure> {
        if self.inbox.groups[slot].unfilled != 0 {
            self.progress(wire);
        }
        let group = &mut self.inbox.groups[slot];
        if group.unfilled != 0 {
            return self.link.failure().map_or(Ok(None), Err);
        }
        match sizes {
            [only] => *only = group.fills[0].arrived as usize,
            _ => sizes.iter_mut().zip(&group.fills).for_each(|(size, fill)| *size = fill.arrived as usize),
        }
        group.count = 0;
        Ok(Some(group.strands))
    }

    #[inline(never)]
    fn progress(&mut self, wire: &mut impl ReceiveWire) {
        self.polls += 1;
        if self.polls >= POLLS_PER_TENDING || self.link.is_urgent() {
            return self.tend(wire);
        }
        let mut index = 0;
        while let Some(&strand) = self.link.live().get(index) {
            self.link.poll(strand, &mut self.inbox, wire);
            index += 1;
        }
    }

    /// Polls every strand and does the link's housekeeping. Call it when nobody else polls.
    #[inline(never)]
    pub fn tend(&mut self, wire: &mut impl ReceiveWire) {
        self.polls = 0;
        self.link.tend(&mut self.inbox, wire);
    }

    /// Whether an unfinished receive lies in the region.
    pub fn uses(&self, region: u32) -> bool {
        self.inbox.unfinished > 0
            && (0..=BufferId::MAX).any(|id| self.inbox.unfilled(id).is_some_and(|it| it.region == region))
    }

    /// The number of the oldest group that is not full.
    pub fn first_unfinished(&self) -> u64 {
        let age = |group: &Group| self.inbox.next.wrapping_sub(group.number);
        let oldest = self.inbox.groups.iter().filter(|group| group.unfilled != 0).map(age).max();
        self.inbox.next.wrapping_sub(oldest.unwrap_or(0))
    }
}

impl Inbox {
    /// The buffer that a piece is for, if that is still waiting for one.
    fn unfilled(&self, id: BufferId) -> Option<&Buffer> {
        let (group, index) = (&self.groups[usize::from(id) / GROUP_SIZE], usize::from(id) % GROUP_SIZE);
        (group.unfilled & 1 << index != 0).then(|| &group.buffers[index])
    }
}

impl Fill {
    /// Counts a piece of a message that was split, and tells whether that is all of it.
    fn add(&mut self, piece: Piece, capacity: u32) -> Result<bool, Failure> {
        self.arrived = self.arrived.saturating_add(piece.len);
        if let Part::Last { offset } = piece.part {
            self.total = Some(offset.saturating_add(piece.len));
        }
        let total = self.total.unwrap_or(capacity);
        if self.arrived > total || total > capacity {
            Err(MISFIT)
        } else {
            Ok(self.total == Some(self.arrived))
        }
    }
}

impl Group {
    #[cold]
    fn tell(&self, link: &mut Link, wire: &impl ReceiveWire) {
        for (index, &Buffer { address, len, tag, region }) in (0..self.count).zip(&self.buffers) {
            let keys = wire.keys(region);
            link.tell(Control::Offer(Offer {
                group: self.number,
                index,
                count: self.count,
                address,
                len,
                tag,
                keys,
            }));
        }
    }
}

impl<W: ReceiveWire> Traffic<W> for Inbox {
    fn is_waiting(&mut self) -> bool {
        self.unfinished > 0
    }

    #[inline]
    fn arrived(&mut self, strand: StrandId, piece: Piece, _: &mut W) -> Result<u32, Failure> {
        let id = usize::from(piece.buffer);
        let (group, index) = (&mut self.groups[id / GROUP_SIZE], id % GROUP_SIZE);
        let fill = &mut group.fills[index];
        let capacity = group.buffers[index].len;
        let is_full = match piece.part {
            Part::Whole if piece.len <= capacity && fill.arrived == 0 => {
                fill.arrived = piece.len;
                true
            }
            _ => fill.add(piece, capacity)?,
        };
        if group.unfilled & 1 << index == 0 {
            return Err(MISFIT);
        }
        group.strands |= 1 << (strand % 64);
        if is_full {
            group.unfilled &= !(1 << index);
            self.unfinished -= usize::from(group.unfilled == 0);
        }
        Ok(piece.len)
    }

    fn carried(&mut self, strand: StrandId, piece: Piece, offset: u32, wire: &mut W) -> Result<(), Failure> {
        let fits = |buffer: &&Buffer| offset.checked_add(piece.len).is_some_and(|end| end <= buffer.len);
        wire.place(strand, self.unfilled(piece.buffer).filter(fits).ok_or(MISFIT)?, offset);
        Ok(())
    }

    fn offer_again(&mut self, link: &mut Link, wire: &mut W) {
        for age in (1..=GROUPS as u64).rev() {
            let group = &mut self.groups[slot_of(self.next.wrapping_sub(age))];
            if group.unfilled != 0 {
                group.offered_twice = true;
                group.tell(link, wire);
            }
        }
    }
}
