//! A listening socket that trusts no one. It never waits for a caller, so a stranger delays nobody.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use nccl_plugin_api::net::Handle;

use super::Party;
use super::handle::{self, Invitation, KNOCK_BYTES, Token, WIRE_VERSION};
use crate::{Shared, interfaces, system_error};

/// A real peer that is dropped by either limit dials again.
const MAX_CALLERS: usize = 32;
const CALLER_DEADLINE: Duration = Duration::from_secs(5);
/// A flood must not keep `accept` from returning.
const ACCEPTS_PER_POLL: usize = 256;

pub(crate) struct Door {
    listener: TcpListener,
    pub token: Token,
    pub address: SocketAddr,
    callers: VecDeque<Caller>,
    /// How many real peers may be calling at once, beyond the usual limit.
    pub guests: usize,
}

struct Caller {
    socket: TcpStream,
    from: SocketAddr,
    since: Instant,
    bytes: [u8; KNOCK_BYTES],
    len: usize,
}

impl Door {
    /// Listens for peers of a device, and gives the handle that leads them here.
    pub fn open(ours: &Party, device: usize, shared: &Shared) -> nccl_plugin_api::Result<(Self, Handle)> {
        let interface = shared.devices.interface(device);
        let door = Self::bind(interface.address, shared).map_err(|error| {
            let interface = interfaces::describe(interface);
            system_error(format_args!(
                "{ours} cannot listen on {interface}: {error}; check NCCL_SOCKET_IFNAME and ulimit -n"
            ))
        })?;
        let (host, device, loopback) = (ours.host.clone(), ours.device.clone(), shared.host.loopback);
        let handle =
            Invitation { token: door.token, address: door.address, loopback, host, device }.to_handle();
        Ok((door, handle))
    }

    pub fn bind(address: SocketAddr, shared: &Shared) -> io::Result<Self> {
        let socket = super::new_socket(address, &shared.settings)?;
        socket.bind(&address.into())?;
        socket.listen(libc::SOMAXCONN)?;
        let listener = TcpListener::from(socket);
        Ok(Self {
            address: listener.local_addr()?,
            listener,
            token: crate::random()?,
            callers: VecDeque::new(),
            guests: 0,
        })
    }

    /// Lets in each caller that has shown the token, with its socket's number.
    pub fn poll(&mut self, shared: &Shared, mut admit: impl FnMut(u32, TcpStream)) -> Result<(), String> {
        for caller in std::mem::take(&mut self.callers) {
            self.hear(caller, shared, &mut admit)?;
        }
        for _ in 0..ACCEPTS_PER_POLL {
            match self.listener.accept() {
                Ok((socket, from)) => {
                    socket
                        .set_nonblocking(true)
                        .map_err(|error| format!("cannot set up a socket: {error}"))?;
                    let caller =
                        Caller { socket, from, since: Instant::now(), bytes: [0; KNOCK_BYTES], len: 0 };
                    self.hear(caller, shared, &mut admit)?;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    let oldest = self.callers.pop_front();
                    oldest.ok_or_else(|| format!("accept failed: {error}; raise the limit (ulimit -n)"))?;
                }
                // Any other error belongs to that one caller.
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn hear(
        &mut self,
        mut caller: Caller,
        shared: &Shared,
        admit: &mut impl FnMut(u32, TcpStream),
    ) -> Result<(), String> {
        let hung_up = match caller.socket.read(&mut caller.bytes[caller.len..]) {
            Ok(count) => {
                caller.len += count;
                count == 0
            }
            Err(error) => !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        };
        let why = if hung_up {
            "it hung up"
        } else if !handle::may_be_knock(&caller.bytes[..caller.len]) {
            "it does not speak Braid's protocol"
        } else if caller.len == KNOCK_BYTES {
            match handle::read_knock(&caller.bytes, &self.token) {
                None => "it has another listener's handle",
                Some((version, number)) => {
                    let answered = caller.socket.write_all(&handle::answer()).is_ok();
                    if version != WIRE_VERSION {
                        return Err(handle::version_clash(version));
                    }
                    if answered {
                        admit(number, caller.socket);
                    }
                    return Ok(());
                }
            }
        } else if caller.since.elapsed() >= CALLER_DEADLINE {
            "it stayed silent"
        } else {
            self.callers.push_back(caller);
            let Some(oldest) =
                (self.callers.len() > MAX_CALLERS + self.guests).then(|| self.callers.pop_front()).flatten()
            else {
                return Ok(());
            };
            caller = oldest;
            "too many are waiting"
        };
        shared
            .stranger_lines
            .warn(|| format!("dropped a stranger from {} on {}: {why}", caller.from, self.address));
        Ok(())
    }
}
