//! One context's queue to one peer, and what its descriptors ask of the network.

use std::sync::atomic::Ordering;

use nccl_plugin_api::{Error, ErrorKind, Result};

use super::{Board, Carrier};
use crate::descriptor::{Operation, Source, Spot};
use crate::shape::Shape;

pub(super) struct Queue {
    pub context: usize,
    pub peer: usize,
    pub first_slot: usize,
    pub consumer_index: usize,
    pub taken: u32,
    pub finished: u32,
    /// Passes left before it cools; 0 if it is not hot.
    pub heat: u8,
}

#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub peer: usize,
    pub number: u64,
}

impl Queue {
    #[inline(always)]
    pub fn head(&self, depth: usize) -> usize {
        self.first_slot + (self.taken as usize & (depth - 1))
    }

    /// Hands an operation to the network. Gives its ticket, and the counter to bump when it has finished.
    #[inline(always)]
    pub fn start(
        &self,
        operation: Operation,
        slot: usize,
        shape: &Shape,
        board: &Board<'_>,
        carrier: &mut impl Carrier,
    ) -> Result<(Ticket, Option<usize>)> {
        let peer = self.peer;
        let (number, counter) = match operation {
            Operation::Put { from, to, len, signal, counter } => {
                let counter = counter.map(|it| within("counter", it, shape.counters)).transpose()?;
                let signal = signal.map(|(it, add)| within("signal", it, shape.signals).map(|it| (it, add)));
                let signal = signal
                    .transpose()?
                    .map(|(it, add)| (word(board.signals_handle, shape.signal(self.context, it)), add));
                let from = match from {
                    Source::Window(spot) => spot,
                    Source::Value(value) => {
                        board.values[slot].store(value, Ordering::Release);
                        word(board.values_handle, slot)
                    }
                };
                (carrier.put(peer, from, to, len, signal)?, counter.map(|it| shape.counter(self.context, it)))
            }
            Operation::Signal { at, add } => (carrier.put(peer, at, at, 0, Some((at, add)))?, None),
            Operation::Get { from, to, len } => (carrier.get(peer, from, to, len)?, None),
            Operation::Flush => return Ok((Ticket { peer: shape.rank, number: carrier.flush()? }, None)),
        };
        Ok((Ticket { peer, number }, counter))
    }
}

#[inline(always)]
fn word(handle: u64, index: usize) -> Spot {
    Spot { handle, offset: index as u64 * 8 }
}

#[inline(always)]
fn within(what: &str, index: usize, count: usize) -> Result<usize> {
    if index < count {
        return Ok(index);
    }
    Err(invalid(format_args!("it names {what} {index}, and a context has {count}")))
}

#[cold]
pub(super) fn invalid(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Argument, why)
}
