//! A complete net plugin: host memory, over one TCP socket for each connection.
//!
//! It listens on `EXAMPLE_ADDRESS`, or on loopback. It takes the first caller, so keep it to a network you trust.
#![forbid(unsafe_code)]

mod channel;

use std::ffi::CStr;
use std::io::ErrorKind::{NotConnected, WouldBlock};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::task::Poll;

use channel::Channel;
use nccl_plugin_api::net::{Buffer, Config, Handle, Loans, Memory, MemoryKind, Net, Properties, Receive};
use nccl_plugin_api::{Error, ErrorKind, Result, export_net};
use socket2::{Domain, Socket, Type};

export_net!(Example);

/// Linux's `EINPROGRESS`.
const IN_PROGRESS: i32 = 115;

struct Example {
    address: IpAddr,
}

impl Net for Example {
    const NAME: &'static CStr = c"Example";

    type Listener = TcpListener;
    type Connecting = TcpStream;
    type Sender = Channel;
    type Receiver = Channel;
    // A socket needs no registration. A NIC's protection domain and keys would go here.
    type Registrar = ();
    type Region = ();
    /// The message's number on its channel.
    type Request = u64;

    fn open() -> Result<Self> {
        let text = std::env::var("EXAMPLE_ADDRESS").unwrap_or_else(|_| "127.0.0.1".into());
        let refuse = |_| Error::new(ErrorKind::Usage, format!("EXAMPLE_ADDRESS={text} is no IP address"));
        let address = text.parse().map_err(refuse)?;
        log::info!("listening on {address}");
        Ok(Self { address })
    }

    fn devices(&self) -> usize {
        1
    }

    fn properties(&self, _device: usize) -> Result<Properties> {
        Ok(Properties::new("example0"))
    }

    /// The handle is the listener's address, as text.
    fn listen(&self, _: &Config, _device: usize) -> Result<(TcpListener, Handle)> {
        let listener = TcpListener::bind((self.address, 0))?;
        listener.set_nonblocking(true)?;
        let (address, mut handle) = (listener.local_addr()?.to_string(), [b' '; _]);
        handle[..address.len()].copy_from_slice(address.as_bytes());
        Ok((listener, handle))
    }

    fn connect(&self, _: &Config, _device: usize, handle: &Handle) -> Result<TcpStream> {
        let peer = String::from_utf8_lossy(handle).trim_end().parse::<SocketAddr>();
        let peer = peer.map_err(|_| Error::new(ErrorKind::Remote, "the peer runs another net plugin"))?;
        let socket = Socket::new(Domain::for_address(peer), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        match socket.connect(&peer.into()) {
            Err(error) if error.raw_os_error() != Some(IN_PROGRESS) => Err(error.into()),
            _ => Ok(socket.into()),
        }
    }

    fn poll_connect(&self, stream: &mut TcpStream) -> Result<Poll<(Channel, ())>> {
        match stream.take_error()?.map_or_else(|| stream.peer_addr(), Err) {
            Ok(_) => Ok(Poll::Ready((Channel::new(stream.try_clone()?)?, ()))),
            Err(error) if error.kind() == NotConnected => Ok(Poll::Pending),
            Err(error) => Err(Error::new(ErrorKind::Remote, format!("could not connect: {error}"))),
        }
    }

    fn poll_accept(&self, listener: &mut TcpListener) -> Result<Poll<(Channel, ())>> {
        match listener.accept() {
            Ok((stream, _)) => Ok(Poll::Ready((Channel::new(stream)?, ()))),
            Err(error) if error.kind() == WouldBlock => Ok(Poll::Pending),
            Err(error) => Err(error.into()),
        }
    }

    fn register((): &(), memory: Memory<'_>) -> Result<()> {
        match memory.kind {
            MemoryKind::Host => Ok(()),
            MemoryKind::Device => Err(Error::new(ErrorKind::Argument, "a socket cannot reach GPU memory")),
        }
    }

    /// Each group has one buffer, so the tag has nothing to choose between.
    fn send(
        channel: &mut Channel,
        buffer: Buffer,
        _tag: i32,
        _: Option<&()>,
        _: &mut Loans,
    ) -> Result<Option<u64>> {
        Ok(Some(channel.post(buffer)))
    }

    fn receive(
        channel: &mut Channel,
        group: &[Receive<'_, ()>],
        _polled: bool,
        _: &mut Loans,
    ) -> Result<Option<u64>> {
        Ok(Some(channel.post(group[0].buffer)))
    }

    fn test_send(channel: &mut Channel, request: &mut u64, loans: &mut Loans) -> Result<Poll<()>> {
        channel.write(loans)?;
        Ok(channel.finish(*request).map(drop))
    }

    fn test_receive(
        channel: &mut Channel,
        request: &mut u64,
        sizes: &mut [usize],
        loans: &mut Loans,
    ) -> Result<Poll<()>> {
        channel.read(loans)?;
        Ok(channel.finish(*request).map(|len| sizes[0] = len))
    }
}
