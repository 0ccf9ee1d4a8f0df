//! Which strand takes the next piece, and how much it takes.

use super::pace::{GRAIN, Pace, SMALLEST_PIECE, WORTH_TIMING};
use crate::{Outlet, StrandId};

/// A strand left out for this many of its own piece times gets a piece anyway, in case it has sped up.
const EXPLORE_AFTER: f32 = 16.0;

/// Picks a strand for a stretch of `len` bytes, with `backlog` bytes waiting in all.
///
/// Each strand's share is what lets them all finish the backlog together. Of those with a share and with room,
/// the one that would finish this piece first takes it. `None` means that waiting is faster.
#[allow(clippy::cast_possible_truncation, reason = "the cast saturates, and is then clamped")]
#[inline(never)]
pub(crate) fn pick(
    carriers: &[StrandId],
    paces: &mut [Pace],
    len: u32,
    backlog: u64,
    wire: &mut impl Outlet,
) -> Option<(StrandId, u32)> {
    let each = || carriers.iter().map(|&strand| (strand, &paces[usize::from(strand)]));
    let (queued, rate) = each().fold((0, 0.0), |sum, (_, pace)| (sum.0 + pace.queued, sum.1 + pace.rate));
    let together = (queued + backlog) as f32 / rate;
    let least = len.min(SMALLEST_PIECE);
    let finish = |pace: &Pace| (pace.queued + u64::from(least)) as f32 / pace.rate;
    let earliest = each().map(|(_, pace)| finish(pace)).fold(f32::INFINITY, f32::min);

    // A slow strand queues no longer than the fastest, since a message is only as early as its last piece.
    let horizon = each().map(|(_, pace)| pace.window as f32 / pace.rate).fold(f32::INFINITY, f32::min);
    let window = |pace: &Pace| ((pace.rate * horizon) as u64).clamp(2 * u64::from(pace.piece), pace.window);

    let mut best: Option<(StrandId, &Pace)> = None;
    let mut left_out = None;
    for (strand, pace) in each().filter(|&(strand, pace)| pace.queued < window(pace) && wire.has_room(strand))
    {
        if finish(pace) > together.max(earliest) {
            left_out = left_out.or((pace.queued == 0).then_some(strand));
        } else if best.is_none_or(|(_, best)| finish(pace) < finish(best)) {
            best = Some((strand, pace));
        }
    }
    let best = best.map(|(strand, pace)| {
        let share = (pace.rate * together - pace.queued as f32) as u32;
        (strand, cut(len, share.clamp(SMALLEST_PIECE, pace.piece)))
    });
    if let Some(strand) = left_out.filter(|_| backlog + queued >= u64::from(WORTH_TIMING)) {
        let pace = &mut paces[usize::from(strand)];
        let now = wire.now();
        if now.saturating_sub(pace.idle_since) as f32 > EXPLORE_AFTER * least as f32 / pace.rate {
            pace.doubt();
            pace.start_timing(now);
            return Some((strand, cut(len, SMALLEST_PIECE)));
        }
    }
    best
}

/// How much of `len` a piece of about `size` takes. It leaves no small remainder.
#[inline]
pub(crate) fn cut(len: u32, size: u32) -> u32 {
    if len < size + SMALLEST_PIECE { len } else { size / GRAIN * GRAIN }
}
