//! Traffic for a test to break, and operations that are wrong in themselves.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::device::{self, NO_COUNTER, Place, Signal};
use super::{ANY_DEPTH, BLANK, COUNTERS, Gin, SIGNALS, part};
use crate::rank::Rank;
use crate::steps::data::GUARD_BYTES;
use crate::steps::{drill, setting};

/// As `loop-put`, over all contexts. A round is plain puts and a strong signal alone, and a put with a weak one.
pub fn stream(rank: &mut Rank) -> Result<()> {
    let half = 4 * setting("SIM_COUNT")?.unwrap_or(16_384_usize).div_ceil(2);
    let lag = usize::try_from(rank.ranks)?;
    let slots = 2 * lag + 1;
    Gin::with(rank, 2 * half * slots, |gin, rank| {
        gin.start_round(2 * half * slots, |_| Ok(()))?;
        // By context, and then by signal.
        let mut totals = vec![vec![0; 2 * slots]; gin.contexts().len()];
        drill::repeat(rank, "gin-loop", |round| {
            let (context, slot) = (round as usize % totals.len(), round as usize % slots);
            let (totals, context) = (&mut totals[context], context.try_into()?);
            let (strong, weak) = (2 * slot, 2 * slot + 1);
            gin.refill(part(slot, 2 * half))?;
            gin.put_in_pieces(context, gin.next, part(strong, half), 4)?;
            gin.signal(context, gin.next, Signal::increment(strong, true))?;
            gin.put(context, gin.next, part(weak, half), Signal::increment(weak, false))?;
            for number in [weak, strong] {
                totals[number] += 1;
                gin.await_exactly(context, Place::indexed(number), totals[number])?;
                gin.check(part(number, half), gin.previous)?;
                gin.landed(part(number, half))?.fill(BLANK);
            }
            gin.flush(context)?;
            gin.check_blank(part((slot + slots - lag) % slots, 2 * half))
        })?;
        rank.rendezvous.barrier();
        for (context, totals) in (0..).zip(totals) {
            let exact = |(number, total)| gin.await_exactly(context, Place::indexed(number), total);
            totals.into_iter().enumerate().try_for_each(exact)?;
        }
        gin.check_blank(0..2 * half * slots)
    })
}

/// Every rank posts the operation that `SIM_BAD` names. It must write nothing, and give the communicator an
/// error within `SIM_WAIT_MS`. Only `abort` can follow.
pub fn bad_operation(rank: &mut Rank) -> Result<()> {
    // A whole granule, so that the window ends where the memory does.
    const BYTES: usize = 2 << 20;
    let mut gin = Gin::open(rank, BYTES - GUARD_BYTES, 1, ANY_DEPTH)?;
    gin.start_round(BYTES - GUARD_BYTES, |_| Ok(()))?;
    gin.flush(0)?;
    rank.rendezvous.barrier();
    let (to, from, none) = (gin.to, gin.from, Signal::default());
    let put =
        |to, from, signal, counter| device::ginPut(gin.device, 0, gin.next, to, from, 16, &signal, counter);
    let damaged = |word, flip| device::ginPostDamaged(gin.device, gin.next, to.window, word, flip);
    let kind: String = setting("SIM_BAD")?.unwrap_or("destination".into());
    match &*kind {
        "destination" => put(to.plus(BYTES - 8), from, none, NO_COUNTER),
        "source" => put(to, from.plus(BYTES - 8), none, NO_COUNTER),
        "get" => device::ginGet(gin.device, 0, gin.next, to, from.plus(BYTES - 8), 16),
        "signal" => put(to, from, Signal::increment(SIGNALS as usize + (1 << 20), true), NO_COUNTER),
        "window-signal" => gin.signal(0, gin.next, Signal { at: to.plus(BYTES), add: 1, strong: true }),
        "counter" => put(to, from, none, COUNTERS + (1 << 20)),
        "version" => damaged(0, 0xc << 1),
        "size" => damaged(0, 1 << 60),
        "window" => damaged(4, 0x5a5a << 16),
        "operation" => damaged(7, 0x4001 << 8),
        _ => bail!("SIM_BAD={kind} names no bad operation"),
    }?;
    let error = rank.await_error(Duration::from_millis(setting("SIM_WAIT_MS")?.unwrap_or(30_000)))?;
    ensure!(error != 0, "the communicator has no error after a bad {kind}");
    println!("gin-bad: error={error}");
    rank.rendezvous.barrier();
    gin.check_blank(0..BYTES)
}
