//! One direction of one connection: a ring of slots between the kernel and a proxy thread or another GPU.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use super::Channel;
use super::object::{Object, Pointer};
use crate::{gpus, record, wait_until};

// Preprocessor constants, which the debug information does not carry.
pub const STEPS: usize = 8;
pub const SIMPLE: usize = 2;
const MODE_OFFSET: usize = 1;
const PEER_WRITES: usize = 0x1;
pub const PEER_READS: usize = 0x2;
const DIRECT_NIC: usize = 0x4;
/// A slot's size once the proxy has sent it.
const SENT: u64 = u64::MAX;

/// Spoils the last byte of every slot that this rank sends, to show that wrong data is noticed.
static CORRUPT: LazyLock<bool> = LazyLock::new(|| gpus::setting("SIM_CORRUPT", 0) != 0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Send,
    Recv,
}

/// How the data travels. With registered buffers the ring only paces it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Slots,
    /// The net plugin is given the user's buffer.
    Nic,
    /// The sender writes the user's buffer of a GPU in the same node.
    Peer,
}

/// Which of a peer's connections some kind of work uses, and how it steps through the ring.
pub struct Pace {
    pub connection: usize,
    pub steps_per_slice: usize,
    pub steps_per_chunk: usize,
}

/// The communicator was aborted.
pub struct Aborted;

pub struct Pipe {
    connection: Object,
    direction: Direction,
    step: usize,
    steps_per_slice: usize,
    abort_flag: Pointer,
    pub route: Route,
}

impl Pipe {
    pub fn open(channel: Channel, peer: usize, direction: Direction, pace: &Pace) -> Self {
        let peer = channel.state.pointer("peers").read::<Pointer>(peer).object("ncclDevChannelPeer", 0);
        let connections = peer.at(if direction == Direction::Send { "send" } else { "recv" });
        let connection = connections.object("ncclConnInfo", pace.connection);
        let step = connection.get("step").next_multiple_of(pace.steps_per_chunk);
        if direction == Direction::Recv {
            connection.pointer("head").word().store(step as u64, Ordering::Release);
        }
        let (steps_per_slice, abort_flag) = (pace.steps_per_slice, channel.comm.pointer("abortFlag"));
        Self { connection, direction, step, steps_per_slice, abort_flag, route: Route::Slots }
    }

    /// Leaves the slots out, if the buffers were registered for this connection's kind of peer.
    pub fn choose_route(&mut self, registered_with_nic: bool, registered_with_peers: bool) {
        let flags = self.connection.get("flags");
        if registered_with_nic && flags & DIRECT_NIC != 0 {
            self.route = Route::Nic;
            if self.direction == Direction::Recv {
                // The proxy posts no receive into the user's buffer before the kernel has started.
                self.slot(self.step).at("size").word().store(0, Ordering::Release);
            }
        } else if registered_with_peers && flags & (PEER_WRITES | PEER_READS) != 0 {
            assert!(flags & PEER_WRITES != 0, "reading a peer's registered buffer is not played");
            record("route:peer");
            self.route = Route::Peer;
        }
    }

    /// On [`Route::Peer`], tells the sender the address at which it sees our buffer.
    pub fn offer(&self, buffer: Pointer) -> Result<(), Aborted> {
        let exchange = self.connection.pointer("ptrExchange");
        self.wait(|| exchange.word().load(Ordering::Acquire) == 0)?;
        exchange.word().store(buffer.address() as u64, Ordering::Release);
        Ok(())
    }

    /// On [`Route::Peer`], the receiver's buffer.
    pub fn accept(&self) -> Result<Pointer, Aborted> {
        let exchange = self.connection.pointer("ptrExchange");
        self.wait(|| exchange.word().load(Ordering::Acquire) != 0)?;
        let buffer = exchange.read(0);
        exchange.word().store(0, Ordering::Release);
        Ok(buffer)
    }

    /// Waits until the next slot is free to send `bytes` from, or has been received, and gives its buffer.
    pub fn acquire(&self, bytes: usize) -> Result<Pointer, Aborted> {
        let sending = self.direction == Direction::Send;
        let counter = self.connection.pointer(if sending { "head" } else { "tail" });
        let lead = if sending { STEPS } else { 0 };
        // A proxy that shares its slots starts the counter below zero.
        let limit = || (counter.word().load(Ordering::Acquire) as usize).wrapping_add(lead);
        self.wait(|| limit() >= self.step + self.steps_per_slice)?;
        let mut offset = self.step % STEPS * self.connection.get("stepSize");
        if !self.connection.pointer("connFifo").is_null() {
            let slot = self.slot(self.step);
            if sending {
                slot.at("size").word().store(bytes as u64, Ordering::Release);
            }
            if slot.get("mode") == MODE_OFFSET {
                offset = slot.get("offset");
            }
        }
        Ok(self.connection.at("buffs").read::<Pointer>(SIMPLE).plus(offset))
    }

    /// Hands over the slot that `acquire` gave.
    pub fn release(&mut self, slot: Pointer, bytes: usize) {
        let sending = self.direction == Direction::Send;
        if *CORRUPT && sending && self.route == Route::Slots && bytes > 0 {
            // SAFETY: the slot holds `bytes`, and is still ours.
            unsafe { *slot.plus(bytes - 1).host::<u8>() ^= 1 };
        }
        self.step += self.steps_per_slice;
        let counter = self.connection.pointer(if sending { "tail" } else { "head" });
        counter.word().store(self.step as u64, Ordering::Release);
    }

    /// Saves our place, and waits until the plugin has finished with the user's buffer.
    pub fn close(self) -> Result<(), Aborted> {
        self.connection.at("step").word().store(self.step as u64, Ordering::Relaxed);
        if self.route != Route::Nic || self.direction == Direction::Recv {
            return Ok(());
        }
        let size = self.slot(self.step - self.steps_per_slice).at("size");
        self.wait(|| size.word().load(Ordering::Acquire) == SENT)
    }

    fn slot(&self, step: usize) -> Object {
        self.connection.pointer("connFifo").object("ncclConnFifo", step % STEPS)
    }

    fn wait(&self, ready: impl Fn() -> bool) -> Result<(), Aborted> {
        let aborted = || self.abort_flag.read::<u32>(0) != 0;
        wait_until(|| aborted() || ready());
        if aborted() { Err(Aborted) } else { Ok(()) }
    }
}
