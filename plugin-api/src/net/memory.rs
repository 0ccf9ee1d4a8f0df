//! NCCL's memory, as far as safe code may see it.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};

/// A request's place in its connection.
pub(super) type Slot = u8;
pub(super) const SLOTS: usize = 1 << Slot::BITS;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// The CPU may touch it.
    Host,
    /// It is a GPU's, and the CPU may not.
    Device,
}

/// A range to register.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Memory<'call> {
    /// Its first byte.
    pub address: usize,
    /// Its length in bytes.
    pub len: usize,
    /// Where it lives.
    pub kind: MemoryKind,
    /// The dma-buf that holds it, if NCCL exported one.
    pub dma_buf: Option<DmaBuf<'call>>,
}

impl<'call> Memory<'call> {
    /// A range of the plugin's own.
    pub fn new(address: usize, len: usize, kind: MemoryKind, dma_buf: Option<DmaBuf<'call>>) -> Self {
        Self { address, len, kind, dma_buf }
    }
}

/// A dma-buf. NCCL closes the descriptor right after the call, so duplicate it to keep it.
#[derive(Clone, Copy, Debug)]
pub struct DmaBuf<'call> {
    /// The descriptor.
    pub fd: BorrowedFd<'call>,
    /// Where the range starts in it.
    pub offset: u64,
}

/// Names the buffer of a request. [`Loans`] gives its bytes while the request is in flight.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub(super) address: usize,
    pub(super) len: usize,
    /// The loan that covers it; zero if the CPU may not touch it.
    pub(super) ticket: u64,
    pub(super) slot: Slot,
}

impl Buffer {
    /// Its first byte, for a NIC.
    pub fn address(&self) -> usize {
        self.address
    }

    /// Its length in bytes, at most `i32::MAX`.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// One buffer of a grouped receive or flush.
#[derive(Debug)]
#[non_exhaustive]
pub struct Receive<'call, Region> {
    /// Where the message goes. It may be shorter than this, but not longer.
    pub buffer: Buffer,
    /// The tag that its send must carry; zero in a flush.
    pub tag: i32,
    /// The registration that covers the buffer. NCCL may leave it out for an empty one.
    pub region: Option<&'call Region>,
}

/// The host buffers that NCCL has lent to one end of a connection.
///
/// NCCL may free a buffer as soon as its request is done, so bytes are lent only for the length of a call.
#[derive(Debug)]
pub struct Loans {
    tickets: [u64; SLOTS],
    next_ticket: u64,
    writable: bool,
}

impl Loans {
    pub(super) fn new(writable: bool) -> Self {
        Self { tickets: [0; SLOTS], next_ticket: 0, writable }
    }

    /// Lends the buffers of the request in `slot`. No two loans in a process share a ticket.
    #[inline]
    pub(super) fn lend(&mut self, slot: Slot) -> u64 {
        const BLOCK: u64 = 1 << 24;
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(BLOCK);
        if self.next_ticket.is_multiple_of(BLOCK) {
            self.next_ticket = NEXT_BLOCK.fetch_add(BLOCK, Ordering::Relaxed);
        }
        let ticket = self.next_ticket;
        (self.tickets[usize::from(slot)], self.next_ticket) = (ticket, ticket + 1);
        ticket
    }

    #[inline]
    pub(super) fn end(&mut self, slot: Slot) {
        self.tickets[usize::from(slot)] = 0;
    }

    #[inline]
    fn start_of(&self, buffer: &Buffer) -> Option<*mut u8> {
        if buffer.is_empty() {
            return Some(std::ptr::dangling_mut());
        }
        let lent = buffer.ticket != 0 && self.tickets[usize::from(buffer.slot)] == buffer.ticket;
        lent.then(|| std::ptr::with_exposed_provenance_mut(buffer.address))
    }

    /// A buffer's bytes; `None` for device memory, a finished request or another connection's buffer.
    #[inline]
    pub fn read(&self, buffer: &Buffer) -> Option<&[u8]> {
        // SAFETY: NCCL keeps a host buffer valid while its request is in flight, which the ticket shows. The
        // loan cannot end while `self` is borrowed.
        self.start_of(buffer).map(|start| unsafe { std::slice::from_raw_parts(start, buffer.len) })
    }

    /// A receive buffer's bytes, to fill; `None` as for [`Loans::read`], and for a send's buffer.
    #[inline]
    pub fn write(&mut self, buffer: &Buffer) -> Option<&mut [u8]> {
        let start = self.start_of(buffer).filter(|_| self.writable)?;
        // SAFETY: as in `read`; the exclusive borrow of `self` keeps this the only slice.
        Some(unsafe { std::slice::from_raw_parts_mut(start, buffer.len) })
    }
}
