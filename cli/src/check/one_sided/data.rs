//! Puts, gets and signals. Each window's first half is a source, and its second a target.

use anyhow::{Context, Result};

use super::ranks::{Operation, RANKS, Ranks, Signal, WINDOW_BYTES};
use crate::check::case::skip;
use crate::check::subject::Subject;

const TARGET: usize = WINDOW_BYTES / 2;
const SIZES: [usize; 6] = [1, 8, 129, 4097, 65_536, (1 << 20) + 3];
/// Bytes after a target that must not change.
const GUARD: usize = 64;
const ORDER_ROUNDS: u64 = 24;

fn increment(strong: bool) -> Option<Signal> {
    Some(Signal { index: 0, add: None, strong })
}

/// Puts of each size from rank 0 to every rank, which a signal announces.
fn put_sizes(ranks: &mut Ranks) -> Result<()> {
    for peer in 0..RANKS {
        for (total, len) in (1..).zip(SIZES) {
            let (seed, to) = (total << 8 | peer as u64, TARGET + len % 8);
            ranks.memory(0).fill(0, len, seed)?;
            ranks.memory(peer).fill(to + len, GUARD, !seed)?;
            ranks.put(0, Operation { peer, from: 0, to, len, signal: increment(false) })?;
            ranks.finish()?;
            ranks.memory(0).fill(0, len, 0)?;
            ranks.await_signal(peer, 0, total)?;
            let place = || format!("a put of {len} bytes from rank 0 to rank {peer}");
            ranks.memory(peer).check(to, len, seed).with_context(place)?;
            ranks
                .memory(peer)
                .check(to + len, GUARD, !seed)
                .context("it wrote past its end")
                .with_context(place)?;
        }
    }
    Ok(())
}

fn get_sizes(ranks: &mut Ranks) -> Result<()> {
    for peer in 0..RANKS {
        for len in SIZES {
            let seed = (len * RANKS + peer) as u64;
            ranks.memory(peer).fill(0, len, seed)?;
            ranks.drivers[0]
                .get(&ranks.members[0].window, Operation { peer, from: 0, to: TARGET, len, signal: None })?;
            ranks.finish()?;
            ranks.drivers[0].flush()?;
            ranks.finish()?;
            let arrived = ranks.memory(0).check(TARGET, len, seed);
            arrived.with_context(|| format!("a get of {len} bytes by rank 0 from rank {peer}"))?;
        }
    }
    Ok(())
}

pub fn put(subject: &Subject) -> Result<()> {
    put_sizes(&mut Ranks::new(subject, None)?)
}

pub fn get(subject: &Subject) -> Result<()> {
    get_sizes(&mut Ranks::new(subject, None)?)
}

pub fn device_memory(subject: &Subject) -> Result<()> {
    let mut ranks = Ranks::new(subject, Some(subject.cuda()?))?;
    put_sizes(&mut ranks).and_then(|()| get_sizes(&mut ranks))
}

pub fn signal_total(subject: &Subject) -> Result<()> {
    const ADDS: [Option<u64>; 4] = [None, Some(5), None, Some(0x1_0002_0003)];
    let mut ranks = Ranks::new(subject, None)?;
    let mut total = 0;
    for round in 0..20 {
        for (add, rank) in ADDS
            .into_iter()
            .take(ranks.drivers[0].depth())
            .flat_map(|add| (0..RANKS).map(move |rank| (add, rank)))
        {
            let signal = Signal { index: 2, add, strong: ranks.has_strong_signals && round % 2 == 0 };
            ranks.put(rank, Operation { peer: 1, signal: Some(signal), ..Operation::default() })?;
            total += add.unwrap_or(1);
        }
        ranks.finish()?;
        ranks.await_signal(1, 2, total)?;
    }
    [1, 3]
        .into_iter()
        .try_for_each(|beside| ranks.await_signal(1, beside, 0).context("beside the one that was meant"))
}

/// Rounds in which `post` sends what is in rank 0's source to rank 1, and the last bytes are checked first.
fn race(ranks: &mut Ranks, len: usize, post: impl Fn(&mut Ranks) -> Result<()>) -> Result<()> {
    const TAIL: usize = 64;
    for round in 1..=ORDER_ROUNDS {
        ranks.memory(0).fill(0, len - TAIL, round)?;
        ranks.memory(0).fill(len - TAIL, TAIL, !round)?;
        post(ranks)?;
        ranks.await_signal(1, 0, round)?;
        let target = ranks.memory(1);
        let arrived = target
            .check(TARGET + len - TAIL, TAIL, !round)
            .and_then(|()| target.check(TARGET, len - TAIL, round));
        arrived
            .with_context(|| format!("in round {round} the signal showed, and the bytes were not there"))?;
        ranks.finish()?;
    }
    Ok(())
}

pub fn signal_order(subject: &Subject) -> Result<()> {
    const LEN: usize = 512 << 10;
    let put = Operation { peer: 1, from: 0, to: TARGET, len: LEN, signal: increment(false) };
    race(&mut Ranks::new(subject, None)?, LEN, |ranks| ranks.put(0, put))
}

pub fn strong_signal_order(subject: &Subject) -> Result<()> {
    const PIECE: usize = 128 << 10;
    let mut ranks = Ranks::new(subject, None)?;
    if !ranks.has_strong_signals {
        return Err(skip("it reports no strong signals"));
    }
    let pieces = (ranks.drivers[0].depth() - 1).clamp(1, 4);
    race(&mut ranks, pieces * PIECE, |ranks| {
        for from in (0..pieces).map(|piece| piece * PIECE) {
            ranks.put(0, Operation { peer: 1, from, to: TARGET + from, len: PIECE, signal: None })?;
        }
        ranks.put(0, Operation { peer: 1, signal: increment(true), ..Operation::default() })
    })
}

pub fn request_limit(subject: &Subject) -> Result<()> {
    let mut ranks = Ranks::new(subject, None)?;
    let depth = ranks.drivers[0].depth().min(TARGET / 8);
    for round in 1..=3 {
        ranks.memory(0).fill(0, depth * 8, round)?;
        for (index, peer) in (0..depth).flat_map(|index| (1..RANKS).map(move |peer| (index, peer))) {
            let put =
                Operation { peer, from: index * 8, to: TARGET + index * 8, len: 8, signal: increment(false) };
            ranks.put(0, put).with_context(|| format!("with {index} in flight to rank {peer}"))?;
        }
        ranks.finish()?;
        for peer in 1..RANKS {
            ranks.await_signal(peer, 0, round * depth as u64)?;
            ranks.memory(peer).check(TARGET, depth * 8, round)?;
        }
    }
    Ok(())
}
