//! The receiving end of a stream.
//!
//! It takes one message at a time, and leaves one with no buffer in the socket. But if a buffer with another tag
//! is waiting, its message may lie behind. The one in the way is then set aside, and its tag held at the sender.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut, Read};
use std::net::TcpStream;
use std::sync::Arc;
use std::task::Poll;

use braid_ffi::memory::copy_in_order;
use braid_protocol::stream::{Claim, Posted};
use nccl_plugin_api::net::{Buffer, Loans, Route};
use nccl_plugin_api::{ErrorKind, Result};

use super::{Control, HEADER, NOT_HOST_MEMORY, Stripes};
use crate::Shared;
use crate::link::too_long;
use crate::setup::{Channel, Ends, Message};

/// Small messages are read many at a time into a buffer of this size, and copied out.
const STAGING: usize = 64 << 10;
/// After a message this long the next is likely long too, and is better read in place.
const LONG: usize = 16 << 10;
const MOST_SET_ASIDE: usize = 1 << 30;

pub struct Receiver {
    control: Control,
    sockets: Vec<Arc<TcpStream>>,
    stripes: Stripes,
    posted: Posted<Target>,
    /// Bytes read ahead from the first socket. Those from `start` to `end` are unused.
    staging: Box<[u8]>,
    start: usize,
    end: usize,
    last_len: usize,
    arriving: Option<Arriving>,
    /// How much of the arriving message each socket has brought.
    brought: Vec<usize>,
    /// Holds a message that cannot be read in place.
    bounce: Vec<u8>,
    set_aside: VecDeque<(i32, Vec<u8>)>,
    set_aside_bytes: usize,
}

#[derive(Clone, Copy)]
struct Target {
    buffer: Buffer,
    /// The GPU polls flags in it, and the kernel's copy keeps no order.
    polled: bool,
}

#[derive(Clone, Copy)]
struct Arriving {
    len: usize,
    tag: i32,
    target: Option<(Claim, Target)>,
}

/// Why no more can be done now.
enum Stop {
    Later,
    Ended(Option<io::Error>),
    Failed(ErrorKind, String),
}

fn progress(result: io::Result<usize>) -> std::result::Result<usize, Stop> {
    match result {
        Ok(0) => Err(Stop::Ended(None)),
        Ok(count) => Ok(count),
        Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
            Err(Stop::Later)
        }
        Err(error) => Err(Stop::Ended(Some(error))),
    }
}

impl Target {
    fn bytes(self, len: usize, tag: i32, loans: &mut Loans) -> std::result::Result<&mut [u8], Stop> {
        let bytes = loans.write(&self.buffer).and_then(|bytes| bytes.get_mut(..len));
        bytes.ok_or_else(|| Stop::Failed(ErrorKind::Usage, too_long(len, self.buffer.len(), tag)))
    }

    fn fill(self, source: &[u8], tag: i32, loans: &mut Loans) -> std::result::Result<(), Stop> {
        let bytes = self.bytes(source.len(), tag, loans)?;
        if self.polled {
            copy_in_order(bytes, source)
        } else {
            bytes.copy_from_slice(source)
        }
        Ok(())
    }
}

impl Receiver {
    pub(crate) fn new(
        ends: Ends,
        channel: Channel,
        sockets: Vec<TcpStream>,
        smallest: u32,
        shared: &Shared,
    ) -> Self {
        let sockets: Vec<_> = sockets.into_iter().map(Arc::new).collect();
        Self {
            control: Control::new(ends, channel, &sockets, shared),
            stripes: Stripes { sockets: sockets.len(), smallest: smallest as usize },
            brought: vec![0; sockets.len()],
            sockets,
            posted: Posted::default(),
            staging: vec![0; STAGING].into(),
            start: 0,
            end: 0,
            last_len: 0,
            arriving: None,
            bounce: Vec::new(),
            set_aside: VecDeque::new(),
            set_aside_bytes: 0,
        }
    }

    pub fn route(&self) -> Option<Route> {
        self.control.route
    }

    /// Posts tagged buffers, and gives the slot to test.
    #[inline(never)]
    pub fn receive(
        &mut self,
        group: impl Iterator<Item = (i32, Buffer)> + Clone,
        polled: bool,
        loans: &Loans,
    ) -> Result<Option<usize>> {
        self.control.check()?;
        if group.clone().any(|(_, buffer)| loans.read(&buffer).is_none()) {
            return Err(self.control.ends.error(ErrorKind::Argument, NOT_HOST_MEMORY));
        }
        Ok(self.posted.post(group.map(|(tag, buffer)| (tag, Target { buffer, polled }))))
    }

    #[inline(never)]
    pub fn test(&mut self, slot: usize, sizes: &mut [usize], loans: &mut Loans) -> Result<Poll<()>> {
        while !self.posted.is_full(slot) {
            self.control.check()?;
            match self.step(loans) {
                Ok(()) => {}
                Err(Stop::Later) if self.control.is_due() => self.control.look(drop),
                Err(Stop::Later) => return Ok(Poll::Pending),
                Err(Stop::Ended(error)) => self.control.lose_peer(error),
                Err(Stop::Failed(kind, why)) => self.control.fail(kind, why),
            }
        }
        sizes.copy_from_slice(&self.posted.release(slot)[..sizes.len()]);
        Ok(Poll::Ready(()))
    }

