//! The net plugin's two ends of a link.

mod flush;
mod load;
mod registry;
mod socket;
mod wire;

use std::task::Poll;

use braid_protocol::link::Failure;
use braid_protocol::net::{Buffer, BufferId};
use nccl_plugin_api::net::{Receive, Route};
use nccl_plugin_api::{ErrorKind, Result};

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

/// The sending end. Dropping it closes the link without waiting for the peer.
pub struct Sender(pub(crate) Open<Messages>);

impl Sender {
    pub fn route(&self) -> Option<Route> {
        gauge::route(&self.0)
    }

    /// Starts a send, and gives the id to test.
    #[inline(always)]
    pub fn send(
        &mut self,
        buffer: nccl_plugin_api::net::Buffer,
        tag: i32,
        region: Option<&Region>,
    ) -> Result<Option<BufferId>> {
        let about = &self.0.about;
        if region.is_none() && !buffer.is_empty() {
            return Err(about.unregistered());
        }
        self.0.drive(
            #[inline(always)]
            |end| match &mut end.core.half {
                Half::Sending(sender) => sender.send(describe(buffer, tag, region), &mut end.wires),
                Half::Receiving(_) => Ok(None),
            },
        )
    }

    #[inline(always)]
    pub fn test(&mut self, id: BufferId) -> Result<Poll<()>> {
        let done = self.0.drive(
            #[inline(always)]
            |end| match &mut end.core.half {
                Half::Sending(sender) => sender.test(id, &mut end.wires),
                Half::Receiving(_) => Ok(false),
            },
        );
        Ok(if done? { Poll::Ready(()) } else { Poll::Pending })
    }
}

/// The receiving end. Dropping it closes the link without waiting for the peer.
pub struct Receiver(pub(crate) Open<Messages>);

impl Receiver {
    pub fn route(&self) -> Option<Route> {
        gauge::route(&self.0)
    }

    /// Offers a group of buffers, and gives the slot to test.
    #[inline(always)]
    pub fn receive(&mut self, group: &[Receive<'_, Region>]) -> Result<Option<usize>> {
        let about = &self.0.about;
        if group.iter().any(|it| it.region.is_none() && !it.buffer.is_empty()) {
            return Err(about.unregistered());
        }
        let buffers = group.iter().map(|it| describe(it.buffer, it.tag, it.region));
        self.0.drive(
            #[inline(always)]
            |end| match &mut end.core.half {
                Half::Receiving(receiver) => receiver.receive(buffers, &mut end.wires),
                Half::Sending(_) => Ok(None),
            },
        )
    }

    #[inline(always)]
    pub fn test(&mut self, slot: usize, sizes: &mut [usize]) -> Result<Poll<()>> {
        self.0.drive(|end| {
            let Half::Receiving(receiver) = &mut end.core.half else { return Ok(Poll::Pending) };
            let Some(strands) = receiver.test(slot, sizes, &mut end.wires)? else { return Ok(Poll::Pending) };
            end.core.flusher.note_arrival(strands);
            Ok(Poll::Ready(()))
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
