//! What barriers and signals promise about earlier operations, with enough data to be spread over several paths.

use std::ffi::c_int;

use anyhow::{Context, Result, ensure};

use super::device::{ALL, GET_FENCE, NO_FENCE, PUT_FENCE, Place, Signal};
use super::{Gin, part};
use crate::rank::Rank;
use crate::steps::{drill, setting};

const PIECES: usize = 8;

/// `SIM_COUNT` words, as bytes.
pub(super) fn size() -> Result<usize> {
    Ok(4 * setting("SIM_COUNT")?.unwrap_or(131_072))
}

/// A barrier of each fence level, on one context and on all, after puts to and gets from every rank.
pub fn barriers(rank: &mut Rank) -> Result<()> {
    let (share, ranks) = (size()?, usize::try_from(rank.ranks)?);
    Gin::with(rank, 2 * ranks * share, |gin, rank| {
        nobody_leaves_a_barrier_early(gin, rank)?;
        if gin.facts.has_fences == 0 {
            println!("gin-barriers: this release has no fences");
            return Ok(());
        }
        every_fence(gin, share)
    })
}

/// It needs windows of two shares for each rank.
pub(super) fn every_fence(gin: &mut Gin, share: usize) -> Result<()> {
    for scope in [gin.facts.contexts - 1, ALL] {
        for fence in [PUT_FENCE, GET_FENCE, PUT_FENCE | GET_FENCE] {
            fenced(gin, share, scope, fence)
                .with_context(|| format!("after fence {fence} on context {scope}"))?;
        }
    }
    Ok(())
}

/// Each rank in turn comes late. The others may not leave before it has said that it is coming.
fn nobody_leaves_a_barrier_early(gin: &Gin, rank: &Rank) -> Result<()> {
    use std::sync::atomic::Ordering::SeqCst;
    let latecomers = rank.rendezvous.shared_count();
    latecomers.store(0, SeqCst);
    rank.rendezvous.barrier();
    for late in 0..gin.ranks {
        if late == gin.index {
            std::thread::sleep(std::time::Duration::from_millis(20));
            latecomers.fetch_add(1, SeqCst);
        }
        gin.barrier(0, NO_FENCE)?;
        ensure!(latecomers.load(SeqCst) > late.cast_unsigned(), "a barrier ended before rank {late} came");
    }
    Ok(())
}

/// Rank `r` puts part `r` to every rank, and part `ranks + r` is fetched from it.
fn fenced(gin: &mut Gin, share: usize, scope: c_int, fence: u32) -> Result<()> {
    let ranks = gin.ranks;
    let part_of = |number: c_int| part(number.cast_unsigned() as usize, share);
    gin.start_round(part_of(2 * ranks).start, |_| Ok(()))?;
    for peer in 0..ranks {
        let context = if scope == ALL { (peer + 1) % gin.facts.contexts } else { scope };
        if fence & PUT_FENCE != 0 {
            gin.put_in_pieces(context, peer, part_of(gin.index), PIECES)?;
        }
        if fence & GET_FENCE != 0 {
            gin.get(context, peer, part_of(ranks + peer))?;
        }
    }
    gin.barrier(scope, fence)?;
    // Backwards, so that what came last has had the least time.
    for peer in (0..ranks).rev() {
        for (needed, number) in [(GET_FENCE, ranks + peer), (PUT_FENCE, peer)] {
            if fence & needed != 0 {
                gin.check(part_of(number), peer)
            } else {
                gin.check_blank(part_of(number))
            }?;
        }
    }
    Ok(())
}

/// In each round, puts are followed by a small one with a weak signal, and then the same with a strong signal.
/// It counts the signals that came before the earlier puts, and fails if a strong one did.
pub fn overtake(rank: &mut Rank) -> Result<()> {
    const DRAINED: usize = 2;
    let bytes = size()?;
    let own = bytes..bytes + 64;
    Gin::with(rank, own.end, |gin, rank| {
        let mut overtook = [0; 2];
        drill::repeat(rank, "gin-overtake", |round| {
            for (index, count) in overtook.iter_mut().enumerate() {
                gin.start_round(own.end, |_| Ok(()))?;
                gin.put_in_pieces(0, gin.next, 0..bytes, PIECES)?;
                gin.put(0, gin.next, own.clone(), Signal::increment(index, index == 1))?;
                gin.await_exactly(0, Place::indexed(index), u64::from(round) + 1)?;
                let last_words = (1..=PIECES).rev().map(|piece| bytes / PIECES * piece / 4 * 4);
                let missing = last_words
                    .filter(|&end| end > 0)
                    .any(|end| gin.check(end - 4..end, gin.previous).is_err());
                *count += u32::from(missing || gin.check(0..bytes, gin.previous).is_err());
                gin.check(own.clone(), gin.previous)?;
                gin.signal(0, gin.next, Signal::increment(DRAINED, true))?;
                gin.await_exactly(0, Place::indexed(DRAINED), 2 * u64::from(round) + index as u64 + 1)?;
                gin.check(0..bytes, gin.previous)?;
            }
            Ok(())
        })?;
        let [weak, strong] = overtook;
        println!("gin-overtake: weak={weak} strong={strong}");
        ensure!(strong == 0, "a strong signal overtook an earlier put");
        Ok(())
    })
}
