//! The target's end: holds each signal back until the puts that it vouches for have arrived.

use std::collections::VecDeque;

use super::origin::LEAD;
use super::{Manifest, TargetWire};
use crate::StrandId;
use crate::link::{Config, Failure, Link, Traffic};
use crate::net::Piece;

/// Beyond the origin's lead, each strand may hold manifests that its NIC has acknowledged and we have yet to read.
const FURTHEST_AHEAD: usize = LEAD + 256 * 128;

/// The end of a link that operations are aimed at.
pub struct Target {
    pub link: Link,
    inbox: Inbox,
}

struct Inbox {
    first_missing: u64,
    /// Manifests from that number on, with the signals that they still hold.
    early: VecDeque<Option<Manifest>>,
    manifest: Manifest,
}

impl Target {
    pub fn new(config: Config) -> Self {
        let (first_missing, early, manifest) = (config.first_number, VecDeque::new(), Manifest::default());
        Self { link: Link::new(config, false), inbox: Inbox { first_missing, early, manifest } }
    }

    /// Takes in the manifests that have come, and tells whether there may have been any.
    #[inline(always)]
    pub fn progress(&mut self, wire: &mut impl TargetWire) -> bool {
        let (mut index, mut moved) = (0, false);
        while let Some(&strand) = self.link.live().get(index) {
            if wire.may_have_manifest(strand) {
                self.poll(strand, wire);
                moved = true;
            }
            index += 1;
        }
        moved
    }

    #[inline(never)]
    fn poll(&mut self, strand: StrandId, wire: &mut impl TargetWire) {
        self.link.poll(strand, &mut self.inbox, wire);
    }

    /// Polls every strand and does the link's housekeeping. Call it now and then.
    #[inline(never)]
    pub fn tend(&mut self, wire: &mut impl TargetWire) {
        self.link.tend(&mut self.inbox, wire);
    }

    pub fn first_missing(&self) -> u64 {
        self.inbox.first_missing
    }
}

impl Inbox {
    #[inline(never)]
    fn take_out_of_turn(&mut self, wire: &mut impl TargetWire) -> Result<(), Failure> {
        let mut manifest = self.manifest;
        let ahead = manifest.number.checked_sub(self.first_missing).and_then(|it| usize::try_from(it).ok());
        let ahead = ahead
            .filter(|&ahead| ahead < FURTHEST_AHEAD && self.early.get(ahead).is_none_or(Option::is_none))
            .ok_or(Failure::Protocol("a manifest came twice, or far too early"))?;
        if manifest.needs <= self.first_missing {
            wire.apply(manifest.adds());
            manifest.clear();
        }
        self.early.resize(self.early.len().max(ahead + 1), None);
        self.early[ahead] = Some(manifest);
        while let Some(Some(manifest)) = self.early.pop_front_if(|it| it.is_some()) {
            wire.apply(manifest.adds());
            self.first_missing += 1;
        }
        Ok(())
    }
}

impl<W: TargetWire> Traffic<W> for Inbox {
    /// The target cannot know whether anyone waits.
    fn is_waiting(&mut self) -> bool {
        false
    }

    /// It may have written part of a batch, which must land before a signal lets the buffer be reused.
    fn drained(&mut self, strand: StrandId, wire: &mut W) {
        wire.wrote(strand);
    }

    #[inline]
    fn arrived(&mut self, strand: StrandId, piece: Piece, wire: &mut W) -> Result<u32, Failure> {
        if !wire.take_manifest(strand, &mut self.manifest) {
            return Err(Failure::Protocol("a manifest cannot be read"));
        }
        if piece.len > 0 {
            wire.wrote(strand);
        }
        if self.manifest.number == self.first_missing && self.early.is_empty() {
            wire.apply(self.manifest.adds());
            self.first_missing += 1;
        } else {
            self.take_out_of_turn(wire)?;
        }
        Ok(piece.len)
    }
}
