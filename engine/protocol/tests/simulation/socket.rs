//! A link's TCP socket: reliable and ordered, but stuck for as long as the rail beneath it is cut.

use std::collections::VecDeque;

use braid_protocol::net::Piece;
use braid_protocol::{Frame, MICROSECOND, Nanos};

use crate::memory::Bytes;
use crate::network::{Flow, Network, Side};
use crate::one_sided::Stretch;

const LATENCY: Nanos = 30 * MICROSECOND;

pub enum Segment {
    Frame(Box<Frame>),
    Piece {
        life: u32,
        piece: Piece,
        bytes: Bytes,
    },
    /// Puts and their manifest, or gets.
    Batch {
        life: u32,
        stretches: Vec<Stretch>,
        manifest: Option<Vec<u64>>,
    },
    /// With the answers to any gets.
    Placed {
        life: u32,
        count: u64,
        got: Vec<Stretch>,
    },
}

#[derive(Default)]
pub struct Socket {
    /// The rail that it shares with RDMA, if it has no network of its own.
    rail: Option<usize>,
    /// For each direction, with their times of arrival.
    flying: [VecDeque<(Nanos, Segment)>; 2],
    stuck_since: Option<Nanos>,
    /// When payload was first and last sent, and how much.
    pub used: Option<(Nanos, Nanos)>,
    pub payload: u64,
}

impl Socket {
    pub fn on(rail: Option<usize>) -> Self {
        Self { rail, ..Self::default() }
    }
}

impl Network {
    pub fn send_segment(&mut self, link: usize, from: Side, segment: Segment) {
        let socket = &mut self.sockets[link];
        let payload = match &segment {
            Segment::Piece { piece, .. } => Some(piece.len),
            Segment::Batch { stretches, .. } => Some(stretches.iter().map(|it| it.len).sum()),
            _ => None,
        };
        let takes = payload.map_or(0, u64::from);
        if payload.is_some() {
            socket.used = Some((socket.used.map_or(self.now, |used| used.0), self.now));
            socket.payload += takes;
        }
        let arrives = (self.now + LATENCY).max(socket.flying[from].back().map_or(0, |last| last.0)) + takes;
        socket.flying[from].push_back((arrives, segment));
        self.stir(link, 1 - from, arrives);
    }

    /// For how long the socket has been stuck.
    pub fn socket_silence(&mut self, link: usize) -> Option<Nanos> {
        let socket = &mut self.sockets[link];
        let rail = socket.rail.map(|rail| &self.rails[rail]);
        let stuck = rail.is_some_and(|rail| rail.flow != [Flow::Pass; 2] || rail.port_up != [true; 2]);
        socket.stuck_since = stuck.then(|| socket.stuck_since.unwrap_or(self.now));
        socket.stuck_since.map(|since| self.now - since)
    }

    pub fn take_segment(&mut self, link: usize, side: Side) -> Option<Segment> {
        if self.socket_silence(link).is_some() {
            return None;
        }
        let arrives = self.sockets[link].flying[1 - side].front()?.0;
        if arrives > self.now {
            self.stir(link, side, arrives);
            return None;
        }
        self.sockets[link].flying[1 - side].pop_front().map(|(_, segment)| segment)
    }
}
