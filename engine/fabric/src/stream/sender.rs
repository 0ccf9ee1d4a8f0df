//! The sending end of a stream.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::task::Poll;

use braid_protocol::net::{GROUP_SIZE, GROUPS};
use nccl_plugin_api::net::{Buffer, Loans, Route};
use nccl_plugin_api::{ErrorKind, Result};
use socket2::SockRef;

use super::{Control, HEADER, NOT_HOST_MEMORY, Stripes};
use crate::Shared;
use crate::setup::{Channel, Ends, Message};

/// A longer message gains nothing by waiting to share a write.
const WORTH_HOLDING: usize = 32 << 10;
const SLICES_PER_WRITE: usize = 64;
/// The receiver's requests are heard at least once in so many bytes, which bounds what it must set aside.
const LOOK_AFTER_BYTES: usize = 16 << 20;

pub struct Sender {
    /// First, so that its goodbye goes out before the sockets end.
    control: Control,
    sockets: Vec<Lane>,
    stripes: Stripes,
    /// Messages that some socket has yet to write. The first has the number `written`.
    queue: VecDeque<([u8; HEADER], Buffer)>,
    written: u64,
    /// Requests that the caller has yet to hear the end of.
    held: usize,
    held_tags: Vec<i32>,
    unlooked_bytes: usize,
}

struct Lane {
    socket: Arc<TcpStream>,
    /// The message that it is at, and how many bytes of its share are written.
    message: u64,
    done: usize,
}

impl Sender {
    pub(crate) fn new(ends: Ends, channel: Channel, sockets: Vec<TcpStream>, shared: &Shared) -> Self {
        let sockets: Vec<_> = sockets.into_iter().map(Arc::new).collect();
        Self {
            control: Control::new(ends, channel, &sockets, shared),
            stripes: Stripes { sockets: sockets.len(), smallest: shared.settings.smallest_stripe as usize },
            sockets: sockets.into_iter().map(|socket| Lane { socket, message: 0, done: 0 }).collect(),
            queue: VecDeque::with_capacity(GROUPS * GROUP_SIZE),
            written: 0,
            held: 0,
            held_tags: Vec::new(),
            unlooked_bytes: 0,
        }
    }

    pub fn route(&self) -> Option<Route> {
        self.control.route
    }

    /// Starts a send, and gives the number to test.
    #[inline(never)]
    pub fn send(&mut self, buffer: Buffer, tag: i32, loans: &Loans) -> Result<Option<u64>> {
        if self.unlooked_bytes >= LOOK_AFTER_BYTES || self.held_tags.contains(&tag) {
            self.look();
        }
        self.control.check()?;
        if self.held_tags.contains(&tag) {
            return Ok(None);
        }
        let (Some(_), Ok(len)) = (loans.read(&buffer), u32::try_from(buffer.len())) else {
            return Err(self.control.ends.error(ErrorKind::Argument, NOT_HOST_MEMORY));
        };
        let number = self.written + self.queue.len() as u64;
        self.queue.push_back(((u64::from(tag.cast_unsigned()) << 32 | u64::from(len)).to_le_bytes(), buffer));
        self.unlooked_bytes += buffer.len() + 64;
        self.held += 1;
        // A caller with other sends in flight is about to test them, and small sends can share that write.
        if self.held == 1 || buffer.len() >= WORTH_HOLDING {
            self.write(loans);
        }
        Ok(Some(number))
    }

    #[inline(never)]
    pub fn test(&mut self, number: u64, loans: &Loans) -> Result<Poll<()>> {
        if number >= self.written {
            self.write(loans);
        }
        if number < self.written {
            self.held -= 1;
            return Ok(Poll::Ready(()));
        }
        if self.control.is_due() {
            self.look();
        }
        self.control.check().map(|()| Poll::Pending)
    }

    fn look(&mut self) {
        self.unlooked_bytes = 0;
        self.control.look(|message| match message {
            Message::Hold(tag) if !self.held_tags.contains(&tag) => self.held_tags.push(tag),
            Message::Resume(tag) => self.held_tags.retain(|&held| held != tag),
            _ => {}
        });
        if self.control.last_words.is_some() || self.control.channel.ending.is_some() {
            self.control.lose_peer(None);
        }
    }

    /// Writes what each socket takes, in one call for each.
    fn write(&mut self, loans: &Loans) {
        if self.control.error.is_some() {
            return;
        }
        for (index, lane) in self.sockets.iter_mut().enumerate() {
            let first = usize::try_from(lane.message - self.written).unwrap_or(usize::MAX);
            let shares = self.queue.range(first..).map(|(header, buffer)| {
                let bytes = loans.read(buffer).unwrap_or_default();
                [&header[..if index == 0 { HEADER } else { 0 }], &bytes[self.stripes.of(bytes.len(), index)]]
            });
            if let Err(error) = lane.write(shares) {
                return self.control.lose_peer(Some(error));
            }
        }
        let written = self.sockets.iter().map(|lane| lane.message).min().unwrap_or(self.written);
        self.queue.drain(..usize::try_from(written - self.written).unwrap_or(0));
        self.written = written;
    }
}

impl Lane {
    fn write<'a>(&mut self, shares: impl Iterator<Item = [&'a [u8]; 2]> + Clone) -> io::Result<()> {
        let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE];
        let mut count = 0;
        for (place, bytes) in
            slices.iter_mut().zip(shares.clone().flatten().filter(|bytes| !bytes.is_empty()))
        {
            *place = IoSlice::new(bytes);
            count += 1;
        }
        let mut slices = &mut slices[..count];
        IoSlice::advance_slices(&mut slices, self.done);
        if !slices.is_empty() {
            self.done +=
                match SockRef::from(&self.socket).send_vectored_with_flags(slices, libc::MSG_NOSIGNAL) {
                    Ok(count) => count,
                    Err(error)
                        if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                    {
                        0
                    }
                    Err(error) => return Err(error),
                };
        }
        for [header, stripe] in shares {
            let Some(rest) = self.done.checked_sub(header.len() + stripe.len()) else { break };
            (self.message, self.done) = (self.message + 1, rest);
        }
        Ok(())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        // A forked child may hold the descriptor, and the peer must see the end all the same.
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}
