//! Long streams of checked traffic, during which a test breaks something.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::data::{self, BLANK};
use super::rma::{self, Window};
use super::setting;
use crate::rank::Rank;

/// Runs `round` `SIM_ITERS` times, or until the file `SIM_UNTIL` exists, and reports the longest that one took.
///
/// No rank may get more rounds ahead of another than there are ranks.
pub fn repeat(rank: &Rank, name: &str, mut round: impl FnMut(u32) -> Result<()>) -> Result<()> {
    let until: Option<PathBuf> = setting("SIM_UNTIL")?;
    let most = setting("SIM_ITERS")?.unwrap_or(if until.is_some() { u32::MAX } else { 100 });
    let last = rank.rendezvous.shared_count();
    last.store(most, Ordering::Release);
    rank.rendezvous.barrier();
    let (mut done, mut longest) = (0, Duration::ZERO);
    while done < last.load(Ordering::Acquire) {
        let start = Instant::now();
        round(done).with_context(|| format!("in round {done}"))?;
        match done {
            // The first round also connects.
            0 => println!("{name}: running"),
            _ => longest = longest.max(start.elapsed()),
        }
        done += 1;
        if rank.index == 0 && until.as_ref().is_some_and(|file| file.exists()) {
            last.fetch_min(done + rank.ranks.cast_unsigned() + 2, Ordering::AcqRel);
        }
    }
    println!("{name}: rounds={done} longest_pause_ms={:.1}", longest.as_secs_f64() * 1e3);
    Ok(())
}

/// Signalled puts of `SIM_COUNT` words around the ring. The target wipes each as soon as it has checked it, and
/// looks again some rounds later, so a put that is sent again after its signal shows.
pub fn loop_put(rank: &mut Rank) -> Result<()> {
    let words: usize = setting("SIM_COUNT")?.unwrap_or(16_384);
    let (comm, lag) = (rank.comm()?, usize::try_from(rank.ranks)?);
    // The sender is less than `lag` rounds ahead, so it cannot have reached the slot of `lag` rounds ago.
    let slots = 2 * lag + 1;
    let (mut source, mut destination) =
        (Window::open(comm, 4 * words)?, Window::open(comm, 4 * words * slots)?);
    data::blank(&mut destination.buffer, 4 * words * slots)?;
    let slot = |round: usize| round % slots * words..(round % slots + 1) * words;
    let still_wiped =
        |words: &[u32]| data::check_words(words, |_| BLANK).context("a put landed after its signal");
    let salt = rank.next_round().reverse_bits();
    repeat(rank, "loop-put", |round| {
        let place = slot(round as usize);
        data::fill(&mut source.buffer, 4 * words, |index| data::word(rank.index, salt ^ round, index))?;
        rma::put_to_next(rank, source.buffer.address, 4 * words, destination.handle, 4 * place.start)?;
        rma::await_signals(rank, 1)?;
        let landed = destination.buffer.words()?;
        data::check_words(&landed[place.clone()], |index| data::word(rank.previous(), salt ^ round, index))?;
        landed[place].fill(BLANK);
        still_wiped(&landed[slot(round as usize + slots - lag)])
    })?;
    rma::require_exact_count(rank)?;
    still_wiped(destination.buffer.words()?)?;
    source.close(comm).and_then(|()| destination.close(comm))
}
