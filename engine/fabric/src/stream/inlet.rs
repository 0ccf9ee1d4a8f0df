//! Reads a stream's first socket so that acknowledging a small message does not delay it.
//!
//! On a socket that carries nothing back, Linux sends an acknowledgement inside the read that empties it, which
//! costs as much as sending the message did. So a receiver that was kept waiting only peeks. The bytes leave the
//! socket with its next read, by when the caller has acted on them.

use std::io::{self, IoSliceMut, Read};
use std::net::TcpStream;
use std::sync::Arc;

/// More than a segment is acknowledged as it arrives, and would be copied twice for nothing.
pub(super) const LONGEST_PEEK: usize = 1 << 10;

pub(super) struct Inlet {
    socket: Arc<TcpStream>,
    /// Bytes that were handed on, and are still in the socket.
    peeked: usize,
    was_empty: bool,
}

impl Inlet {
    pub fn new(socket: Arc<TcpStream>) -> Self {
        Self { socket, peeked: 0, was_empty: true }
    }

    /// Reads the start of a message that is likely to be small.
    pub fn read_small(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if !self.was_empty || self.peeked > 0 {
            return self.read(bytes, &mut []);
        }
        let len = bytes.len().min(LONGEST_PEEK);
        self.peeked = self.socket.peek(&mut bytes[..len])?;
        Ok(self.peeked)
    }

    /// Fills `bytes`, and then `more`.
    pub fn read(&mut self, bytes: &mut [u8], more: &mut [u8]) -> io::Result<usize> {
        let result = match self.peeked {
            0 if more.is_empty() => self.socket.as_ref().read(bytes),
            0 => self.socket.as_ref().read_vectored(&mut [bytes, more].map(IoSliceMut::new)),
            _ => self.read_past_peeked(bytes, more),
        };
        self.was_empty = result.is_err();
        result
    }

    fn read_past_peeked(&mut self, bytes: &mut [u8], more: &mut [u8]) -> io::Result<usize> {
        let seen = &mut [0; LONGEST_PEEK][..self.peeked];
        let count = self.socket.as_ref().read_vectored(&mut [seen, bytes, more].map(IoSliceMut::new))?;
        let old = count.min(self.peeked);
        self.peeked -= old;
        if count > 0 && count == old { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(count - old) }
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        // Closing with unread input would reset the connection.
        if self.peeked > 0 {
            let _ = self.read_past_peeked(&mut [], &mut []);
        }
    }
}
