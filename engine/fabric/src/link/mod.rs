//! An RDMA connection: one end of the protocol's link, on verbs strands and the set-up socket.
//!
//! One lock guards an end. NCCL's thread takes it for each call, and finds it free: the keeper comes only when the
//! socket has news or nobody else is polling, and slow work is done without it.

mod ferry;
mod flush;
mod jobs;
mod joint;
mod registry;
mod report;
mod socket_strand;
mod wires;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::Poll;

use braid_protocol::net::{Buffer, BufferId};
use nccl_plugin_api::net::Receive;
use nccl_plugin_api::{ErrorKind, Result};

pub(crate) use joint::Opening;
use joint::{Core, Open};
pub use registry::{Region, Registrar};
pub(crate) use report::{abort_if, peer_ended, too_long};

use crate::Shared;
use crate::rdma::{Class, Gid, Port};
use crate::setup::{End, Ends, Path, Plan};

/// What never changes about one end of a link.
struct About {
    shared: Arc<Shared>,
    ends: Ends,
    plan: Plan,
    end: End,
    /// Turns the members of a bond, so that links which measure at once do not all rest the same one.
    turn: u8,
    /// Set once the link is closed or its memory is going, so that a ferry stops waiting for CUDA.
    abandoned: AtomicBool,
}

impl About {
    fn ports(&self) -> &[Arc<Port>] {
        self.shared.devices.rdma().map_or(&[], |rdma| &rdma.ports)
    }

    fn port(&self, path: &Path) -> &Arc<Port> {
        &self.ports()[path.port(self.end)]
    }

    /// Whether every port of an end's device is on the NIC that carries its set-up.
    fn loses_socket_with_device(&self, end: End) -> bool {
        let party = if end == self.end { &self.ends.ours } else { &self.ends.theirs };
        self.plan.members(end).all(|port| party.ports[port].carries_setup)
    }

    fn peer_gid(&self, path: &Path) -> Option<Gid> {
        self.ends.theirs.ports[path.port(self.end.other())].gid
    }

    /// Whether this end flushes what arrives in device memory.
    fn flushes(&self) -> bool {
        self.end == End::Receiver && !self.shared.settings.flush_disable
    }

    /// The class of what this end sends.
    fn class(&self) -> Class {
        let for_offers = self.shared.settings.offer_traffic_class.filter(|_| self.end == End::Receiver);
        Class { traffic_class: for_offers.unwrap_or(self.plan.class.traffic_class), ..self.plan.class }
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
pub struct Sender(pub(crate) Open);

impl Sender {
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
            |end| match &mut end.core {
                Core::Sending(sender) => sender.send(describe(buffer, tag, region), &mut end.wires),
                Core::Receiving(_) => Ok(None),
            },
        )
    }

    #[inline(always)]
    pub fn test(&mut self, id: BufferId) -> Result<Poll<()>> {
        let done = self.0.drive(
            #[inline(always)]
            |end| match &mut end.core {
                Core::Sending(sender) => sender.test(id, &mut end.wires),
                Core::Receiving(_) => Ok(false),
            },
        );
        Ok(if done? { Poll::Ready(()) } else { Poll::Pending })
    }
}

/// The receiving end. Dropping it closes the link without waiting for the peer.
pub struct Receiver(pub(crate) Open);

impl Receiver {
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
            |end| match &mut end.core {
                Core::Receiving(receiver) => receiver.receive(buffers, &mut end.wires),
                Core::Sending(_) => Ok(None),
            },
        )
    }

    #[inline(always)]
    pub fn test(&mut self, slot: usize, sizes: &mut [usize]) -> Result<Poll<()>> {
        self.0.drive(|end| {
            let Core::Receiving(receiver) = &mut end.core else { return Ok(Poll::Pending) };
            let Some(strands) = receiver.test(slot, sizes, &mut end.wires)? else { return Ok(Poll::Pending) };
            end.flusher.note_arrival(strands);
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
        self.0.drive(|end| Ok(Some(end.flusher.start(buffer, &mut end.wires))))
    }

    #[inline(never)]
    pub fn test_flush(&mut self, number: u64) -> Result<Poll<()>> {
        self.0.drive(|end| {
            if end.flusher.is_done(number, &mut end.wires) {
                return Ok(Poll::Ready(()));
            }
            end.flusher.failure.map_or(Ok(Poll::Pending), Err)
        })
    }
}
