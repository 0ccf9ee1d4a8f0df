//! Operations that wait for local work before they go to their link: a batched copy, or a flush.
//!
//! Later operations to the same peer wait behind them, so a signal follows the copies that it vouches for.

use std::sync::Arc;
use std::time::Duration;

use braid_ffi::cuda::{Mapping, Stretch};
use braid_protocol::rma::{Operation, Transfer};

use super::hub::Hub;
use super::window::Windows;
use crate::copier::{Copier, Order};

#[derive(Default)]
pub(super) struct Held {
    /// What has come since the last pass, and what is being worked on.
    next: Stage,
    current: Stage,
    copier: Option<Copier>,
    told_of_network: bool,
    pub copied_bytes: u64,
    pub batches: u64,
}

#[derive(Default)]
struct Stage {
    /// Each with its peer, and whether a copy moves its bytes.
    operations: Vec<(usize, Operation, bool)>,
    copies: Vec<Stretch>,
    mappings: Vec<Arc<Mapping>>,
    wants_flush: bool,
    /// The flush to wait for, or zero.
    flush: u64,
    is_copying: bool,
}

impl Held {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.next.operations.is_empty() && self.current.operations.is_empty()
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.next.operations.iter().chain(&self.current.operations).map(|(_, operation, _)| operation)
    }

    pub fn hold(&mut self, peer: usize, operation: Operation, after_flush: bool) {
        self.next.operations.push((peer, operation, false));
        self.next.wants_flush |= after_flush;
    }

    /// Takes a put for the copy engines, if they can reach its target.
    pub fn hold_copy(&mut self, peer: usize, operation: Operation, windows: &Windows, hub: &Hub) -> bool {
        let Transfer { local, remote, len } = operation.transfer;
        let Some(reach) = windows.get(remote.window).and_then(|entry| entry.reaches.get()?.get(&peer)) else {
            return false;
        };
        let why = match (reach, windows.locate(local, len.into())) {
            (Ok(reach), Some((source, from))) if !source.is_host => {
                let stage = &mut self.next;
                stage.copies.push(Stretch { from, to: reach.address + remote.offset, len: len as usize });
                let is_new =
                    |mapping: &&Arc<Mapping>| !stage.mappings.iter().any(|it| Arc::ptr_eq(it, mapping));
                let new = reach.mapping.as_ref().filter(is_new).cloned();
                stage.mappings.extend(new);
                stage.operations.push((peer, operation, true));
                return true;
            }
            (Ok(_), _) => "its source is host memory",
            (Err(why), _) => why,
        };
        if !std::mem::replace(&mut self.told_of_network, true) {
            log::warn!(
                "{hub}: puts to rank {peer} on this host use the network, and not copy engines, since window {} cannot \
                 be mapped: {why}",
                remote.window
            );
        }
        false
    }

    /// Starts the local work, and `releases` the operations whose work is over.
    pub fn progress(
        &mut self,
        hub: &Arc<Hub>,
        mut release: impl FnMut(usize, Operation),
    ) -> Result<(), String> {
        loop {
            let stage = &mut self.current;
            if stage.is_copying {
                let Some(outcome) = self.copier.as_ref().and_then(|it| it.wait(Duration::ZERO)) else {
                    return Ok(());
                };
                // The stage then stays as it is for good.
                outcome.inspect_err(|_| self.copier = None)?;
                stage.is_copying = false;
            }
            if !hub.applier.has_flushed(stage.flush) {
                return Ok(());
            }
            for (peer, mut operation, copied) in stage.operations.drain(..) {
                if copied {
                    self.copied_bytes += u64::from(std::mem::take(&mut operation.transfer.len));
                }
                release(peer, operation);
            }
            if self.next.operations.is_empty() {
                return Ok(());
            }
            std::mem::swap(&mut self.next, &mut self.current);
            self.start(hub)?;
        }
    }

    fn start(&mut self, hub: &Arc<Hub>) -> Result<(), String> {
        let stage = &mut self.current;
        stage.flush = if std::mem::take(&mut stage.wants_flush) { hub.flush() } else { 0 };
        stage.is_copying = !stage.copies.is_empty();
        if stage.is_copying {
            let copier = match &mut self.copier {
                Some(copier) => copier,
                none => none.insert(Copier::start(hub.shared.settings.give_up)?),
            };
            copier
                .order(Order::Batch(std::mem::take(&mut stage.copies), std::mem::take(&mut stage.mappings)));
            self.batches += 1;
        }
        Ok(())
    }

    /// Starts no more copies, and releases nothing more.
    pub fn stop(&mut self) {
        (self.next, self.copier) = (Stage::default(), None);
        self.current = Stage { is_copying: true, ..Stage::default() };
    }
}
