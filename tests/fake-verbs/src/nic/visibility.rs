//! When what a NIC has written becomes visible: as late as verbs and PCIe allow, on hosts that ask for it.

use std::time::Instant;

use super::memory::{Region, Span};
use super::{Id, World};

/// A CPU may poll for a lone word, such as a credit. On hardware that always lands in the end.
const POLLED_WORD: usize = 8;

/// A write that has left the NIC and not yet reached its memory.
pub struct Unflushed {
    pub at: Span,
    bytes: Vec<u8>,
    /// The queue pair that took it, if it was an RDMA write.
    pair: Option<Id>,
    /// Its NIC has stopped since. It is past the NIC, so a read through any other pushes it home.
    stranded: bool,
}

/// An atomic that has read its word and not yet written it.
#[derive(Clone, Copy)]
pub struct HalfDone {
    at: Span,
    value: u64,
    pub due: Instant,
}

impl World {
    pub fn load(&mut self, at: Span) -> Result<Vec<u8>, i32> {
        self.order_behind_own_writes(at);
        self.access(at, |process| process.read_bytes(at.address, at.length as usize))
    }

    /// `pair` is the responder of an RDMA write. Other bytes for host memory have a completion, which shows them.
    pub fn store(&mut self, at: Span, bytes: &[u8], pair: Option<Id>) -> Result<(), i32> {
        let Region { nic, ref record, .. } = self.regions[&at.region];
        let host = self.host_of(nic);
        let hidden = match record.device_memory {
            true => host.needs_flush || host.hides_writes,
            false => host.hides_writes && pair.is_some() && bytes.len() != POLLED_WORD,
        };
        if record.alive && hidden {
            self.nics[nic].unflushed.push(Unflushed { at, bytes: bytes.to_vec(), pair, stranded: false });
            return Ok(());
        }
        self.order_behind_own_writes(at);
        self.store_now(at, bytes)
    }

    /// A NIC always sees its own earlier writes, and never passes them.
    fn order_behind_own_writes(&mut self, at: Span) {
        let Region { nic, process, .. } = self.regions[&at.region];
        let overlaps = |other: Span| {
            other.address < at.address + at.length
                && at.address < other.address + other.length
                && self.regions[&other.region].process == process
        };
        let nic = &self.nics[nic];
        if nic.unflushed.iter().map(|write| write.at).chain(nic.half_done.map(|half| half.at)).any(overlaps) {
            self.flush_behind(at);
        }
    }

    /// A read pushes ahead of it what the same NIC wrote to the same process, but only one of device memory
    /// pushes anything to the GPU.
    pub fn flush_behind(&mut self, read: Span) {
        let Region { nic, process, ref record, .. } = self.regions[&read.region];
        let of_device = record.device_memory;
        self.finish_atomic(nic);
        for writer in (0..self.nics.len()).filter(|&other| other != nic).chain([nic]) {
            self.reveal(writer, |write, region| {
                (writer == nic || write.stranded)
                    && region.process == process
                    && (of_device || !region.record.device_memory)
            });
        }
    }

    /// A completion is itself a write to host memory, which cannot pass its queue pair's earlier ones.
    pub fn reveal_host_writes(&mut self, pair: Id) {
        self.reveal(self.pairs[&pair].nic, |write, region| {
            write.pair == Some(pair) && !region.record.device_memory
        });
    }

    pub fn reveal(&mut self, nic: usize, chosen: impl Fn(&Unflushed, &Region) -> bool) {
        let regions = &self.regions;
        for write in
            self.nics[nic].unflushed.extract_if(.., |write| chosen(write, &regions[&write.at.region]))
        {
            let _ = regions[&write.at.region].process.write_bytes(write.at.address, &write.bytes);
        }
    }

    pub fn strand_writes(&mut self, nic: usize) {
        self.nics[nic].unflushed.iter_mut().for_each(|write| write.stranded = true);
    }

    /// The second half of an atomic that `pair` took.
    pub fn store_atomic(&mut self, pair: Id, at: Span, value: u64) -> Result<(), i32> {
        let nic = self.pairs[&pair].nic;
        let gap = self.host_of(nic).atomic_gap;
        if gap.is_zero() {
            return self.store_now(at, &value.to_ne_bytes());
        }
        let due = Instant::now() + gap;
        self.nics[nic].half_done = Some(HalfDone { at, value, due });
        let answer = &mut self.pair(pair).last_arrival;
        *answer = due.max(*answer);
        Ok(())
    }

    pub fn finish_atomic(&mut self, nic: usize) {
        if let Some(HalfDone { at, value, .. }) = self.nics[nic].half_done.take() {
            let _ = self.store_now(at, &value.to_ne_bytes());
        }
    }
}
