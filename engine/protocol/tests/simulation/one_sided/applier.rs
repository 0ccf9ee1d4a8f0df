//! A model of the fabric's applier, for signals in device memory: it flushes, reads totals, and writes new ones.

use braid_protocol::rma::{Add, Sums};
use braid_protocol::{MICROSECOND, Nanos};
use fastrand::Rng;

use super::Window;

const LOOPBACK_TRIP: Nanos = 2 * MICROSECOND;

#[derive(Default)]
pub struct Applier {
    pub skips_flushes: bool,
    /// The chance that its NIC dies among a round's writes.
    pub death_chance: f64,
    pub deaths: u64,
    due: Vec<Add>,
    dirty: Vec<usize>,
    sums: Sums,
    /// When the round's writes are made.
    writes_at: Option<Nanos>,
}

impl Applier {
    pub fn must_flush(&mut self, nic: usize) {
        self.dirty.extend((!self.skips_flushes && !self.dirty.contains(&nic)).then_some(nic));
    }

    pub fn take(&mut self, adds: &[Add]) {
        self.due.extend(adds);
    }

    /// Gives the time of its next step, if it has one.
    pub fn step(&mut self, now: Nanos, window: &mut Window, random: &mut Rng) -> Option<Nanos> {
        if self.writes_at.take_if(|at| *at <= now).is_some() {
            let (count, dies) = (self.sums.all().len(), random.f64() < self.death_chance);
            let made = if dies { random.usize(..=count) } else { count };
            self.sums.all()[..made].iter().for_each(|sum| window.write_signal(sum.address, sum.total));
            if dies {
                self.deaths += 1;
                self.sums.settle(|address| window.signal(address)).expect("nothing resets these signals");
            } else {
                self.sums.clear();
            }
        }
        if self.writes_at.is_none() && !(self.due.is_empty() && self.sums.all().is_empty()) {
            self.dirty.drain(..).for_each(|nic| window.read_through(nic));
            self.due.drain(..).for_each(|add| self.sums.push(1, add.place().offset, add.amount, false));
            self.sums.add_up(|_, sum| window.signal(sum.address));
            self.writes_at = Some(now + 2 * LOOPBACK_TRIP);
        }
        self.writes_at
    }
}
