//! The two programs on a link. They call as NCCL does, and reuse each buffer at once.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::task::Poll;

use braid_protocol::link::{Config, Failure, Link};
use braid_protocol::net::{Buffer, Receiver, SendId, Sender};
use fastrand::Rng;

use crate::memory::Memory;
use crate::network::{Network, Side};
use crate::run::{Layout, Programs};
use crate::wire::SimulatedWire;

/// What a link is to carry. A message's number is its group's times 8, plus its tag.
#[derive(Clone)]
pub struct Workload {
    pub groups: u64,
    pub widest_group: usize,
    /// A message's size is drawn from these.
    pub sizes: Vec<u32>,
    /// One group in so many is wide, and one in so many has other tags than the rest.
    pub odd_every: u64,
    /// Groups in flight.
    pub depth: usize,
    /// The receiver posts no group from this one on.
    pub posted_up_to: u64,
}

impl Workload {
    pub fn of(groups: u64, size: u32) -> Self {
        Self { groups, widest_group: 1, sizes: vec![size], odd_every: 1, depth: 8, posted_up_to: u64::MAX }
    }

    fn group(&self, number: u64) -> Vec<(u64, u32)> {
        let mut random = Rng::with_seed(number);
        let width =
            if random.u64(..self.odd_every) == 0 { random.usize(1..=self.widest_group) as u64 } else { 1 };
        let first = if self.widest_group > 1 && random.u64(..self.odd_every) == 0 {
            random.u64(..=8 - width)
        } else {
            0
        };
        (first..first + width)
            .map(|index| (number * 8 + index, self.sizes[random.usize(..self.sizes.len())]))
            .collect()
    }
}

fn buffer(address: u64, len: u32, message: u64) -> Buffer {
    Buffer { address, len, tag: (message % 8) as i32, region: 0 }
}

pub struct Messages {
    pub sending: Sending,
    pub receiving: Receiving,
    pub workload: Workload,
}

impl Programs for Messages {
    type Workload = Workload;

    fn new(config: Config, layout: &Layout, [near, far]: [SimulatedWire; 2], workload: Workload) -> Self {
        let (end, unsent, flying) =
            (Sender::new(config.clone(), layout.longest_tail), Vec::new(), VecDeque::new());
        let sending = Sending { end, wire: near, next_group: 0, unsent, flying };
        let (end, flying) = (Receiver::new(config), VecDeque::new());
        Self { sending, receiving: Receiving { end, wire: far, next_group: 0, flying, bytes: 0 }, workload }
    }

    fn end(&mut self, side: Side) -> (&mut Link, &mut SimulatedWire) {
        match side {
            0 => (&mut self.sending.end.link, &mut self.sending.wire),
            _ => (&mut self.receiving.end.link, &mut self.receiving.wire),
        }
    }

    fn link(&self, side: Side) -> &Link {
        [&self.sending.end.link, &self.receiving.end.link][side]
    }

    fn tend(&mut self, side: Side) {
        match side {
            0 => self.sending.end.tend(&mut self.sending.wire),
            _ => self.receiving.end.tend(&mut self.receiving.wire),
        }
    }

    fn step(&mut self, side: Side, link: usize, network: &RefCell<Network>) -> Result<bool, Failure> {
        let memory = |work: &mut dyn FnMut(&mut Memory)| work(&mut network.borrow_mut().memories[link]);
        match side {
            0 => self.sending.step(&self.workload, &memory),
            _ => self.receiving.step(&self.workload, &memory),
        }
    }

    fn is_done(&self) -> bool {
        self.sending.is_done(&self.workload) && self.receiving.is_done(&self.workload)
    }
}

pub struct Sending {
    pub end: Sender,
    pub wire: SimulatedWire,
    pub next_group: u64,
    /// What is left of the last group, in a shuffled order.
    pub unsent: Vec<(u64, u32)>,
    pub flying: VecDeque<(SendId, u64)>,
}

/// Lends a link's memory for a moment. The wire needs it too, so no call into the protocol may hold it.
pub type WithMemory<'a> = &'a dyn Fn(&mut dyn FnMut(&mut Memory));

