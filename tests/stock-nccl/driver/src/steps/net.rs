//! Steps whose data goes through the net plugin.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::data::{self, GUARD_BYTES};
use super::setting;
use crate::library::{self, Buffer, FLOAT32, Handle, SUM, UINT8};
use crate::rank::Rank;

/// In bytes. They cover one channel and many, ragged ends, and more than NCCL's ring of slots holds.
/// An all-reduce rounds them up to whole floats.
const SIZES: [usize; 6] = [1, 0, 127, 4000, 400_013, LARGEST];
const LARGEST: usize = 12 << 20;

type Operation = fn(&mut Rank, &mut [Buffer; 2], usize) -> Result<()>;

pub fn over_all_sizes(rank: &mut Rank, operation: Operation, registered: bool) -> Result<()> {
    let allocate = if registered { Buffer::registrable } else { Buffer::plain };
    let mut buffers = [allocate(LARGEST)?, allocate(LARGEST + GUARD_BYTES)?];
    let mut registrations = Vec::new();
    if registered {
        for buffer in &buffers {
            let mut registration = Handle::default();
            library::ncclCommRegister(rank.comm()?, buffer.address, buffer.bytes, &mut registration)?;
            registrations.push(registration);
        }
    }
    for bytes in SIZES {
        operation(rank, &mut buffers, bytes)?;
    }
    for registration in registrations {
        library::ncclCommDeregister(rank.comm()?, registration)?;
    }
    buffers.into_iter().try_for_each(Buffer::free)
}

/// Sends to the next rank while receiving from the previous one.
pub fn exchange(rank: &mut Rank, [input, output]: &mut [Buffer; 2], bytes: usize) -> Result<()> {
    let (round, previous) = (rank.next_round(), rank.previous());
    data::fill(input, bytes, |index| data::word(rank.index, round, index))?;
    data::blank(output, bytes)?;
    library::ncclGroupStart()?;
    library::ncclSend(input.address, bytes, UINT8, rank.next(), rank.comm()?, rank.stream)?;
    library::ncclRecv(output.address, bytes, UINT8, previous, rank.comm()?, rank.stream)?;
    library::ncclGroupEnd()?;
    rank.synchronize()?;
    data::check(output, bytes, |index| data::word(previous, round, index))
}

pub fn all_reduce(rank: &mut Rank, buffers: &mut [Buffer; 2], bytes: usize) -> Result<()> {
    repeat_all_reduce(rank, buffers, bytes, 1).map(drop)
}

/// Gives the time for all but the first, which waits for the other ranks. The last one is checked.
fn repeat_all_reduce(
    rank: &mut Rank,
    [input, output]: &mut [Buffer; 2],
    bytes: usize,
    repeats: u32,
) -> Result<Duration> {
    let (round, bytes) = (rank.next_round(), bytes.next_multiple_of(4));
    data::fill(input, bytes, |index| data::addend(rank.index + 1, round, index))?;
    data::blank(output, bytes)?;
    let (from, to) = (input.address, output.address);
    let run = |count: u32| {
        let start = Instant::now();
        for _ in 0..count {
            library::ncclAllReduce(from, to, bytes / 4, FLOAT32, SUM, rank.comm()?, rank.stream)?;
        }
        rank.synchronize().map(|()| start.elapsed())
    };
    let mut time = run(1)?;
    if repeats > 1 {
        time = run(repeats - 1)?;
    }
    let all_weights = rank.ranks * (rank.ranks + 1) / 2;
    data::check(output, bytes, |index| data::addend(all_weights, round, index)).map(|()| time)
}

/// Prints the mean time of all-reduces that are queued back to back, for three sizes. `SIM_ITERS` lengthens it.
pub fn time_all_reduce(rank: &mut Rank) -> Result<()> {
    for (bytes, count) in [(1 << 10, 200), (256 << 10, 40), (16 << 20, 3)] {
        let count = count * setting("SIM_ITERS")?.unwrap_or(1_u32);
        let mut buffers = [Buffer::plain(bytes + GUARD_BYTES)?, Buffer::plain(bytes + GUARD_BYTES)?];
        let time = repeat_all_reduce(rank, &mut buffers, bytes, count + 1)? / count;
        println!("all-reduce of {bytes}: us={:.1}", time.as_secs_f64() * 1e6);
        buffers.into_iter().try_for_each(Buffer::free)?;
    }
    Ok(())
}

/// `SIM_ITERS` all-reduces of `SIM_COUNT` floats. A rank with `SIM_LATE_MS` enters each one late, and a
/// rank with `SIM_SKIP_AT` never enters the one of that number, counted from 0.
pub fn loop_all_reduce(rank: &mut Rank) -> Result<()> {
    let bytes = 4 * setting("SIM_COUNT")?.unwrap_or(65536);
    let lateness = Duration::from_millis(setting("SIM_LATE_MS")?.unwrap_or(0));
    let skipped = setting("SIM_SKIP_AT")?;
    let mut buffers = [Buffer::plain(bytes + GUARD_BYTES)?, Buffer::plain(bytes + GUARD_BYTES)?];
    for iteration in 0..setting("SIM_ITERS")?.unwrap_or(100_u32) {
        if skipped == Some(iteration) {
            println!("not entering all-reduce {iteration}");
            std::thread::sleep(Duration::MAX);
        }
        std::thread::sleep(lateness);
        all_reduce(rank, &mut buffers, bytes)?;
    }
    buffers.into_iter().try_for_each(Buffer::free)
}

/// Leaves a receive waiting that nobody will match, for `abort` to end. It follows `sendrecv`, which connects.
pub fn stall_receive(rank: &mut Rank) -> Result<()> {
    let buffer = Buffer::plain(LARGEST)?;
    library::ncclRecv(buffer.address, buffer.bytes, UINT8, rank.previous(), rank.comm()?, rank.stream)?;
    std::thread::sleep(Duration::from_millis(200));
    ensure!(library::cudaStreamQuery(rank.stream).is_err(), "a receive ended although nothing was sent");
    Ok(())
}
