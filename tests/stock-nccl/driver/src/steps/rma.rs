//! Steps that use windows and host RMA, from NCCL 2.29. No kernel is involved.

use std::ffi::c_int;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::data::{self, GUARD_BYTES};
use super::setting;
use crate::library::{self, Buffer, Handle, SignalWait, UINT8};
use crate::rank::Rank;

const SIZES: [usize; 3] = [1, 4000, LARGEST];
/// A window holds this many bytes for each rank.
const LARGEST: usize = 1 << 20;
const NO_WINDOWS: &str = "there are no windows: `window` comes first";

pub struct Window {
    pub buffer: Buffer,
    pub handle: Handle,
}

impl Window {
    pub fn open(comm: Handle, bytes: usize) -> Result<Self> {
        const SYMMETRIC: c_int = 1;
        let buffer = Buffer::registrable(bytes + GUARD_BYTES)?;
        let mut handle = Handle::default();
        library::ncclCommWindowRegister(comm, buffer.address, buffer.bytes, &mut handle, SYMMETRIC)?;
        ensure!(handle != Handle::default(), "NCCL gave no window: it found no usable RMA or GIN plugin");
        Ok(Self { buffer, handle })
    }

    pub fn close(self, comm: Handle) -> Result<()> {
        library::ncclCommWindowDeregister(comm, self.handle)?;
        self.buffer.free()
    }
}

pub fn open_windows(rank: &mut Rank) -> Result<()> {
    let (comm, bytes) = (rank.comm()?, LARGEST * usize::try_from(rank.ranks)?);
    rank.windows = Some([Window::open(comm, bytes)?, Window::open(comm, bytes)?]);
    Ok(())
}

pub fn close_windows(rank: &mut Rank) -> Result<()> {
    let comm = rank.comm()?;
    rank.windows.take().context(NO_WINDOWS)?.into_iter().try_for_each(|window| window.close(comm))
}

pub fn put_to_next(rank: &Rank, from: Handle, bytes: usize, window: Handle, offset: usize) -> Result<()> {
    library::ncclPutSignal(
        from,
        bytes,
        UINT8,
        rank.next(),
        window,
        offset,
        0,
        0,
        0,
        rank.comm()?,
        rank.stream,
    )
}

fn expect_signals(rank: &Rank, signals: usize) -> Result<()> {
    let wait = SignalWait { signals: signals.try_into()?, peer: rank.previous(), index: 0, context: 0 };
    library::ncclWaitSignal(1, &wait, rank.comm()?, rank.stream)
}

pub fn await_signals(rank: &Rank, signals: usize) -> Result<()> {
    expect_signals(rank, signals).and_then(|()| rank.synchronize())
}

/// Sends a signal alone, and fails if the wait for it ends before it is sent.
///
/// NCCL hides a signal's total, but a signal that was ever applied twice leaves the total one ahead.
pub fn require_exact_count(rank: &Rank) -> Result<()> {
    let comm = rank.comm()?;
    // One rank at a time, since NCCL keeps a rank's own signal behind its wait.
    for waiter in 0..rank.ranks {
        if waiter == rank.index {
            expect_signals(rank, 1)?;
            std::thread::sleep(Duration::from_millis(30));
            let early = library::cudaStreamQuery(rank.stream).is_ok();
            ensure!(!early, "more signals arrived than rank {} sent", rank.previous());
        }
        rank.rendezvous.barrier();
        if waiter == rank.next() {
            library::ncclSignal(waiter, 0, 0, 0, comm, rank.stream)?;
        }
        rank.synchronize()?;
        rank.rendezvous.barrier();
    }
    Ok(())
}

/// Fills `sent` bytes of the source, has `transfer` move them, and checks `received` bytes of the destination.
///
/// `origin` gives the rank and the place that a word of the destination comes from.
fn checked(
    rank: &mut Rank,
    (sent, received): (usize, usize),
    transfer: impl FnOnce(&Rank, &Window, &Window) -> Result<()>,
    origin: impl Fn(u32) -> (c_int, u32),
) -> Result<()> {
    let [mut source, mut destination] = rank.windows.take().context(NO_WINDOWS)?;
    let round = rank.next_round();
    data::fill(&mut source.buffer, sent, |index| data::word(rank.index, round, index))?;
    data::blank(&mut destination.buffer, received)?;
    rank.rendezvous.barrier();
    transfer(rank, &source, &destination)?;
    data::check(&mut destination.buffer, received, |index| {
        let (sender, place) = origin(index);
        data::word(sender, round, place)
    })?;
    rank.rendezvous.barrier();
    rank.windows = Some([source, destination]);
    Ok(())
}

