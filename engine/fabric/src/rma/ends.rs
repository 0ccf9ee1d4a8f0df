//! A lane's hold on its link to one peer, and on the link from it.

use braid_protocol::StrandId;
use braid_protocol::link::Failure;
use braid_protocol::rma::Operation;
use nccl_plugin_api::{Error, Result};

use super::Ticket;
use super::check::Memo;
use super::load::{Batches, Half};
use crate::link::{LinkEnd, Load, Open};
use crate::setup::Message;

/// An incoming link is looked after once in this many passes. News on its socket wakes the keeper sooner.
const PASSES_PER_TENDING: usize = 256;

pub(super) struct Outgoing {
    pub link: Open<Batches>,
    issued: u64,
    pub done: u64,
    /// How many of its operations have not reached the link yet.
    pub held: u32,
    is_listed: bool,
    /// Operations that the link gets at the next pass, and their bytes.
    fresh: Vec<Operation>,
    fresh_bytes: u64,
    pub memo: Memo,
}

impl Outgoing {
    pub fn new(link: Open<Batches>) -> Self {
        Self {
            link,
            issued: 0,
            done: 0,
            held: 0,
            is_listed: false,
            fresh: Vec::new(),
            fresh_bytes: 0,
            memo: Memo::default(),
        }
    }

    /// Counts an operation, and lists the peer as `busy`.
    #[inline(always)]
    pub fn issue(&mut self, peer: usize, busy: &mut Vec<usize>) -> Ticket {
        if !std::mem::replace(&mut self.is_listed, true) {
            busy.push(peer);
        }
        self.issued += 1;
        self.issued - 1
    }

    /// Starts and counts an operation, if that takes no more than a copy.
    #[inline(always)]
    pub fn issue_quickly(&mut self, operation: Operation) -> Option<Ticket> {
        (self.is_listed && self.held == 0 && self.fresh.len() < self.fresh.capacity()).then_some(())?;
        self.start(operation);
        self.issued += 1;
        Some(self.issued - 1)
    }

    #[inline(always)]
    pub fn start(&mut self, operation: Operation) {
        self.fresh_bytes += u64::from(operation.transfer.len);
        self.fresh.push(operation);
    }

    /// Tells whether every operation is done. Unless that is a no, the peer is to be taken off the list.
    #[inline(always)]
    pub fn progress(&mut self) -> Result<bool> {
        let outcome = self.link.drive(
            #[inline(always)]
            |end| {
                let Half::Origin(origin) = &mut end.core else { return Ok(true) };
                if !self.fresh.is_empty() {
                    origin.start(&mut self.fresh, std::mem::take(&mut self.fresh_bytes));
                }
                // Acknowledgements on the socket should not wait for the keeper.
                if end.wires.socket.is_waiting() {
                    end.wires.readable = true;
                    origin.tend(&mut end.wires);
                } else {
                    origin.progress(&mut end.wires);
                }
                self.done = origin.done();
                if self.done == self.issued { Ok(true) } else { origin.link.failure().map_or(Ok(false), Err) }
            },
        );
        self.is_listed = outcome == Ok(false);
        outcome
    }

    pub fn uses(&self, window: u32) -> bool {
        let uses = |end: &mut LinkEnd<Batches>| matches!(&end.core, Half::Origin(origin) if origin.unfinished().any(|it| it.lies_in(window)));
        self.fresh.iter().any(|it| it.lies_in(window)) || self.link.with_end(uses) == Some(true)
    }

    pub fn lose_memory(&self) {
        self.link.with_end(|end| Batches::link(&mut end.core).fail(Failure::Deregistered, &mut end.wires));
    }

    /// The payload that RDMA has carried, and that TCP has.
    pub fn bytes_by_transport(&self) -> (u64, u64) {
        let count = |end: &mut LinkEnd<Batches>| {
            let socket = StrandId::try_from(end.wires.slots.len()).unwrap_or(StrandId::MAX);
            let link = end.link();
            ((0..socket).map(|strand| link.counters(strand).bytes).sum(), link.counters(socket).bytes)
        };
        self.link.with_end(count).unwrap_or_default()
    }
}

pub(super) struct Incoming {
    pub peer: usize,
    pub link: Open<Batches>,
    passes: usize,
    has_ended: bool,
}

impl Incoming {
    pub fn new(peer: usize, link: Open<Batches>) -> Self {
        // Links take their turns at being tended in different passes.
        Self { peer, link, passes: peer, has_ended: false }
    }

    /// Tells whether anything may have come. A failure is told once, and a peer's goodbye is none.
    #[inline(always)]
    pub fn progress(&mut self) -> std::result::Result<bool, (Failure, Error)> {
        if self.has_ended {
            return Ok(false);
        }
        self.passes = self.passes.wrapping_add(1);
        let is_due = self.passes.is_multiple_of(PASSES_PER_TENDING);
        let joint = &self.link.joint;
        let outcome = joint.with_end(
            #[inline(always)]
            |end| {
                let Half::Target(target) = &mut end.core else { return Ok(false) };
                let moved = target.progress(&mut end.wires);
                end.wires.load.hand_over_signals();
                if !is_due
                    && !target.link.is_urgent()
                    && !end.wires.attention
                    && target.link.failure().is_none()
                {
                    return Ok(moved);
                }
                joint.tend(end);
                match end.link().failure() {
                    Some(failure) => {
                        self.has_ended = true;
                        let is_goodbye = matches!(end.wires.last_words, Some(Message::Goodbye(_)));
                        if is_goodbye && failure == Failure::PeerEnded {
                            Ok(moved)
                        } else {
                            Err((failure, end.error_for(failure)))
                        }
                    }
                    None => Ok(moved),
                }
            },
        );
        outcome.unwrap_or(Ok(false))
    }
}
