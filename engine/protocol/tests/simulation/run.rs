//! Puts links on a network, and steps the programs and the network in virtual time.

use std::cell::{RefCell, RefMut};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;

use braid_protocol::link::{self, Config, Failure, Role};
use braid_protocol::{MICROSECOND, MILLISECOND, Nanos, Note, SECOND};

use crate::application::{Messages, Workload};
use crate::memory::Memory;
use crate::network::{Flow, Network, Rail, Side};
use crate::socket::Socket;
use crate::wire::{Manner, Path, SimulatedWire};

pub const CUT: [Flow; 2] = [Flow::Lose(1.0); 2];
pub const WHOLE: [Flow; 2] = [Flow::Pass; 2];

/// How a link is made.
#[derive(Clone)]
pub struct Layout {
    /// So many rails make up the device, and the rest stand by.
    pub member_rails: usize,
    pub socket_carries: bool,
    pub socket_rail: Option<usize>,
    pub first_number: u64,
    pub longest_tail: Option<u32>,
    /// Whether a bond's nominal speed is known.
    pub knows_speed: bool,
    pub manner: Manner,
}

impl Layout {
    pub fn on(member_rails: usize) -> Self {
        let manner = Manner {
            chore_time: MILLISECOND,
            refusal_chance: 0.0,
            queue_depth: 128,
            reserve: 4,
            crowd: 0,
            takes_copies: true,
            fences: true,
        };
        let (socket_rail, longest_tail) = (None, None);
        Self {
            member_rails,
            socket_carries: true,
            socket_rail,
            first_number: 1,
            longest_tail,
            knows_speed: true,
            manner,
        }
    }
}

/// The two programs on a link.
pub trait Programs {
    type Workload;

    fn new(config: Config, layout: &Layout, wires: [SimulatedWire; 2], workload: Self::Workload) -> Self;
    fn end(&mut self, side: Side) -> (&mut link::Link, &mut SimulatedWire);
    fn link(&self, side: Side) -> &link::Link;
    fn tend(&mut self, side: Side);
    /// Tells whether that side got anywhere.
    fn step(&mut self, side: Side, link: usize, network: &RefCell<Network>) -> Result<bool, Failure>;
    fn is_done(&self) -> bool;
}

pub struct Link<P> {
    programs: P,
    /// For each side: until when its process is stopped, when it next polls unasked, and when it last had news.
    pub stopped_until: [Nanos; 2],
    next_poll: [Nanos; 2],
    last_news: [Nanos; 2],
    pub last_delivery: Nanos,
    pub longest_pause: Nanos,
}

impl<P> Deref for Link<P> {
    type Target = P;

    fn deref(&self) -> &P {
        &self.programs
    }
}

impl<P> DerefMut for Link<P> {
    fn deref_mut(&mut self) -> &mut P {
        &mut self.programs
    }
}

#[derive(Debug, PartialEq)]
pub enum Stop {
    Violation(String),
    Failed(Side, Failure),
    Hung,
}

pub struct Run<P = Messages> {
    network: Rc<RefCell<Network>>,
    pub links: Vec<Link<P>>,
}

impl Run {
    pub fn new(seed: u64, rails: impl Into<Vec<Rail>>) -> Self {
        Self::on(seed, rails.into())
    }

    /// A run with one open link.
    pub fn with_link(seed: u64, rails: impl Into<Vec<Rail>>, layout: &Layout, workload: Workload) -> Self {
        let mut run = Self::new(seed, rails);
        run.add_link(layout, workload);
        run.open().unwrap();
        run
    }

    /// Waits, and gives the rate at which all links delivered meanwhile, in Mbit/s.
    pub fn rate(&mut self, span: Nanos) -> f64 {
        let delivered = |run: &Self| run.links.iter().map(|link| link.receiving.bytes).sum::<u64>();
        let (before, start) = (delivered(self), self.now());
        self.wait(span).unwrap();
        (delivered(self) - before) as f64 * 8_000.0 / (self.now() - start) as f64
    }

    /// What the first link's sender has told the user, and when.
    pub fn notes(&self) -> &[(Nanos, Note)] {
        &self.links[0].sending.wire.notes
    }
}

impl<P: Programs> Run<P> {
    pub fn on(seed: u64, rails: Vec<Rail>) -> Self {
        Self { network: Rc::new(Network::new(seed, rails).into()), links: Vec::new() }
    }

