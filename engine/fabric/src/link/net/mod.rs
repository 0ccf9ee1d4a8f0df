//! The net plugin's two ends of a link.

mod flush;
mod gate;
mod lane;
mod load;
mod registry;
mod socket;
mod wire;

use std::task::Poll;

use braid_protocol::link::Failure;
use braid_protocol::net::{self, Buffer, GROUP_SIZE, LARGE};
use nccl_plugin_api::net::{Receive, Route};
use nccl_plugin_api::{ErrorKind, Result};

use gate::Gate;
use load::Half;
pub(crate) use load::Messages;
pub use registry::{Region, Registrar};

use super::{About, Open, gauge};
use crate::setup::End;

impl About {
    /// Whether this end flushes what arrives in device memory.
    fn flushes(&self) -> bool {
        self.end == End::Receiver && !self.shared.settings.flush_disable
    }

    #[cold]
    fn unregistered(&self) -> nccl_plugin_api::Error {
        self.ends.error(ErrorKind::Argument, "a buffer that is not empty came with no registration")
    }
}

/// Describes a buffer to the protocol.
#[inline(always)]
fn describe(buffer: nccl_plugin_api::net::Buffer, tag: i32, region: Option<&Region>) -> Buffer {
    let len = buffer.len().try_into().unwrap_or(u32::MAX);
    Buffer { address: buffer.address() as u64, len, tag, region: region.map_or(0, Region::id) }
}

/// The protocol's name for a send, in one word. A run's groups come first, so that one comparison finds them done.
#[derive(Clone, Copy)]
pub struct SendId(pub u64);

impl SendId {
    const MATCHED: u64 = 1 << 62;
    const EARLY: u64 = 1 << 63;

    #[inline(always)]
    fn pack(id: net::SendId) -> Self {
        Self(match id {
            net::SendId::InRun(group) => group,
            net::SendId::Matched(id) => Self::MATCHED | u64::from(id),
            net::SendId::Early(place) => Self::EARLY | u64::from(place),
        })
    }

    #[inline(always)]
    fn unpack(self) -> net::SendId {
        match self.0 {
            ..Self::MATCHED => net::SendId::InRun(self.0),
            Self::MATCHED..Self::EARLY => net::SendId::Matched(self.0.to_le_bytes()[0]),
            Self::EARLY.. => net::SendId::Early(self.0.to_le_bytes()[0]),
        }
    }
}

/// The sending end. Dropping it closes the link without waiting for the peer.
pub struct Sender {
    link: Open<Messages>,
    gate: Gate,
    /// What the protocol last said of its runs, so that most tests of them need no lock.
    done_below: u64,
}

impl Sender {
    pub(crate) fn new(link: Open<Messages>) -> Self {
        Self { link, gate: Gate::default(), done_below: 0 }
    }

    pub fn route(&self) -> Option<Route> {
        gauge::route(&self.link)
    }

    /// Whether the offer that the last send was refused for is still missing.
    #[inline(always)]
    pub fn is_blocked(&mut self) -> bool {
        self.gate.is_shut(&self.link.stirred)
    }

    #[inline(always)]
    pub fn quick_send(
        &mut self,
        buffer: nccl_plugin_api::net::Buffer,
        tag: i32,
        region: &Region,
    ) -> Option<SendId> {
        if buffer.len() >= LARGE as usize {
            return self.quick_send_large(buffer.address(), buffer.len(), tag, region);
        }
        self.link.quickly(
            #[inline(always)]
            |end| match &mut end.core.half {
                Half::Sending(sender) => {
                    sender.quick_send(describe(buffer, tag, Some(region)), &mut end.wires).map(SendId::pack)
                }
                Half::Receiving(_) => None,
            },
        )
    }

    /// It is marked cold only so that a small send keeps the registers.
    #[cold]
    #[inline(never)]
    fn quick_send_large(&mut self, address: usize, len: usize, tag: i32, region: &Region) -> Option<SendId> {
        let source = Buffer { address: address as u64, len: len.try_into().ok()?, tag, region: region.id() };
        self.link.quickly(|end| match &mut end.core.half {
            Half::Sending(sender) => sender.quick_send_large(source, &mut end.wires).map(SendId::pack),
            Half::Receiving(_) => None,
        })
    }

    /// Starts a send, and gives the id to test.
    pub fn send(
        &mut self,
        buffer: nccl_plugin_api::net::Buffer,
        tag: i32,
        region: Option<&Region>,
    ) -> Result<Option<SendId>> {
        if region.is_none() && !buffer.is_empty() {
            return Err(self.link.about.unregistered());
        }
        self.link.drive(|end| {
            let Half::Sending(sender) = &mut end.core.half else { return Ok(None) };
            if self.gate.open() {
                sender.tend(&mut end.wires);
            }
            let id = sender.send(describe(buffer, tag, region), &mut end.wires)?;
            if let Some((strand, group)) = id.is_none().then(|| sender.awaited()).flatten()
                && let Some(strand) = end.wires.verbs(strand)
            {
                self.gate.shut(strand.watch_offer(group), group, &self.link.stirred);
            }
            Ok(id.map(SendId::pack))
        })
    }

