//! Steps that use windows and host RMA, from NCCL 2.29. No kernel is involved.

use std::ffi::c_int;

use anyhow::{Context, Result, ensure};

use super::data::{self, GUARD_BYTES};
use crate::library::{self, Buffer, Handle, SignalWait, UINT8};
use crate::rank::Rank;

const SIZES: [usize; 3] = [1, 4000, LARGEST];
const LARGEST: usize = 1 << 20;
const NO_WINDOWS: &str = "there are no windows: `window` comes first";

pub struct Window {
    buffer: Buffer,
    handle: Handle,
}

impl Window {
    fn open(comm: Handle) -> Result<Self> {
        const SYMMETRIC: c_int = 1;
        let buffer = Buffer::registrable(LARGEST + GUARD_BYTES)?;
        let mut handle = Handle::default();
        library::ncclCommWindowRegister(comm, buffer.address, buffer.bytes, &mut handle, SYMMETRIC)?;
        ensure!(handle != Handle::default(), "NCCL gave no window: it found no usable RMA or GIN plugin");
        Ok(Self { buffer, handle })
    }
}

pub fn open_windows(rank: &mut Rank) -> Result<()> {
    rank.windows = Some([Window::open(rank.comm()?)?, Window::open(rank.comm()?)?]);
    Ok(())
}

pub fn close_windows(rank: &mut Rank) -> Result<()> {
    for window in rank.windows.take().context(NO_WINDOWS)? {
        library::ncclCommWindowDeregister(rank.comm()?, window.handle)?;
        window.buffer.free()?;
    }
    Ok(())
}

/// Puts to the next rank with a signal, and then signals alone.
pub fn put(rank: &mut Rank) -> Result<()> {
    let [mut source, mut destination] = rank.windows.take().context(NO_WINDOWS)?;
    let (comm, next, previous) = (rank.comm()?, rank.next(), rank.previous());
    let await_signal = |rank: &Rank| {
        let wait = SignalWait { signals: 1, peer: previous, index: 0, context: 0 };
        library::ncclWaitSignal(1, &wait, comm, rank.stream).and_then(|()| rank.synchronize())
    };
    for bytes in SIZES {
        let round = rank.next_round();
        data::fill(&mut source.buffer, bytes, |index| data::word(rank.index, round, index))?;
        data::blank(&mut destination.buffer, bytes)?;
        rank.rendezvous.barrier();
        let (from, to) = (source.buffer.address, destination.handle);
        library::ncclPutSignal(from, bytes, UINT8, next, to, 0, 0, 0, 0, comm, rank.stream)?;
        await_signal(rank)?;
        data::check(&mut destination.buffer, bytes, |index| data::word(previous, round, index))?;
        rank.rendezvous.barrier();
    }
    library::ncclSignal(next, 0, 0, 0, comm, rank.stream)?;
    await_signal(rank)?;
    rank.windows = Some([source, destination]);
    Ok(())
}