    pub fn network(&self) -> RefMut<'_, Network> {
        self.network.borrow_mut()
    }

    pub fn now(&self) -> Nanos {
        self.network.borrow().now
    }

    pub fn add_link(&mut self, layout: &Layout, workload: P::Workload) {
        let mut paths = Vec::new();
        for (index, rail) in self.network().rails.iter().enumerate() {
            let member_mbps = if layout.knows_speed { rail.mbps as u32 } else { 0 };
            let (role, lanes) = match rail.members() {
                _ if index >= layout.member_rails => (Role::Standby, 1),
                1 => (Role::Member, 1),
                members => (Role::Bonded { bond: index as u8, member_mbps }, members),
            };
            paths.extend((0..lanes).map(|lane| Path { role, rail: index, lane }));
        }
        let config = Config {
            plan: paths.iter().map(|path| path.role).chain([Role::Socket]).collect(),
            socket_carries: layout.socket_carries,
            reached_before: layout.manner.refusal_chance > 0.0,
            keeps_standby: layout.socket_rail == Some(0) && layout.member_rails == 1,
            give_up: 60 * SECOND,
            first_number: layout.first_number,
        };
        let wire = |side| {
            SimulatedWire::new(self.network.clone(), self.links.len(), side, paths.clone(), layout.manner)
        };
        let (programs, now) = (P::new(config, layout, [0, 1].map(wire), workload), self.now());
        let (stopped_until, next_poll, last_news) = ([0; 2], [now; 2], [now; 2]);
        let (last_delivery, longest_pause) = (now, 0);
        self.links.push(Link { programs, stopped_until, next_poll, last_news, last_delivery, longest_pause });
        let network = &mut *self.network();
        network.memories.push(Memory::default());
        network.sockets.push(Socket::on(layout.socket_rail));
        network.stirred.push([Nanos::MAX; 2]);
    }

    pub fn open(&mut self) -> Result<(), Stop> {
        self.until(|run| run.links.iter().all(|link| link.link(1).is_open()))
    }

    pub fn finish(&mut self) -> Result<(), Stop> {
        self.until(|run| run.links.iter().all(|it| it.is_done()))
    }

    pub fn wait(&mut self, span: Nanos) -> Result<(), Stop> {
        let end = self.now() + span;
        self.until(|run| run.now() >= end)
    }

    pub fn set_port(&mut self, rail: usize, side: Side, up: bool) {
        self.network().rails[rail].port_up[side] = up;
        for (link, wire) in self.links.iter_mut().map(|link| link.end(side)) {
            match (side, up) {
                (0, true) => link.retry_now(),
                (_, false) => wire.port_went_down(rail),
                _ => {}
            }
        }
    }

    pub fn until(&mut self, is_over: impl Fn(&Self) -> bool) -> Result<(), Stop> {
        let deadline = self.now() + 600 * SECOND;
        while !is_over(self) {
            let mut network = self.network();
            let wakes =
                self.links.iter().zip(&network.stirred).enumerate().flat_map(|(index, (link, stirred))| {
                    [0, 1].map(|side| {
                        (link.next_poll[side].min(stirred[side]).max(link.stopped_until[side]), index, side)
                    })
                });
            let (at, link, side) = wakes.min().unwrap();
            if network.next_time() <= at {
                network.step();
            } else {
                network.now = network.now.max(at);
                drop(network);
                self.poll(link, side).map_err(|failure| Stop::Failed(side, failure))?;
                network = self.network();
            }
            let in_buffers = network.memories.iter_mut().find_map(|memory| memory.violation.take());
            if let Some(violation) = in_buffers.or_else(|| network.window.violation.take()) {
                return Err(Stop::Violation(violation));
            }
            if network.now > deadline {
                return Err(Stop::Hung);
            }
        }
        Ok(())
    }

    /// A real caller spins. This one wakes for news, and otherwise less often the longer it has waited; it then
    /// tends the link, as the many polls in between would have.
    fn poll(&mut self, index: usize, side: Side) -> Result<(), Failure> {
        let (now, link, network) = (self.network.borrow().now, &mut self.links[index], &self.network);
        let stirred = std::mem::replace(&mut network.borrow_mut().stirred[index][side], Nanos::MAX);
        if stirred <= now {
            link.last_news[side] = now;
        } else {
            network.borrow_mut().stirred[index][side] = stirred;
        }
        let tends = stirred > now || network.borrow_mut().random.bool();
        if tends {
            link.tend(side);
        }
        let moved = link.link(side).is_open() && link.step(side, index, network)?;
        if moved && side == 1 {
            link.longest_pause = link.longest_pause.max(now - link.last_delivery);
            link.last_delivery = now;
        }
        let idle = ((now - link.last_news[side]) / 4).clamp(20 * MICROSECOND, 20 * MILLISECOND);
        link.next_poll[side] = now + if (moved && side == 0) || !tends { MICROSECOND / 2 } else { idle };
        link.link(side).failure().map_or(Ok(()), Err)
    }
}
