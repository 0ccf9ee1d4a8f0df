//! What callbacks know of a communicator, and the totals that they keep whether or not an event finds a slot.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use braid_record::{Function, Total};

const INDEX_BITS: u32 = 12;
/// How many can be open at once.
pub(crate) const MOST: usize = 1 << INDEX_BITS;
/// A context has room for this much of a key.
const KEY_MASK: u32 = (1 << 24) - 1;
const FUNCTIONS: usize = Function::ALL.len() + 1;
/// Sends and receives with higher ranks are counted together.
const MOST_PEERS: u32 = 1 << 18;

/// Adds to a count, and gives what it was. One thread at a time makes a communicator's calls, and one at a time
/// enqueues its operations, so this needs no locked instruction.
#[inline(always)]
pub(crate) fn raise(count: &AtomicU64, by: u64) -> u64 {
    let before = count.load(Relaxed);
    count.store(before.wrapping_add(by), Relaxed);
    before
}

#[derive(Default)]
pub(crate) struct Tally {
    enqueued: AtomicU64,
    bytes: AtomicU64,
}

impl Tally {
    /// Gives how many came before.
    #[inline(always)]
    pub fn add(&self, bytes: u64) -> u64 {
        raise(&self.bytes, bytes);
        raise(&self.enqueued, 1)
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Counts {
    pub kernels: Tally,
    pub copies: Tally,
    pub called: AtomicU64,
    pub captured: AtomicU64,
}

/// An entry is never freed, so that a callback which races with `finalize` is harmless. It is used again instead.
#[derive(Default)]
pub(crate) struct Entry {
    /// The low bits of its communicator's key, or 0 once that has ended.
    key: AtomicU32,
    /// From its communicator's `init` until the collector has recorded the end.
    pub in_use: AtomicBool,
    pub index: u16,
    pub rank: AtomicU32,
    /// Calls with lower serials, in groups that began on this communicator, have returned.
    pub returned: AtomicU64,
    functions: [Counts; FUNCTIONS],
    /// For each peer, the sends and the receives.
    peers: Box<[[Tally; 2]]>,
}

impl Entry {
    #[inline(always)]
    pub fn counts(&self, function: Function) -> &Counts {
        &self.functions[function as usize]
    }

    #[inline(always)]
    pub fn with_peer(&self, function: Function, peer: u32) -> &Tally {
        let pair = self.peers.get(peer as usize).filter(|_| function.is_point_to_point());
        pair.map_or(&self.counts(function).kernels, |pair| &pair[usize::from(function == Function::Recv)])
    }

    /// Every total that is not zero, always in the same order.
    pub fn totals(&self, communicator: u32) -> impl Iterator<Item = Total> {
        let total = move |function, peer, copy_engine, tally: &Tally| {
            let (enqueued, bytes) = (tally.enqueued.load(Relaxed), tally.bytes.load(Relaxed));
            Total { communicator, function, peer, copy_engine, enqueued, bytes, ..Total::default() }
        };
        let by_function =
            (0..).map(Function::from_code).zip(&self.functions).flat_map(move |(function, counts)| {
                let kernels = total(function, None, false, &counts.kernels);
                let (called, captured) = (counts.called.load(Relaxed), counts.captured.load(Relaxed));
                [Total { called, captured, ..kernels }, total(function, None, true, &counts.copies)]
            });
        let by_peer = (0..).zip(&self.peers).flat_map(move |(peer, [sends, receives])| {
            [
                total(Function::Send, Some(peer), false, sends),
                total(Function::Recv, Some(peer), false, receives),
            ]
        });
        by_function.chain(by_peer).filter(|total| total.enqueued | total.called | total.captured != 0)
    }

    /// Gives the serial of its context.
    pub fn begin(&self, key: u32, rank: u32) -> u64 {
        let tallies =
            self.functions.iter().flat_map(|it| [&it.kernels, &it.copies]).chain(self.peers.as_flattened());
        let calls = self.functions.iter().flat_map(|it| [&it.called, &it.captured]);
        tallies
            .flat_map(|it| [&it.enqueued, &it.bytes])
            .chain(calls)
            .for_each(|count| count.store(0, Relaxed));
        self.in_use.store(true, Relaxed);
        self.rank.store(rank, Relaxed);
        let low = (key & KEY_MASK).max(1);
        self.key.store(low, Release);
        u64::from(low) << INDEX_BITS | u64::from(self.index)
    }

    pub fn end(&self) {
        self.key.store(0, Release);
    }
}

pub(crate) struct Communicators(Box<[OnceLock<Box<Entry>>]>);

impl Communicators {
    pub fn new() -> Self {
        Self((0..MOST).map(|_| OnceLock::new()).collect())
    }

    #[inline(always)]
    pub fn at(&self, index: u16) -> Option<&Entry> {
        self.0.get(usize::from(index))?.get().map(Box::as_ref)
    }

    /// The entry of a context's serial, while its communicator is open.
    #[inline(always)]
    pub fn get(&self, serial: u64) -> Option<&Entry> {
        let entry = self.at(Self::index_of(serial))?;
        let key = entry.key.load(Acquire);
        (key != 0 && u64::from(key) == serial >> INDEX_BITS).then_some(entry)
    }

    #[inline(always)]
    pub fn index_of(serial: u64) -> u16 {
        (serial % MOST as u64).try_into().unwrap_or(0)
    }

    /// An entry that is not in use, with room for so many peers.
    pub fn spare(&self, ranks: u32) -> Option<&Entry> {
        let peers = ranks.min(MOST_PEERS) as usize;
        let new = |index| {
            let peers = (0..peers.next_power_of_two()).map(|_| Default::default()).collect();
            Box::new(Entry { index, peers, ..Entry::default() })
        };
        let mut entries = (0..).zip(&self.0).map(|(index, place)| &**place.get_or_init(|| new(index)));
        entries.find(|entry| !entry.in_use.load(Acquire) && entry.peers.len() >= peers)
    }
}
