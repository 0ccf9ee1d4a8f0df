//! Messages on a socket that never blocks. Each goes behind its length.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::task::Poll;

use nccl_plugin_api::net::{Buffer, Loans};
use nccl_plugin_api::{Error, ErrorKind, Result};

const HEADER: usize = size_of::<usize>();

/// Either end of a connection.
pub struct Channel {
    stream: TcpStream,
    /// The messages that are not yet through, by number, oldest first.
    queue: VecDeque<(u64, Buffer)>,
    posted: u64,
    /// How much of the oldest has moved, with its header.
    moved: usize,
    header: [u8; HEADER],
    /// The length of each message that is through, until NCCL asks for it.
    through: HashMap<u64, usize>,
}

impl Channel {
    pub fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            queue: VecDeque::new(),
            posted: 0,
            moved: 0,
            header: [0; _],
            through: HashMap::new(),
        })
    }

    pub fn post(&mut self, buffer: Buffer) -> u64 {
        self.posted += 1;
        self.queue.push_back((self.posted, buffer));
        self.posted
    }

    pub fn finish(&mut self, number: u64) -> Poll<usize> {
        self.through.remove(&number).map_or(Poll::Pending, Poll::Ready)
    }

    /// Sends until the socket is full.
    pub fn write(&mut self, loans: &Loans) -> Result<()> {
        while let Some(&(_, buffer)) = self.queue.front() {
            let (header, bytes) = (buffer.len().to_le_bytes(), loans.read(&buffer).ok_or_else(not_lent)?);
            let rest =
                self.moved.checked_sub(HEADER).map_or_else(|| &header[self.moved..], |at| &bytes[at..]);
            let Some(count) = moved(self.stream.write(rest))? else { break };
            self.advance(count, buffer.len());
        }
        Ok(())
    }

    /// Receives until the socket is empty.
    pub fn read(&mut self, loans: &mut Loans) -> Result<()> {
        while let Some(&(_, buffer)) = self.queue.front() {
            let len = usize::from_le_bytes(self.header);
            let rest = match self.moved.checked_sub(HEADER) {
                None => &mut self.header[self.moved..],
                Some(_) if len > buffer.len() => {
                    let why = format!("a message of {len} bytes came for a buffer of {}", buffer.len());
                    return Err(Error::new(ErrorKind::Usage, why));
                }
                Some(at) => &mut loans.write(&buffer).ok_or_else(not_lent)?[at..len],
            };
            let Some(count) = moved(self.stream.read(rest))? else { break };
            self.advance(count, usize::from_le_bytes(self.header));
        }
        Ok(())
    }

    /// Counts bytes of the oldest message. `len` need be right only once the header has moved.
    fn advance(&mut self, count: usize, len: usize) {
        self.moved += count;
        if self.moved.checked_sub(HEADER) == Some(len) {
            self.through.extend(self.queue.pop_front().map(|(number, _)| (number, len)));
            self.moved = 0;
        }
    }
}

/// `None` means that the socket has no room, or no bytes, for now.
fn moved(outcome: io::Result<usize>) -> Result<Option<usize>> {
    match outcome {
        Ok(0) => Err(Error::new(ErrorKind::Remote, "the peer closed the connection")),
        Ok(count) => Ok(Some(count)),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Ok(None)
        }
        Err(error) => Err(Error::new(ErrorKind::Remote, format!("the connection failed: {error}"))),
    }
}

fn not_lent() -> Error {
    Error::new(ErrorKind::Argument, "the buffer is not host memory")
}