    #[inline(always)]
    pub fn quick_test(&mut self, id: SendId) -> Option<Poll<()>> {
        if id.0 < self.done_below {
            return Some(Poll::Ready(()));
        }
        self.poll_quickly(id)
    }

    #[inline(never)]
    fn poll_quickly(&mut self, id: SendId) -> Option<Poll<()>> {
        self.link.quickly(
            #[inline(always)]
            |end| {
                let Half::Sending(sender) = &mut end.core.half else { return None };
                let outcome = sender.quick_test(id.unpack(), &mut end.wires);
                self.done_below = sender.done_below();
                outcome
            },
        )
    }

    #[inline(always)]
    pub fn test(&mut self, id: SendId) -> Result<Poll<()>> {
        self.link.drive(
            #[inline(always)]
            |end| {
                let Half::Sending(sender) = &mut end.core.half else { return Ok(Poll::Pending) };
                let outcome = sender.test(id.unpack(), &mut end.wires);
                self.done_below = sender.done_below();
                outcome
            },
        )
    }
}

/// The receiving end. Dropping it closes the link without waiting for the peer.
pub struct Receiver(pub(crate) Open<Messages>);

impl Receiver {
    pub fn route(&self) -> Option<Route> {
        gauge::route(&self.0)
    }

    #[inline(always)]
    pub fn quick_receive(&mut self, one: &Receive<'_, Region>) -> Option<usize> {
        let buffer = describe(one.buffer, one.tag, Some(one.region?));
        self.0.quickly(
            #[inline(always)]
            |end| match &mut end.core.half {
                Half::Receiving(receiver) => receiver.quick_receive(buffer, &mut end.wires),
                Half::Sending(_) => None,
            },
        )
    }

    /// Offers a group of buffers, and gives the slot to test.
    pub fn receive(&mut self, group: &[Receive<'_, Region>]) -> Result<Option<usize>> {
        let about = &self.0.about;
        if group.iter().any(|it| it.region.is_none() && !it.buffer.is_empty()) {
            return Err(about.unregistered());
        }
        let mut buffers = [Buffer::default(); GROUP_SIZE];
        buffers.iter_mut().zip(group).for_each(|(place, it)| *place = describe(it.buffer, it.tag, it.region));
        self.0.drive(|end| match &mut end.core.half {
            Half::Receiving(receiver) => receiver.receive(&buffers[..group.len()], &mut end.wires),
            Half::Sending(_) => Ok(None),
        })
    }

    /// For a group of one buffer. It gives the message's length.
    #[inline(always)]
    pub fn quick_test(&mut self, slot: usize) -> Option<Poll<usize>> {
        self.0.quickly(
            #[inline(always)]
            |end| {
                let Half::Receiving(receiver) = &mut end.core.half else { return None };
                Some(receiver.quick_test(slot, &mut end.wires)?.map(|filled| {
                    end.core.flusher.note_arrival(filled.strands);
                    filled.len as usize
                }))
            },
        )
    }

    #[inline(always)]
    pub fn test(&mut self, slot: usize, sizes: &mut [usize]) -> Result<Poll<()>> {
        self.0.drive(|end| {
            let Half::Receiving(receiver) = &mut end.core.half else { return Ok(Poll::Pending) };
            Ok(receiver
                .test(slot, sizes, &mut end.wires)?
                .map(|it| end.core.flusher.note_arrival(it.strands)))
        })
    }

    /// Starts to flush what has arrived in device memory, and gives the number to test, if there is any to flush.
    pub fn flush(&mut self, group: &[Receive<'_, Region>]) -> Result<Option<u64>> {
        let about = &self.0.about;
        let on_device =
            |it: &&Receive<'_, Region>| !it.buffer.is_empty() && it.region.is_some_and(Region::is_device);
        let Some(last) = group.iter().rfind(on_device).filter(|_| about.flushes()) else {
            return Ok(None);
        };
        let buffer = describe(last.buffer, 0, last.region);
        self.0.drive(|end| Ok(Some(end.core.flusher.start(buffer, &mut end.wires))))
    }

    #[inline(never)]
    pub fn test_flush(&mut self, number: u64) -> Result<Poll<()>> {
        self.0.drive(|end| {
            if end.core.flusher.is_done(number, &mut end.wires) {
                return Ok(Poll::Ready(()));
            }
            if end.is_broken { Err(Failure::Local) } else { Ok(Poll::Pending) }
        })
    }
}
