//! `libnccl-net-braid.so`: Braid's fabric behind NCCL's net tables. It only dispatches.

use std::ffi::CStr;
use std::task::Poll;

use braid_fabric::{Connecting, Connection, Fabric, Listener, Plugin, link, stream};
use nccl_plugin_api::net::{
    Buffer, Config, Handle, Hints, Loans, Memory, MemoryKind, Net, Properties, Receive, Route,
};
use nccl_plugin_api::{Error, ErrorKind, Result, export_net};

export_net!(Braid);

struct Braid(Fabric);

/// One end of a connection.
#[repr(u8)]
enum End<Link, Stream> {
    Link(Link),
    Stream(Box<Stream>),
}

/// A request's number, whose meaning its end knows.
#[derive(Clone, Copy)]
struct Request(u64);

impl Request {
    /// Marks a flush among a link's receives.
    const FLUSH: u64 = 1 << 63;

    #[inline(always)]
    fn receive(slot: usize) -> Self {
        Self(slot as u64)
    }

    #[inline(always)]
    #[allow(clippy::cast_possible_truncation, reason = "it was one")]
    fn slot(self) -> usize {
        self.0 as usize
    }
}

fn split<L, S>(connection: Connection<L, S>) -> (End<L, S>, Option<link::Registrar>) {
    match connection {
        Connection::Link(link, registrar) => (End::Link(link), Some(registrar)),
        Connection::Stream(stream) => (End::Stream(stream.into()), None),
    }
}

impl Net for Braid {
    const NAME: &'static CStr = c"Braid";

    type Listener = Listener;
    type Connecting = Connecting;
    type Sender = End<link::Sender, stream::Sender>;
    type Receiver = End<link::Receiver, stream::Receiver>;
    /// A stream needs no registration.
    type Registrar = Option<link::Registrar>;
    type Region = link::Region;
    type Request = Request;

    fn open() -> Result<Self> {
        Fabric::open(Plugin::Net).map(Self)
    }

    fn devices(&self) -> usize {
        self.0.devices()
    }

    fn properties(&self, device: usize) -> Result<Properties> {
        Ok(self.0.properties(device))
    }

    fn fuse(&self, members: &[usize]) -> Result<Option<usize>> {
        Ok(self.0.fuse(members))
    }

    fn hint(&self, _: &Config, hints: &Hints) {
        self.0.expect(hints);
    }

    fn listen(&self, _: &Config, device: usize) -> Result<(Listener, Handle)> {
        self.0.listen(device)
    }

    fn connect(&self, config: &Config, device: usize, handle: &Handle) -> Result<Connecting> {
        self.0.connect(device, handle, config.traffic_class)
    }

    fn poll_connect(&self, connecting: &mut Connecting) -> Result<Poll<(Self::Sender, Self::Registrar)>> {
        Ok(connecting.poll()?.map(split))
    }

    fn poll_accept(&self, listener: &mut Listener) -> Result<Poll<(Self::Receiver, Self::Registrar)>> {
        Ok(listener.poll()?.map(split))
    }

    fn register(registrar: &Self::Registrar, memory: Memory<'_>) -> Result<link::Region> {
        match registrar {
            Some(registrar) => registrar.register(memory),
            None if memory.kind == MemoryKind::Host => Ok(link::Region::default()),
            None => Err(Error::new(
                ErrorKind::Argument,
                "TCP offers host memory only, and cannot register GPU memory",
            )),
        }
    }

    fn deregister(registrar: &Self::Registrar, region: link::Region) -> Result<()> {
        if let Some(registrar) = registrar {
            registrar.deregister(region);
        }
        Ok(())
    }

    #[inline(always)]
    fn send(
        sender: &mut Self::Sender,
        buffer: Buffer,
        tag: i32,
        region: Option<&link::Region>,
        loans: &mut Loans,
    ) -> Result<Option<Request>> {
        Ok(match sender {
            End::Link(link) => link.send(buffer, tag, region)?.map(|id| Request(id.0)),
            End::Stream(stream) => stream.send(buffer, tag, loans)?.map(Request),
        })
    }

    /// A receive is reported only on real arrival, even if `polled`: a fence needs the record of what came.
    #[inline(always)]
    fn receive(
        receiver: &mut Self::Receiver,
        group: &[Receive<'_, link::Region>],
        polled: bool,
        loans: &mut Loans,
    ) -> Result<Option<Request>> {
        let slot = match receiver {
            End::Link(link) => link.receive(group)?,
            End::Stream(stream) => {
                stream.receive(group.iter().map(|it| (it.tag, it.buffer)), polled, loans)?
            }
        };
        Ok(slot.map(Request::receive))
    }

    fn flush(receiver: &mut Self::Receiver, group: &[Receive<'_, link::Region>]) -> Result<Option<Request>> {
        match receiver {
            End::Link(link) => Ok(link.flush(group)?.map(|number| Request(Request::FLUSH | number))),
            End::Stream(_) => Ok(None),
        }
    }

    #[inline(always)]
    fn is_blocked(sender: &mut Self::Sender) -> bool {
        let End::Link(link) = sender else { return false };
        link.is_blocked()
    }

    #[inline(always)]
    fn quick_send(
        sender: &mut Self::Sender,
        buffer: Buffer,
        tag: i32,
        region: &link::Region,
    ) -> Option<Request> {
        let End::Link(link) = sender else { return None };
        link.quick_send(buffer, tag, region).map(|id| Request(id.0))
    }

    #[inline(always)]
    fn quick_receive(receiver: &mut Self::Receiver, one: &Receive<'_, link::Region>) -> Option<Request> {
        let End::Link(link) = receiver else { return None };
        link.quick_receive(one).map(Request::receive)
    }

    #[inline(always)]
    fn quick_test_send(sender: &mut Self::Sender, request: &Request) -> Option<Poll<()>> {
        let End::Link(link) = sender else { return None };
        link.quick_test(link::SendId(request.0))
    }

    #[inline(always)]
    fn quick_test_receive(receiver: &mut Self::Receiver, request: &Request) -> Option<Poll<usize>> {
        let End::Link(link) = receiver else { return None };
        link.quick_test(request.slot())
    }

    fn send_route(sender: &Self::Sender) -> Option<Route> {
        match sender {
            End::Link(link) => link.route(),
            End::Stream(stream) => stream.route(),
        }
    }

    fn receive_route(receiver: &Self::Receiver) -> Option<Route> {
        match receiver {
            End::Link(link) => link.route(),
            End::Stream(stream) => stream.route(),
        }
    }

    #[inline(always)]
    fn test_send(sender: &mut Self::Sender, request: &mut Request, loans: &mut Loans) -> Result<Poll<()>> {
        match sender {
            End::Link(link) => link.test(link::SendId(request.0)),
            End::Stream(stream) => stream.test(request.0, loans),
        }
    }

    #[inline(always)]
    fn test_receive(
        receiver: &mut Self::Receiver,
        request: &mut Request,
        sizes: &mut [usize],
        loans: &mut Loans,
    ) -> Result<Poll<()>> {
        match receiver {
            End::Link(link) if request.0 >= Request::FLUSH => link.test_flush(request.0 - Request::FLUSH),
            End::Link(link) => link.test(request.slot(), sizes),
            End::Stream(stream) => stream.test(request.slot(), sizes, loans),
        }
    }
}
