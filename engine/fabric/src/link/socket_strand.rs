//! The last resort: pieces over the set-up socket.
//!
//! Each piece is copied whole at both ends, so a fence never leaves half of one in the stream. Frames carry the
//! strand's life, and shutting an end means ignoring that life from then on. The CPU cannot copy device memory, so
//! that goes by the ferry, one piece at a time.

use std::collections::VecDeque;

use braid_ffi::memory::copy_in_order;
use braid_protocol::net::Piece;
use braid_protocol::{Chore, Endpoint, Event};

use super::ferry::{Cargo, Trip};
use super::jobs::Job;
use super::wires::Wires;
use crate::setup::Message;

/// Pieces in flight. It bounds both ends' buffers, and how long a control frame can wait behind data.
const WINDOW: u64 = 32;

#[derive(Default)]
pub(super) struct SocketStrand {
    life: u32,
    state: State,
    notice: Option<Event>,
    /// Whether the ferry is out with a piece.
    ferrying: bool,
    outgoing: VecDeque<Outgoing>,
    incoming: VecDeque<(Piece, u32, Vec<u8>)>,
    /// The piece that is being placed.
    placing: Option<(Piece, Vec<u8>)>,
    posted: u64,
    /// Pieces in place, and how many of those have been told: to the peer, or to the protocol.
    placed: u64,
    told: u64,
    /// Why it cannot go on.
    pub failure: Option<String>,
}

#[derive(Clone, Copy)]
struct Outgoing {
    mark: u32,
    len: u32,
    offset: u32,
    address: u64,
    region: u32,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Idle,
    Started,
    Shut,
}

impl SocketStrand {
    pub fn start(&mut self, chore: Chore) {
        let life = match chore {
            Chore::Build => self.life.wrapping_add(1),
            Chore::Answer(peer) => peer.queue_pair,
            Chore::Connect(_) | Chore::Adopt => return self.notice = Some(Event::Done),
        };
        let notice = Some(Event::Built(Endpoint { queue_pair: life, ..Endpoint::default() }));
        *self = Self { life, state: State::Started, notice, ..Self::default() };
    }

    pub fn is_started(&self) -> bool {
        self.state == State::Started
    }

    pub fn shut(&mut self) {
        self.state = State::Shut;
        self.outgoing.clear();
        self.incoming.clear();
    }

    pub fn discard(&mut self) {
        *self = Self { life: self.life, ..Self::default() };
    }

    pub fn has_room(&self) -> bool {
        self.posted - self.placed < WINDOW
    }

    #[cold]
    #[inline(never)]
    pub fn queue(&mut self, mark: u32, len: u32, offset: u32, address: u64, region: u32) -> u64 {
        self.outgoing.push_back(Outgoing { mark, len, offset, address, region });
        self.posted += 1;
        self.posted
    }

    pub fn take_piece(&mut self, life: u32, mark: u32, offset: u32, bytes: Vec<u8>) {
        if life != self.life || !self.is_started() {
            return;
        }
        let piece = u32::try_from(bytes.len())
            .ok()
            .and_then(|len| Piece::from_mark(mark, len).filter(|it| it.len == len));
        match piece.filter(|_| (self.incoming.len() as u64) < WINDOW) {
            Some(piece) => self.incoming.push_back((piece, offset, bytes)),
            None => self.fail("the peer sent a malformed piece, or too many".into()),
        }
    }

    pub fn take_count(&mut self, life: u32, count: u64) {
        if life == self.life {
            self.placed = count.clamp(self.placed, self.posted.max(self.placed));
        }
    }

    fn fail(&mut self, why: String) {
        self.failure.get_or_insert(why);
        self.notice = Some(Event::Fatal);
    }
}

impl Wires {
    pub fn poll_socket(&mut self) -> Option<Event> {
        let socket = &mut self.socket;
        if let Some(notice) = socket.notice.take() {
            return Some(notice);
        }
        if let Some((piece, offset, bytes)) = socket.incoming.pop_front_if(|_| !socket.ferrying) {
            socket.placing = Some((piece, bytes));
            return Some(Event::Carried { piece, offset });
        }
        if socket.told != socket.placed {
            socket.told = socket.placed;
            if self.about.ends.sending {
                return Some(Event::Acked(socket.placed));
            }
            self.channel.send(&Message::Placed { life: socket.life, count: socket.placed });
        }
        (socket.state == State::Shut && !socket.ferrying).then_some(Event::Drained)
    }

    /// Copies queued pieces into the socket, as far as the first that needs the ferry.
    #[cold]
    pub fn send_on_socket(&mut self) {
        while let Some(&Outgoing { mark, len, offset, address, region }) =
            self.socket.outgoing.front().filter(|_| !self.socket.ferrying)
        {
            let bytes: &[u8] = if len == 0 {
                &[]
            } else if self.regions[region as usize].is_host_memory(address, len) {
                // SAFETY: it is registered host memory, and deregistering it under a send empties the queue first.
                unsafe { std::slice::from_raw_parts(pointer(address), len as usize) }
            } else {
                self.socket.ferrying = true;
                self.add_job(Job::Ferry(Trip { region, address, cargo: Cargo::Fetch(len) }));
                break;
            };
            self.channel.queue(&Message::Piece { life: self.socket.life, mark, offset }, bytes);
            self.socket.outgoing.pop_front();
        }
        self.channel.flush();
    }

    pub fn place_from_socket(&mut self, address: u64, region: u32) {
        let Some((piece, bytes)) = &mut self.socket.placing else { return };
        if piece.len > 0 {
            if !self.regions[region as usize].is_host_memory(address, piece.len) {
                let cargo = Cargo::Deliver(std::mem::take(bytes));
                self.socket.ferrying = true;
                return self.add_job(Job::Ferry(Trip { region, address, cargo }));
            }
            // SAFETY: it is registered host memory that a receive has lent us, and deregistering it under that
            // receive stops the strand first.
            copy_in_order(unsafe { std::slice::from_raw_parts_mut(pointer(address), bytes.len()) }, bytes);
        }
        self.piece_is_placed();
    }

    fn piece_is_placed(&mut self) {
        if let Some((piece, _)) = self.socket.placing.take() {
            self.socket.placed += 1;
            self.socket.notice.get_or_insert(Event::Arrived(piece));
        }
    }

    /// Hears that the ferry is back, with the bytes that it fetched.
    pub fn ferry_is_back(&mut self, outcome: Result<Vec<u8>, String>) {
        self.socket.ferrying = false;
        match (outcome, self.socket.outgoing.pop_front()) {
            (Err(why), _) => self.socket.fail(why),
            (Ok(bytes), Some(Outgoing { mark, offset, .. })) => {
                self.channel.queue(&Message::Piece { life: self.socket.life, mark, offset }, &bytes);
                self.send_on_socket();
            }
            (Ok(_), None) => self.piece_is_placed(),
        }
    }
}

fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(usize::try_from(address).unwrap_or(0))
}
