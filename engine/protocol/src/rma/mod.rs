//! One-sided operations on a link.
//!
//! The *origin* cuts its queue of operations into *batches*, each for whichever strand suits. A batch of puts ends
//! with a numbered *manifest* that lists its signals, and the *target* applies them. A strand delivers in order, so
//! a manifest proves that its puts have arrived; and a fence counts manifests, so each arrives exactly once.

mod batch;
mod manifest;
mod origin;
mod sums;
mod target;

use serde::{Deserialize, Serialize};

pub use manifest::{Add, Manifest};
pub use origin::Origin;
pub use sums::{Doubt, Sum, Sums};
pub use target::Target;

use crate::{Outlet, StrandId, Wire};

/// The most transfers in one batch.
pub const PARTS: usize = 32;

/// A place in a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub window: u32,
    pub offset: u64,
}

/// Bytes that move between the origin's `local` place and the target's `remote` one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Transfer {
    pub local: Place,
    pub remote: Place,
    pub len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Never empty, since a batch of empty gets would have nothing to be acknowledged.
    Get,
    Put,
    /// A put that may be the first part of a larger one, whose signal comes with a later part.
    Head,
    /// A put whose signal follows its own payload.
    Weak,
    /// A put whose signal follows every earlier put.
    Strong,
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub kind: Kind,
    pub transfer: Transfer,
    /// Its signal, if it is weak or strong.
    pub add: Add,
}

impl Operation {
    pub fn lies_in(&self, window: u32) -> bool {
        let Transfer { local, remote, len } = self.transfer;
        len > 0 && (local.window == window || remote.window == window)
    }
}

pub trait OriginWire: Outlet {
    /// Queues the transfers that are not empty. A strand with room takes a whole batch.
    fn transfer(&mut self, strand: StrandId, is_get: bool, operations: &[Operation]);

    /// Ends a batch of so many bytes, and gives its position. Gets have no manifest.
    fn seal(&mut self, strand: StrandId, manifest: Option<&Manifest>, bytes: u32) -> u64;
}

pub trait TargetWire: Wire {
    /// Whether polling the strand may bring a manifest. It is cheaper than the poll.
    fn may_have_manifest(&mut self, strand: StrandId) -> bool;

    /// Reads the manifest whose arrival was just reported, and tells whether it is well formed.
    fn take_manifest(&mut self, strand: StrandId, into: &mut Manifest) -> bool;

    /// Hears that the strand wrote bytes. They must be made visible before any later add is.
    fn wrote(&mut self, strand: StrandId);

    /// Applies signals, in this order and after all earlier ones.
    fn apply(&mut self, adds: &[Add]);
}
