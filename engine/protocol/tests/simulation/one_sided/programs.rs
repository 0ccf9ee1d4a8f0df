//! A program that starts random operations, and the target's process.

use std::cell::RefCell;

use braid_protocol::link::{Config, Failure, Link};
use braid_protocol::rma::{Kind, Origin, Target};
use fastrand::Rng;

use crate::network::{Network, Side};
use crate::run::{Layout, Programs};
use crate::torment::pick;
use crate::wire::SimulatedWire;

#[derive(Clone)]
pub struct Mix {
    /// How many to start.
    pub operations: u64,
    /// Each one's kind and size are drawn from these.
    pub kinds: Vec<Kind>,
    pub sizes: Vec<u32>,
    pub depth: u64,
}

pub struct OneSided {
    pub mix: Mix,
    pub origin: Origin,
    target: Target,
    wires: [SimulatedWire; 2],
    started: u64,
    last_kind: Kind,
    has_every_signal: bool,
}

impl OneSided {
    fn start_some(&mut self, link: usize, network: &RefCell<Network>) -> Result<bool, Failure> {
        let before = (self.started, self.origin.done());
        while self.started < self.mix.operations.min(self.origin.done() + self.mix.depth) {
            let random = &mut Rng::with_seed(self.started * 3 + link as u64);
            // The parts of a split put come in a row.
            let kinds =
                if self.last_kind == Kind::Head { &[Kind::Head, Kind::Weak][..] } else { &self.mix.kinds };
            self.last_kind = pick(random, kinds);
            let len = pick(random, &self.mix.sizes).max((self.last_kind == Kind::Get).into());
            let operation = network.borrow_mut().window.issue(link, self.last_kind, len);
            self.origin.start(&mut vec![operation], len.into());
            (self.started, self.has_every_signal) = (self.started + 1, false);
        }
        self.origin.progress(&mut self.wires[0]);
        network.borrow_mut().window.release(link, self.origin.done() as usize);
        self.origin.link.failure().map_or(Ok(before != (self.started, self.origin.done())), Err)
    }

    fn apply_signals(&mut self, link: usize, network: &RefCell<Network>) -> bool {
        let moved = self.target.progress(&mut self.wires[1]);
        let network = &mut *network.borrow_mut();
        let mut applier = std::mem::take(network.window.applier(link));
        if let Some(next) = applier.step(network.now, &mut network.window, &mut network.random) {
            network.stir(link, 1, next);
        }
        *network.window.applier(link) = applier;
        self.has_every_signal = network.window.has_seen_every_signal(link);
        moved
    }
}

impl Programs for OneSided {
    type Workload = Mix;

    fn new(config: Config, _: &Layout, wires: [SimulatedWire; 2], mix: Mix) -> Self {
        let (origin, target) = (Origin::new(config.clone()), Target::new(config));
        Self { mix, origin, target, wires, started: 0, last_kind: Kind::Put, has_every_signal: true }
    }

    fn end(&mut self, side: Side) -> (&mut Link, &mut SimulatedWire) {
        (if side == 0 { &mut self.origin.link } else { &mut self.target.link }, &mut self.wires[side])
    }

    fn link(&self, side: Side) -> &Link {
        [&self.origin.link, &self.target.link][side]
    }

    fn tend(&mut self, side: Side) {
        match side {
            0 => self.origin.tend(&mut self.wires[0]),
            _ => self.target.tend(&mut self.wires[1]),
        }
    }

    fn step(&mut self, side: Side, link: usize, network: &RefCell<Network>) -> Result<bool, Failure> {
        if side == 0 { self.start_some(link, network) } else { Ok(self.apply_signals(link, network)) }
    }

    fn is_done(&self) -> bool {
        self.origin.done() == self.mix.operations && self.has_every_signal
    }
}
