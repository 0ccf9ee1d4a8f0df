//! The ring all-reduce of floats. Chunks and slices must be cut exactly as the proxy thread expects.

use super::Channel;
use super::object::{Object, Pointer};
use super::pipe::{Aborted, Direction, PEER_READS, Pace, Pipe, Route, SIMPLE, STEPS};
use crate::record;

const PACE: Pace = Pace { connection: 0, steps_per_slice: 2, steps_per_chunk: 4 };
const FLOAT: usize = size_of::<f32>();
/// The unit of a chunk's size.
const GRAIN: usize = 512;

pub fn play(channel: Channel, work: Object) {
    // An aborted kernel just ends.
    let _ = Ring::open(channel, work).and_then(|ring| ring.reduce(channel, work));
}

struct Ring {
    from_previous: Pipe,
    to_next: Pipe,
    input: Pointer,
    output: Pointer,
    /// The next rank's output, on [`Route::Peer`].
    next_output: Option<Pointer>,
    ranks: usize,
}

impl Ring {
    fn open(channel: Channel, work: Object) -> Result<Self, Aborted> {
        let previous = channel.state.get("ring.prev");
        let [from_previous, to_next] =
            [(previous, Direction::Recv), (channel.state.get("ring.next"), Direction::Send)].map(
                |(peer, way)| {
                    let mut pipe = Pipe::open(channel, peer, way, &PACE);
                    pipe.choose_route(work.is_set("netRegUsed"), work.is_set("regUsed"));
                    if pipe.route == Route::Nic {
                        record("route:nic-allreduce");
                    }
                    pipe
                },
            );
        if from_previous.route == Route::Peer {
            assert!(work.get("direct") & PEER_READS == 0, "reading a peer's registered buffer is not played");
            let local_rank = channel.comm.pointer("rankToLocalRank").read::<u32>(previous);
            let base = work.pointer("recvbuffRmtAddrs").read::<Pointer>(local_rank as usize);
            from_previous.offer(base.plus(work.get("recvbuffOffset")))?;
        }
        let next_output = (to_next.route == Route::Peer).then(|| to_next.accept()).transpose()?;
        let (input, output) = (work.pointer("sendbuff"), work.pointer("recvbuff"));
        Ok(Self { from_previous, to_next, input, output, next_output, ranks: channel.comm.get("nRanks") })
    }

    /// This channel's share of the buffer. All lengths are in bytes.
    fn reduce(mut self, channel: Channel, work: Object) -> Result<(), Aborted> {
        let (start, bytes, mut chunk) = share(channel.id, work);
        let (ranks, place) = (self.ranks, channel.state.get("ring.index"));
        let ring_bytes = channel.comm.at("buffSizes").read::<u32>(SIMPLE) as usize;
        let least_slice = ring_bytes / STEPS * PACE.steps_per_slice / 32;
        for done in (0..bytes).step_by(ranks * chunk) {
            chunk = chunk.min((bytes - done).div_ceil(ranks).next_multiple_of(16));
            for hop in 0..2 * ranks - 1 {
                let offset = done + (place + 2 * ranks - 1 - hop) % ranks * chunk;
                let length = chunk.min(bytes.saturating_sub(offset));
                let slice = least_slice.max(length.next_multiple_of(32 * FLOAT) / 2).min(length);
                self.pass(hop, start + offset, slice)?;
                self.pass(hop, start + offset + slice, length - slice)?;
            }
        }
        self.from_previous.close()?;
        self.to_next.close()
    }

    /// Moves one slice. The first `ranks` hops add our input, and the last `ranks` hold the whole sum.
    fn pass(&mut self, hop: usize, offset: usize, bytes: usize) -> Result<(), Aborted> {
        let (input, output) = (self.input.plus(offset), self.output.plus(offset));
        let received = (hop > 0).then(|| self.from_previous.acquire(0)).transpose()?;
        let to_send = (hop < 2 * self.ranks - 2).then(|| self.to_next.acquire(bytes)).transpose()?;
        let partial =
            received.map(|slot| if self.from_previous.route == Route::Slots { slot } else { output });
        let onward = to_send.map(|slot| match self.to_next.route {
            Route::Slots => slot,
            Route::Peer => self.next_output.expect("accepted on opening").plus(offset),
            Route::Nic if hop == 0 => input,
            Route::Nic => output,
        });
        let result = onward.filter(|_| hop + 1 < self.ranks).unwrap_or(output);
        match partial {
            None => result.copy_from(input, bytes),
            Some(partial) if hop < self.ranks => add(result, partial, input, bytes),
            Some(partial) => result.copy_from(partial, bytes),
        }
        if let Some(onward) = onward {
            onward.copy_from(result, bytes);
        }
        for (pipe, slot) in [(&mut self.from_previous, received), (&mut self.to_next, to_send)] {
            if let Some(slot) = slot {
                pipe.release(slot, bytes);
            }
        }
        Ok(())
    }
}

/// Where a channel's share starts, its length, and its chunk size.
fn share(channel: usize, work: Object) -> (usize, usize, usize) {
    let first = work.get("channelLo");
    let (which, start) = match channel - first {
        0 => ("Lo", 0),
        after => {
            let which = if channel == work.get("channelHi") { "Hi" } else { "Mid" };
            (which, work.get("cbd.countLo") + (after - 1) * work.get("cbd.countMid"))
        }
    };
    let (count, grains) =
        (work.get(&format!("cbd.count{which}")), work.get(&format!("cbd.chunkGrains{which}")));
    (start * FLOAT, count * FLOAT, grains * GRAIN)
}

/// `sum` may be either of the others.
fn add(sum: Pointer, left: Pointer, right: Pointer, bytes: usize) {
    let (sum, left, right) = (sum.host::<f32>(), left.host::<f32>(), right.host::<f32>());
    for index in 0..bytes / FLOAT {
        // SAFETY: NCCL keeps the three buffers while the kernel runs, and it is this thread's turn at them.
        unsafe { sum.add(index).write(left.add(index).read() + right.add(index).read()) }
    }
}
