//! The sender's side of set-up.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use nccl_plugin_api::net::Handle;
use nccl_plugin_api::{ErrorKind, Result};

use super::dial::Dial;
use super::handle::Invitation;
use super::messages::Hello;
use super::{Channel, Connection, Ends, Message, Party, overdue};
use crate::link::{self, Opening};
use crate::rdma::Class;
use crate::{Fabric, Shared, stream, usage_error};

const MAX_DATA_SOCKETS: u8 = 64;

/// A connection that its sender is still making.
pub struct Connecting {
    shared: Arc<Shared>,
    started: Instant,
    ends: Ends,
    hello: Option<Box<Hello>>,
    /// The set-up socket, and then any data sockets.
    dials: Vec<(Dial, Option<TcpStream>)>,
    channel: Option<Channel>,
    opening: Option<Opening>,
}

impl Fabric {
    /// `class` is the communicator's traffic class.
    pub fn connect(&self, device: usize, handle: &Handle, class: Option<u32>) -> Result<Connecting> {
        let (shared, settings) = (self.0.clone(), &self.0.settings);
        let ours = Party::this(&shared, device);
        let Some(mut invitation) = Invitation::from_handle(handle) else {
            return Err(usage_error(format_args!(
                "connecting from {ours} failed: the peer's handle is not Braid's; set NCCL_NET_PLUGIN=braid and \
                 NCCL_NET=Braid on every node"
            )));
        };
        let theirs = Party { host: invitation.host, device: invitation.device, ..Party::default() };
        let ends = Ends { ours: ours.clone(), theirs, sending: true };
        if invitation.address.ip().is_loopback() && invitation.loopback != shared.host.loopback {
            return Err(ends.error(
                ErrorKind::Usage,
                format_args!(
                    "the peer listens on the loopback address {} of another host or network namespace; set \
                     NCCL_SOCKET_IFNAME there to a real interface (a ^ list must exclude lo itself)",
                    invitation.address.ip()
                ),
            ));
        }
        // A link-local address means nothing without one of our own interfaces.
        if let (SocketAddr::V6(theirs), SocketAddr::V6(ours)) =
            (&mut invitation.address, shared.devices.interface(device).address)
        {
            theirs.set_scope_id(ours.scope_id());
        }
        let factor = |value: Option<u8>| value.unwrap_or(1).max(1);
        let sockets = factor(settings.socket_threads).saturating_mul(factor(settings.sockets_per_thread));
        let hello = Hello {
            data_sockets: if ours.is_rdma() { 0 } else { sockets.min(MAX_DATA_SOCKETS) },
            party: ours,
            class: Class::choose(settings, class),
            strands_per_port: settings.strands_per_port,
            smallest_stripe: settings.smallest_stripe,
        };
        let dial = |number: u8| (Dial::new(invitation.address, &invitation.token, number.into()), None);
        let dials = (0..=hello.data_sockets).map(dial).collect();
        Ok(Connecting {
            shared,
            started: Instant::now(),
            ends,
            hello: Some(hello.into()),
            dials,
            channel: None,
            opening: None,
        })
    }
}

impl Connecting {
    pub fn poll(&mut self) -> Result<Poll<Connection<link::Sender, stream::Sender>>> {
        if self.opening.is_none() {
            match self.greet().map_err(|why| self.ends.error(ErrorKind::Remote, why))? {
                Some(stream) => return Ok(Poll::Ready(Connection::Stream(stream))),
                None if self.opening.is_none() => return Ok(Poll::Pending),
                None => {}
            }
        }
        let overdue = overdue(self.started, &self.shared.settings, "the strands");
        let opened = Opening::poll(&mut self.opening, overdue)?;
        Ok(opened.map(|(open, registrar)| Connection::Link(link::Sender(open), registrar)))
    }

    /// Goes as far as the welcome, which gives a stream or sets `opening`.
    fn greet(&mut self) -> std::result::Result<Option<stream::Sender>, String> {
        let settings = &self.shared.settings;
        let pending = |waiting_for| overdue(self.started, settings, waiting_for).map_or(Ok(None), Err);
        if self.channel.is_none() {
            for (dial, socket) in self.dials.iter_mut().filter(|(_, socket)| socket.is_none()) {
                *socket = dial.poll(settings)?;
            }
            if self.dials.iter().any(|(_, socket)| socket.is_none()) {
                return pending("the listener");
            }
            self.channel = self.dials[0].1.take().map(Channel::new);
        }
        let Some(channel) = &mut self.channel else { return Ok(None) };
        if let Some(hello) = self.hello.take() {
            channel.queue(&Message::Hello(hello), &[]);
        }
        channel.flush();
        let (theirs, plan) = match channel.receive() {
            Some((Message::Welcome(theirs, plan), _)) => (theirs, plan),
            Some((Message::Abort(why), _)) => return Err(why),
            Some(_) => return Err("the peer answered out of turn".into()),
            None => {
                return channel
                    .ending
                    .as_ref()
                    .map_or_else(|| pending("a welcome"), |it| Err(format!("{it} during set-up")));
            }
        };
        self.ends.theirs = *theirs;
        let (Some(channel), ends) = (self.channel.take(), self.ends.clone()) else { return Ok(None) };
        match plan {
            Some(plan) if plan.fits([&ends.ours, &ends.theirs]) => {
                self.opening = Some(Opening::new(self.shared.clone(), ends, *plan, channel));
                Ok(None)
            }
            None if !ends.ours.is_rdma() => {
                let sockets = self.dials.drain(..).filter_map(|(_, socket)| socket).collect();
                Ok(Some(stream::Sender::new(ends, channel, sockets, settings)))
            }
            _ => Err("the peer's plan does not fit our devices".into()),
        }
    }
}
