//! The memory that several origins are aimed at, and the program that owns it.
//!
//! A NIC's write stays invisible until a read goes through that NIC. The owner checks a buffer the moment that it
//! sees its signal, and overwrites it, so any later write is a fault.

use std::collections::BTreeMap;

use braid_protocol::rma::{Add, Kind, Operation, Place, Transfer};

use super::applier::Applier;

/// Each operation has an address range of its own.
const SPACING: u64 = 1 << 32;
/// All origins add to the same words, each in its own bits.
const BITS_PER_ORIGIN: usize = 20;
/// The word of every strong signal. A weak one has the word after its operation's number.
const STRONG: u64 = 0;

/// Part of an operation's bytes.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub origin: usize,
    pub operation: usize,
    pub offset: u32,
    pub len: u32,
    pub is_garbage: bool,
}

impl Stretch {
    pub fn of(origin: usize, Transfer { local, remote, len }: Transfer) -> Self {
        assert_eq!(local.offset, remote.offset);
        let (operation, offset) = ((local.offset / SPACING) as usize, (local.offset % SPACING) as u32);
        Self { origin, operation, offset, len, is_garbage: false }
    }
}

#[derive(Default)]
pub struct Window {
    ledgers: BTreeMap<usize, Ledger>,
    /// By NIC.
    invisible: BTreeMap<usize, Vec<Stretch>>,
    signals: BTreeMap<u64, u64>,
    /// There should be one.
    pub appliers: Vec<Applier>,
    /// Weak signals that were seen before an earlier put had landed.
    pub overtakings: u64,
    pub violation: Option<String>,
}

/// One origin's operations.
#[derive(Default)]
struct Ledger {
    buffers: Vec<Buffer>,
    /// So many have given their sources back.
    released: usize,
    /// So many are covered by the strong signals seen.
    covered: usize,
    unseen_signals: usize,
}

struct Buffer {
    kind: Kind,
    len: u32,
    landed: Vec<(u32, u32)>,
    is_reused: bool,
}

impl Buffer {
    fn is_whole(&mut self) -> bool {
        self.landed.sort_unstable();
        let reach =
            |end: u32, &(offset, len): &(u32, u32)| if offset <= end { end.max(offset + len) } else { end };
        self.landed.iter().fold(0, reach) == self.len
    }
}

impl Window {
    pub fn applier(&mut self, origin: usize) -> &mut Applier {
        let count = self.appliers.len();
        &mut self.appliers[origin % count]
    }

    pub fn issue(&mut self, origin: usize, kind: Kind, len: u32) -> Operation {
        let ledger = self.ledgers.entry(origin).or_default();
        let number = ledger.buffers.len() as u64;
        ledger.buffers.push(Buffer { kind, len, landed: Vec::new(), is_reused: false });
        ledger.unseen_signals += usize::from(matches!(kind, Kind::Weak | Kind::Strong));
        let place = |offset| Place { window: 1, offset };
        let word = if kind == Kind::Strong { STRONG } else { number + 1 };
        let transfer = Transfer { local: place(number * SPACING), remote: place(number * SPACING), len };
        Operation { kind, transfer, add: Add::new(place(word * 8), 1 << (origin * BITS_PER_ORIGIN)) }
    }

    /// Hears that so many of an origin's operations are done. It reuses their sources, and reads what it got.
    pub fn release(&mut self, origin: usize, done: usize) {
        let ledger = self.ledgers.entry(origin).or_default();
        for operation in std::mem::replace(&mut ledger.released, done)..done {
            if self.ledgers[&origin].buffers[operation].kind == Kind::Get {
                self.consume(origin, operation, "a get was done");
            }
        }
    }

    pub fn has_seen_every_signal(&self, origin: usize) -> bool {
        self.ledgers.get(&origin).is_none_or(|ledger| ledger.unseen_signals == 0)
    }

    pub fn read_source(&self, stretch: &mut Stretch) {
        stretch.is_garbage = stretch.operation < self.ledgers[&stretch.origin].released;
    }

    pub fn write_by_nic(&mut self, nic: usize, stretch: Stretch) {
        self.invisible.entry(nic).or_default().push(stretch);
    }

    pub fn read_through(&mut self, nic: usize) {
        self.invisible.remove(&nic).into_iter().flatten().for_each(|stretch| self.land(stretch));
    }

    pub fn land(&mut self, stretch: Stretch) {
        let buffer = &mut self.ledgers.get_mut(&stretch.origin).unwrap().buffers[stretch.operation];
        buffer.landed.push((stretch.offset, stretch.len));
        if buffer.is_reused || stretch.is_garbage {
            self.violation.get_or_insert(format!("a late write: {stretch:?}"));
        }
    }

    pub fn signal(&self, address: u64) -> u64 {
        self.signals.get(&address).copied().unwrap_or(0)
    }

    pub fn write_signal(&mut self, address: u64, total: u64) {
        let before = self.signals.insert(address, total).unwrap_or(0);
        for origin in 0..u64::BITS as usize / BITS_PER_ORIGIN {
            let count = |total: u64| (total >> (origin * BITS_PER_ORIGIN)) % (1 << BITS_PER_ORIGIN);
            let seen = (count(before)..count(total)).try_for_each(|nth| match address / 8 {
                STRONG => self.see_strong(origin),
                word => self.see_weak(origin, word as usize - 1).filter(|()| nth == 0),
            });
            if count(total) < count(before) {
                self.violation.get_or_insert(format!("an add was lost: {before:#x} became {total:#x}"));
            } else if seen.is_none() {
                self.violation.get_or_insert(format!("a signal came twice: {before:#x} became {total:#x}"));
            }
        }
    }

    fn see_strong(&mut self, origin: usize) -> Option<()> {
        let ledger = self.ledgers.get_mut(&origin)?;
        let first = ledger.covered;
        ledger.covered += ledger.buffers[first..].iter().position(|it| it.kind == Kind::Strong)? + 1;
        ledger.unseen_signals -= 1;
        for operation in first..ledger.covered {
            if self.ledgers[&origin].buffers[operation].kind != Kind::Get {
                self.consume(origin, operation, "a strong signal came");
            }
        }
        Some(())
    }

    fn see_weak(&mut self, origin: usize, operation: usize) -> Option<()> {
        let ledger = self.ledgers.get_mut(&origin)?;
        ledger.unseen_signals = ledger.unseen_signals.checked_sub(1)?;
        let heads = ledger.buffers[..operation].iter().rev().take_while(|it| it.kind == Kind::Head).count();
        let earlier = &ledger.buffers[ledger.covered.min(operation)..operation];
        self.overtakings += u64::from(earlier.iter().any(|it| it.kind == Kind::Weak && !it.is_reused));
        (operation - heads..=operation).for_each(|part| self.consume(origin, part, "a weak signal came"));
        Some(())
    }

    fn consume(&mut self, origin: usize, operation: usize, when: &str) {
        let buffer = &mut self.ledgers.get_mut(&origin).unwrap().buffers[operation];
        if !std::mem::replace(&mut buffer.is_reused, true) && !buffer.is_whole() {
            self.violation
                .get_or_insert(format!("{when} before the data of {origin}'s operation {operation}"));
        }
    }
}
