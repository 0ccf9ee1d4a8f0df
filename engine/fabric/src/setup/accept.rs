//! The receiver's side of set-up.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use nccl_plugin_api::net::Handle;
use nccl_plugin_api::{ErrorKind, Result};

use super::door::Door;
use super::handle::Invitation;
use super::{Channel, Connection, Ends, Message, Party, Plan, overdue};
use crate::link::{self, Opening};
use crate::{Fabric, Shared, interfaces, stream, system_error};

/// Waits for one connection.
pub struct Listener {
    shared: Arc<Shared>,
    /// From the first poll, since NCCL may listen long before it means to accept.
    started: Option<Instant>,
    ends: Ends,
    door: Door,
    channel: Option<Channel>,
    data_sockets: BTreeMap<u8, TcpStream>,
    opening: Option<Opening>,
}

impl Fabric {
    pub fn listen(&self, device: usize) -> Result<(Listener, Handle)> {
        let shared = self.0.clone();
        let (ours, interface) = (Party::this(&shared, device), shared.devices.interface(device));
        let door = Door::open(interface.address, &shared).map_err(|error| {
            let interface = interfaces::describe(interface);
            system_error(format_args!(
                "{ours} cannot listen on {interface}: {error}; check NCCL_SOCKET_IFNAME and ulimit -n"
            ))
        })?;
        let (host, device, loopback) = (ours.host.clone(), ours.device.clone(), shared.host.loopback);
        let handle =
            Invitation { token: door.token, address: door.address, loopback, host, device }.to_handle();
        let theirs = Party { host: "a peer".into(), device: "yet unknown".into(), ..Party::default() };
        let ends = Ends { ours, theirs, sending: false };
        Ok((
            Listener {
                shared,
                started: None,
                ends,
                door,
                channel: None,
                data_sockets: BTreeMap::new(),
                opening: None,
            },
            handle,
        ))
    }
}

impl Listener {
    pub fn poll(&mut self) -> Result<Poll<Connection<link::Receiver, stream::Receiver>>> {
        let started = *self.started.get_or_insert_with(Instant::now);
        if self.opening.is_none() {
            let greeted = self.greet(started).map_err(|why| {
                self.channel
                    .take()
                    .into_iter()
                    .for_each(|mut channel| channel.send(&Message::Abort(why.clone())));
                self.ends.error(ErrorKind::Remote, why)
            });
            match greeted? {
                Some(stream) => return Ok(Poll::Ready(Connection::Stream(stream))),
                None if self.opening.is_none() => return Ok(Poll::Pending),
                None => {}
            }
        }
        let opened =
            Opening::poll(&mut self.opening, overdue(started, &self.shared.settings, "the strands"))?;
        Ok(opened.map(|(open, registrar)| Connection::Link(link::Receiver(open), registrar)))
    }

    /// Goes as far as the welcome, which gives a stream or sets `opening`.
    fn greet(&mut self, started: Instant) -> std::result::Result<Option<stream::Receiver>, String> {
        let settings = &self.shared.settings;
        self.door.poll(&self.shared, |number, socket| match u8::try_from(number) {
            Ok(0) => _ = self.channel.get_or_insert_with(|| Channel::new(socket)),
            Ok(number) => drop(self.data_sockets.insert(number, socket)),
            Err(_) => {}
        })?;
        let pending = |waiting_for| overdue(started, settings, waiting_for).map_or(Ok(None), Err);
        let Some(channel) = &mut self.channel else { return pending("the peer to connect") };
        let hello = match channel.receive() {
            Some((Message::Hello(hello), _)) => hello,
            Some(_) => return Err("the peer spoke out of turn".into()),
            None => {
                return channel
                    .ending
                    .as_ref()
                    .map_or_else(|| pending("a hello"), |it| Err(format!("{it} during set-up")));
            }
        };
        self.ends.theirs = hello.party.clone();
        let plan = Plan::make(&hello, &self.ends.ours, settings)?;
        // The sender says hello only once each of its sockets has been answered.
        if plan.is_none()
            && (hello.data_sockets == 0 || !self.data_sockets.keys().copied().eq(1..=hello.data_sockets))
        {
            return Err("the peer's data sockets are missing".into());
        }
        channel.send(&Message::Welcome(self.ends.ours.clone().into(), plan.clone().map(Box::new)));
        let (Some(channel), ends) = (self.channel.take(), self.ends.clone()) else { return Ok(None) };
        if let Some(plan) = plan {
            self.opening = Some(Opening::new(self.shared.clone(), ends, plan, channel));
            return Ok(None);
        }
        let sockets = std::mem::take(&mut self.data_sockets).into_values().collect();
        Ok(Some(stream::Receiver::new(ends, channel, sockets, hello.smallest_stripe, settings)))
    }
}