    fn step(&mut self, loans: &mut Loans) -> std::result::Result<(), Stop> {
        if let Some(arriving) = self.arriving {
            return self.take_body(arriving, loans);
        }
        if !self.set_aside.is_empty() && self.deliver_set_aside(loans)? {
            return Ok(());
        }
        let Some(header) = self.staging[self.start..self.end].first_chunk::<HEADER>() else {
            self.staging.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            let ahead = if self.last_len >= LONG { LONG / 4 } else { STAGING };
            self.end += progress(self.sockets[0].as_ref().read(&mut self.staging[self.end..ahead]))?;
            return Ok(());
        };
        let [a, b, c, d, tag @ ..] = *header;
        let (len, tag) = (u32::from_le_bytes([a, b, c, d]) as usize, i32::from_le_bytes(tag));
        let target = self.posted.claim(tag);
        match target {
            Some((_, target)) => _ = target.bytes(len, tag, loans)?,
            None if !self.posted.has_free() => return Err(Stop::Later),
            None if self.set_aside_bytes + len > MOST_SET_ASIDE => {
                let why = format!(
                    "over 1 GiB of messages, the last with tag {tag}, came before any receive with their tags"
                );
                return Err(Stop::Failed(ErrorKind::Usage, why));
            }
            None => {}
        }
        (self.start, self.last_len) = (self.start + HEADER, len);
        let is_staged = len <= self.end - self.start && self.stripes.of(len, 0).len() == len;
        if let Some((claim, target)) = target.filter(|_| is_staged) {
            target.fill(&self.staging[self.start..][..len], tag, loans)?;
            self.start += len;
            self.posted.fill(claim, len);
            return Ok(());
        }
        if target.is_none_or(|(_, target)| target.polled) && self.bounce.len() < len {
            self.bounce.resize(len, 0);
        }
        self.brought.fill(0);
        self.arriving = Some(Arriving { len, tag, target });
        Ok(())
    }

    fn take_body(
        &mut self,
        Arriving { len, tag, target }: Arriving,
        loans: &mut Loans,
    ) -> std::result::Result<(), Stop> {
        let bytes = match target {
            Some((_, target)) if !target.polled => target.bytes(len, tag, loans)?,
            _ => &mut self.bounce[..len],
        };
        let mut whole = true;
        for (index, (socket, brought)) in self.sockets.iter().zip(&mut self.brought).enumerate() {
            let stripe = &mut bytes[self.stripes.of(len, index)];
            if index == 0 {
                let staged = (self.end - self.start).min(stripe.len() - *brought);
                stripe[*brought..][..staged].copy_from_slice(&self.staging[self.start..][..staged]);
                (self.start, *brought) = (self.start + staged, *brought + staged);
            }
            let rest = &mut stripe[*brought..];
            let wanted = rest.len();
            if wanted == 0 {
                continue;
            }
            // The first socket reads on into the next header, which saves a call.
            let ahead = &mut self.staging[..match index {
                0 if len < LONG => STAGING,
                0 => HEADER,
                _ => 0,
            }];
            let count = match progress(
                socket.as_ref().read_vectored(&mut [IoSliceMut::new(rest), IoSliceMut::new(ahead)]),
            ) {
                Err(Stop::Later) => 0,
                other => other?,
            };
            *brought += count.min(wanted);
            if count > wanted {
                (self.start, self.end) = (0, count - wanted);
            }
            whole &= count >= wanted;
        }
        if !whole {
            return Err(Stop::Later);
        }
        self.arriving = None;
        let Some((claim, target)) = target else {
            if self.set_aside.iter().all(|message| message.0 != tag) {
                self.control.channel.send(&Message::Hold(tag));
            }
            self.set_aside.push_back((tag, self.bounce[..len].to_vec()));
            self.set_aside_bytes += len + HEADER;
            return Ok(());
        };
        if target.polled {
            target.fill(&self.bounce[..len], tag, loans)?;
        }
        self.posted.fill(claim, len);
        Ok(())
    }

    /// Delivers the oldest message that was set aside and now has a buffer, if there is one.
    #[cold]
    fn deliver_set_aside(&mut self, loans: &mut Loans) -> std::result::Result<bool, Stop> {
        let found =
            self.set_aside.iter().enumerate().find_map(|(index, it)| Some((index, self.posted.claim(it.0)?)));
        let Some((index, (claim, target))) = found else { return Ok(false) };
        let Some((tag, bytes)) = self.set_aside.remove(index) else { return Ok(false) };
        target.fill(&bytes, tag, loans)?;
        self.posted.fill(claim, bytes.len());
        self.set_aside_bytes -= bytes.len() + HEADER;
        if self.set_aside.iter().all(|message| message.0 != tag) {
            self.control.channel.send(&Message::Resume(tag));
        }
        Ok(true)
    }
}