/// Puts to the next rank with a signal, and then signals alone.
pub fn put(rank: &mut Rank) -> Result<()> {
    let previous = rank.previous();
    for bytes in SIZES {
        let transfer = |rank: &Rank, source: &Window, destination: &Window| {
            put_to_next(rank, source.buffer.address, bytes, destination.handle, 0)?;
            await_signals(rank, 1)
        };
        checked(rank, (bytes, bytes), transfer, |index| (previous, index))?;
    }
    require_exact_count(rank)
}

/// Each put has its own place, so a lost one shows. A few go singly, then one group overfills NCCL's queue, and the rest
/// go in groups that fit it. The first two kinds are slow, since NCCL waits for each put before it starts the next.
pub fn put_storm(rank: &mut Rank) -> Result<()> {
    const BYTES: usize = 32;
    const OVERFULL: usize = 500;
    const GROUP: usize = 250;
    let (puts, previous): (usize, _) = (setting("SIM_PUTS")?.unwrap_or(20_000), rank.previous());
    ensure!(puts * BYTES <= LARGEST, "SIM_PUTS is at most {}", LARGEST / BYTES);
    let transfer = |rank: &Rank, source: &Window, destination: &Window| {
        let put = |number: usize| {
            let offset = number * BYTES;
            put_to_next(rank, source.buffer.address.plus(offset), BYTES, destination.handle, offset)
        };
        let mut numbers = 0..puts;
        numbers.by_ref().take(puts / 40).try_for_each(put)?;
        for size in [OVERFULL].into_iter().chain(std::iter::repeat(GROUP)) {
            if numbers.is_empty() {
                break;
            }
            rank.synchronize()?;
            library::ncclGroupStart()?;
            numbers.by_ref().take(size).try_for_each(put)?;
            library::ncclGroupEnd()?;
        }
        await_signals(rank, puts)
    };
    checked(rank, (puts * BYTES, puts * BYTES), transfer, |index| (previous, index))?;
    require_exact_count(rank)
}

/// For a transport that was made to fail. It only reports, since NCCL 2.30 turns host RMA's errors into a hang.
pub fn put_error(rank: &mut Rank) -> Result<()> {
    let [source, destination] = rank.windows.as_ref().context(NO_WINDOWS)?;
    put_to_next(rank, source.buffer.address, LARGEST, destination.handle, 0)?;
    let error = rank.await_error(Duration::from_millis(setting("SIM_WAIT_MS")?.unwrap_or(2000)))?;
    let state = if library::cudaStreamQuery(rank.stream).is_ok() { "done" } else { "stuck" };
    println!("put-error: the put is {state}, with async error {error}");
    Ok(())
}

type Collective = fn(Handle, Handle, usize, c_int, Handle, Handle) -> Result<()>;

/// With `NCCL_CTA_POLICY=2` these use no kernel: copy engines within a node, and RMA between nodes.
fn zero_sm(rank: &mut Rank, collective: Collective, shares_sent: c_int, own_share: c_int) -> Result<()> {
    for share in [4096, LARGEST] {
        let words = u32::try_from(share / 4)?;
        let sizes = (share * usize::try_from(shares_sent)?, share * usize::try_from(rank.ranks)?);
        let transfer = |rank: &Rank, source: &Window, destination: &Window| {
            let (from, to) = (source.buffer.address, destination.buffer.address);
            collective(from, to, share, UINT8, rank.comm()?, rank.stream)?;
            rank.synchronize()
        };
        let first = own_share.cast_unsigned() * words;
        checked(rank, sizes, transfer, |index| ((index / words).cast_signed(), first + index % words))?;
    }
    Ok(())
}

pub fn all_gather(rank: &mut Rank) -> Result<()> {
    zero_sm(rank, library::ncclAllGather, 1, 0)
}

pub fn all_to_all(rank: &mut Rank) -> Result<()> {
    zero_sm(rank, library::ncclAlltoAll, rank.ranks, rank.index)
}