impl Sending {
    pub fn is_done(&self, workload: &Workload) -> bool {
        self.next_group == workload.groups && self.unsent.is_empty() && self.flying.is_empty()
    }

    /// Tells whether it got anywhere.
    pub fn step(&mut self, workload: &Workload, memory: WithMemory<'_>) -> Result<bool, Failure> {
        let mut moved = false;
        while let Some(&(id, address)) = self.flying.front() {
            let quickly = match id {
                SendId::InRun(group) if group < self.end.done_below() => Some(Poll::Ready(())),
                _ => self.end.quick_test(id, &mut self.wire),
            };
            if quickly.map_or_else(|| self.end.test(id, &mut self.wire), Ok)?.is_pending() {
                break;
            }
            memory(&mut |memory| memory.release_source(address));
            self.flying.pop_front();
            moved = true;
        }
        while self.flying.len() < workload.depth * workload.widest_group {
            if self.unsent.is_empty() && self.next_group < workload.groups {
                self.unsent = workload.group(self.next_group);
                Rng::with_seed(self.next_group).shuffle(&mut self.unsent);
                self.next_group += 1;
            }
            let Some(&(message, len)) = self.unsent.last() else { break };
            let mut address = 0;
            memory(&mut |memory| address = memory.fill_source(message));
            let source = buffer(address, len, message);
            let quickly = self.end.quick_send(source, &mut self.wire);
            let Some(id) =
                quickly.map_or_else(|| self.end.send(source, &mut self.wire), |id| Ok(Some(id)))?
            else {
                memory(&mut |memory| memory.release_source(address));
                break;
            };
            self.flying.push_back((id, address));
            self.unsent.pop();
            moved = true;
        }
        Ok(moved)
    }
}

pub struct Receiving {
    pub end: Receiver,
    pub wire: SimulatedWire,
    pub next_group: u64,
    /// Each group's slot, and its buffers' addresses with the sizes that must arrive.
    pub flying: VecDeque<(usize, Vec<(u64, u32)>)>,
    pub bytes: u64,
}

impl Receiving {
    pub fn is_done(&self, workload: &Workload) -> bool {
        self.next_group == workload.groups && self.flying.is_empty()
    }

    /// Tells whether a group was completed.
    pub fn step(&mut self, workload: &Workload, memory: WithMemory<'_>) -> Result<bool, Failure> {
        let mut completed = false;
        while let Some((slot, expected)) = self.flying.front() {
            let mut sizes = vec![0; expected.len()];
            let quickly = (sizes.len() == 1).then(|| self.end.quick_test(*slot, &mut self.wire)).flatten();
            let tested = quickly.map_or_else(|| self.end.test(*slot, &mut sizes, &mut self.wire), Ok)?;
            let Poll::Ready(filled) = tested else { break };
            sizes[0] = filled.len as usize;
            for (&(address, len), size) in expected.iter().zip(sizes) {
                assert_eq!(size, len as usize);
                memory(&mut |memory| memory.complete_target(address, len));
                self.bytes += u64::from(len);
            }
            self.flying.pop_front();
            completed = true;
        }
        while self.flying.len() < workload.depth
            && self.next_group < workload.groups.min(workload.posted_up_to)
        {
            let (mut buffers, mut expected) = (Vec::new(), Vec::new());
            for (message, len) in workload.group(self.next_group) {
                let mut address = 0;
                memory(&mut |memory| address = memory.post_target(message));
                buffers.push(buffer(address, len + (message % 3) as u32 * 1000, message));
                expected.push((address, len));
            }
            let quickly =
                (buffers.len() == 1).then(|| self.end.quick_receive(buffers[0], &mut self.wire)).flatten();
            let slot =
                quickly.map_or_else(|| self.end.receive(&buffers, &mut self.wire), |slot| Ok(Some(slot)))?;
            self.flying.push_back((slot.expect("the ring has room for 32 groups"), expected));
            self.next_group += 1;
        }
        Ok(completed)
    }
}
