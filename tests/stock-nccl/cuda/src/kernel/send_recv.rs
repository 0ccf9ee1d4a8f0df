//! Sends and receives.

use super::Channel;
use super::object::Object;
use super::pipe::{Aborted, Direction, Pace, Pipe, Route};
use crate::record;

const PACE: Pace = Pace { connection: 1, steps_per_slice: 1, steps_per_chunk: 1 };
/// `NCCL_MAX_NET_SIZE`.
const LARGEST_MESSAGE: usize = 1 << 30;

/// Every send and receive of a batch runs at once, as on a GPU, since each may wait for another.
pub fn play(channel: Channel, works: &[Object]) {
    std::thread::scope(|scope| {
        for &work in works {
            for (direction, channels) in
                [(Direction::Send, "nSendChannels"), (Direction::Recv, "nRecvChannels")]
            {
                let part = channel.id.wrapping_sub(work.get("channelBase")) & (work.get("nP2pChannels") - 1);
                let parts = work.get(channels);
                if part < parts {
                    scope.spawn(move || transfer(channel, work, direction, part, parts));
                }
            }
        }
    });
}

/// This channel's part of one send or one receive.
fn transfer(
    channel: Channel,
    work: Object,
    direction: Direction,
    part: usize,
    parts: usize,
) -> Result<(), Aborted> {
    let sending = direction == Direction::Send;
    let member = |name| format!("{}{name}", if sending { "send" } else { "recv" });
    let total = work.get(&member("Bytes"));
    let each = total.div_ceil(parts).next_multiple_of(4096);
    let start = total.min(part * each);
    let bytes = each.min(total - start);
    let user = work.pointer(&member("Addr")).plus(start);
    if work.get("sendRank") == channel.comm.get("rank") {
        if sending {
            work.pointer("recvAddr").plus(start).copy_from(user, bytes);
        }
        return Ok(());
    }
    assert!(!work.is_set(&member("ProtoLL")), "LL is not played: set NCCL_P2P_LL_THRESHOLD=-1");

    let registered = work.is_set(&member("NetReg"));
    let chunk = if registered { LARGEST_MESSAGE } else { decode(work.get(&member("ChunkSize_u32fp8"))) };
    let mut pipe = Pipe::open(channel, work.get(&member("Rank")), direction, &PACE);
    pipe.choose_route(registered, work.is_set(&member("IpcReg")));
    let mut peer_buffer = None;
    match (pipe.route, direction) {
        (Route::Peer, Direction::Send) => peer_buffer = Some(pipe.accept()?),
        (Route::Peer, Direction::Recv) => pipe.offer(user)?,
        (Route::Nic, _) => record("route:nic-sendrecv"),
        (Route::Slots, _) => {}
    }
    // An empty transfer still takes one step.
    for offset in (0..bytes.max(1)).step_by(chunk) {
        let length = chunk.min(bytes - offset);
        let slot = pipe.acquire(length)?;
        match (pipe.route, peer_buffer) {
            (Route::Slots, _) if sending => slot.copy_from(user.plus(offset), length),
            (Route::Slots, _) => user.plus(offset).copy_from(slot, length),
            (_, Some(peer)) => peer.plus(offset).copy_from(user.plus(offset), length),
            (_, None) => {}
        }
        pipe.release(slot, length);
    }
    pipe.close()
}

/// A size held in five bits of exponent and three of mantissa.
fn decode(size: usize) -> usize {
    match size / 8 {
        0 => size,
        exponent => (8 + size % 8) << (exponent - 1),
    }
}
