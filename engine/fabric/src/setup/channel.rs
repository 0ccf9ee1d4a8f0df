//! Messages on a socket that never blocks. A frame is two lengths, a message, and perhaps a body.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use braid_protocol::net::LONGEST_PIECE;

use super::Message;

const PREFIX: usize = 8;
const LONGEST_MESSAGE: usize = 64 << 10;
const LEAST_READ: usize = 1 << 10;

/// Why nothing more will come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Closed,
    /// The peer's kernel no longer knows the connection.
    Reset,
    Failed(String),
}

impl std::fmt::Display for Ending {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Closed => f.write_str("the peer closed its socket"),
            Self::Reset => f.write_str("the peer reset its socket"),
            Self::Failed(why) => write!(f, "the socket failed: {why}"),
        }
    }
}

pub(crate) struct Channel {
    pub socket: TcpStream,
    outgoing: VecDeque<u8>,
    /// Its bytes from `start` to `end` are unread.
    incoming: Vec<u8>,
    start: usize,
    end: usize,
    /// A write takes the socket's error, after which a read would show a plain end.
    write_error: Option<Ending>,
    /// Set once everything before it has been read.
    pub ending: Option<Ending>,
}

impl Channel {
    pub fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            outgoing: VecDeque::new(),
            incoming: Vec::new(),
            start: 0,
            end: 0,
            write_error: None,
            ending: None,
        }
    }

    /// Queues a message for the next flush.
    pub fn queue(&mut self, message: &Message, body: &[u8]) {
        let Ok(encoded) = postcard::to_stdvec(message) else { return };
        for len in [encoded.len(), body.len()] {
            self.outgoing.extend(u32::try_from(len).unwrap_or(u32::MAX).to_le_bytes());
        }
        self.outgoing.extend(&encoded);
        self.outgoing.extend(body);
    }

    pub fn send(&mut self, message: &Message) {
        self.queue(message, &[]);
        self.flush();
    }

    /// Writes what the socket takes.
    pub fn flush(&mut self) {
        while !self.outgoing.is_empty() {
            match self.socket.write(self.outgoing.as_slices().0) {
                Ok(count) => drop(self.outgoing.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    self.write_error.get_or_insert(ending_of(&error));
                    self.outgoing.clear();
                }
            }
        }
    }

    pub fn is_flushed(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// The next message and its body. After `None` the socket is empty, or `ending` is set.
    pub fn receive(&mut self) -> Option<(Message, Vec<u8>)> {
        while self.ending.is_none() {
            let unread = &self.incoming[self.start..self.end];
            let length = |at: usize| Some(u32::from_le_bytes(*unread.get(at..)?.first_chunk()?) as usize);
            let (message, body) = length(0).zip(length(4)).unwrap_or((0, 0));
            let whole = PREFIX + message + body;
            if message > LONGEST_MESSAGE || body > LONGEST_PIECE as usize {
                self.ending = Some(Ending::Failed("the peer sent a frame that is over the limit".into()));
            } else if let Some(frame) = unread.get(PREFIX..whole) {
                self.start += whole;
                match postcard::from_bytes(&frame[..message]) {
                    Ok(decoded) => return Some((decoded, frame[message..].to_vec())),
                    Err(_) => {
                        self.ending = Some(Ending::Failed("the peer sent a frame that cannot be read".into()))
                    }
                }
            } else {
                self.incoming.copy_within(self.start..self.end, 0);
                (self.start, self.end) = (0, self.end - self.start);
                self.incoming.resize(self.incoming.len().max(whole + LEAST_READ), 0);
                match self.socket.read(&mut self.incoming[self.end..]) {
                    Ok(0) => self.ending = self.write_error.take().or(Some(Ending::Closed)),
                    Ok(count) => self.end += count,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    Err(error) => self.ending = Some(ending_of(&error)),
                }
            }
        }
        None
    }

    /// For how long the peer's host has not answered.
    pub fn silence(&self) -> Duration {
        braid_ffi::net::unanswered_for(&self.socket)
    }
}

fn ending_of(error: &io::Error) -> Ending {
    match error.kind() {
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => Ending::Reset,
        _ => Ending::Failed(error.to_string()),
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.flush();
        // A forked child may hold the descriptor, and the peer must see the end all the same.
        let _ = self.socket.shutdown(Shutdown::Write);
        // Closing with unread input would reset the connection, and lose our last words.
        for _ in 0..64 {
            if !matches!(self.socket.read(&mut [0; 4096]), Ok(1..)) {
                break;
            }
        }
    }
}
