//! Many contexts, and many small puts.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::device::{Place, Signal};
use super::{CONTEXTS, Gin, part};
use crate::rank::Rank;
use crate::steps::setting;

/// DeepEP's largest request.
const MANY_CONTEXTS: i32 = 129;
const DEPTH: i32 = 1024;

/// A signalled put on each context, and then enough on the last to go round its queue.
pub fn many_contexts(rank: &mut Rank) -> Result<()> {
    const PUTS: usize = 1500;
    const BYTES: usize = 1 << 20;
    let mut gin = Gin::open(rank, BYTES, MANY_CONTEXTS, DEPTH)?;
    gin.start_round(BYTES, |_| Ok(()))?;
    let (contexts, last) = (gin.contexts().len(), gin.facts.contexts - 1);
    for (number, context) in gin.contexts().enumerate() {
        gin.put(context, gin.next, part(number, 64), Signal::increment(0, false))?;
    }
    for number in contexts..contexts + PUTS {
        gin.put(last, gin.next, part(number, 64), Signal::increment(1, false))?;
    }
    for (number, context) in gin.contexts().enumerate() {
        gin.await_exactly(context, Place::indexed(0), 1)?;
        gin.check(part(number, 64), gin.previous)?;
    }
    gin.await_exactly(last, Place::indexed(1), PUTS as u64)?;
    gin.check(0..64 * (contexts + PUTS), gin.previous)?;
    gin.close(rank)
}

/// Rank 0 deals `SIM_PUTS` signalled puts of `SIM_COUNT` words over its contexts, to rank 1. The time runs until
/// that has seen every signal. They are weak unless `SIM_STRONG=1`.
pub fn rate(rank: &mut Rank) -> Result<()> {
    const PLACES: usize = 4096;
    let bytes = 4 * setting("SIM_COUNT")?.unwrap_or(2);
    let signal = Signal::increment(0, setting::<u8>("SIM_STRONG")? == Some(1));
    ensure!(rank.ranks > 1, "this takes two ranks");
    let mut gin = Gin::open(rank, PLACES * bytes, CONTEXTS, DEPTH)?;
    let contexts = gin.contexts().len();
    let each = setting("SIM_PUTS")?.unwrap_or(100_000_usize).div_ceil(contexts);
    let mut total = 0;
    // The first pass is a warm-up.
    for (timed, each) in [(false, each.div_ceil(20)), (true, each)] {
        let (puts, used) = (each * contexts, PLACES.min(each * contexts) * bytes);
        total += each as u64;
        gin.start_round(used, |_| Ok(()))?;
        let start = Instant::now();
        if gin.index == 0 {
            let mut deal = (0..puts).zip(gin.contexts().cycle());
            deal.try_for_each(|(number, context)| gin.put(context, 1, part(number % PLACES, bytes), signal))?;
        } else if gin.index == 1 {
            gin.contexts().try_for_each(|context| gin.await_exactly(context, signal.at, total))?;
        }
        rank.rendezvous.barrier();
        if timed {
            println!("gin-rate: puts={puts} per_second={:.0}", puts as f64 / start.elapsed().as_secs_f64());
        }
        if gin.index == 1 {
            gin.check(0..used, 0)?;
        }
    }
    gin.close(rank)
}
