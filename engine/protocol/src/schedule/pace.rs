//! The measured speed of one strand, and the work queued on it.

use crate::Nanos;

/// Messages are split only at multiples of this. NCCL's LL128 needs a multiple of 128.
pub(crate) const GRAIN: u32 = 512;
/// A message is not split into pieces smaller than this.
pub(crate) const SMALLEST_PIECE: u32 = 32 << 10;
/// A piece's length must fit the immediate data of a write.
pub(crate) const LARGEST_PIECE: u32 = 2 << 20;
/// Less than this says more about latency than about speed, and is not worth reading the clock for.
pub(crate) const WORTH_TIMING: u32 = 16 << 10;

/// A piece should take about this long, so that a slow strand is never mistaken for a silent one.
const PIECE_NANOS: f32 = 500_000.0;
/// How much of the past each new sample keeps.
const MEMORY: f32 = 0.875;
/// Until this many samples are in, a strand gets a small window.
const TRUSTED_AFTER: u32 = 4;

/// A window is 8 to 64 pieces. It doubles when the strand runs dry between two polls, and shrinks slowly.
const DEPTH: std::ops::RangeInclusive<u32> = 8 * 16..=64 * 16;

#[derive(Clone, Debug)]
pub(crate) struct Pace {
    /// Decayed sums of bytes acknowledged and of the busy time that they took.
    bytes: f32,
    nanos: f32,
    samples: u32,
    /// The window, in sixteenths of a piece.
    depth: u32,
    busy_since: Option<Nanos>,
    /// In bytes per nanosecond.
    pub rate: f32,
    pub piece: u32,
    pub window: u64,
    pub queued: u64,
    pub idle_since: Nanos,
    /// The same two sums, never decayed, for the records.
    pub timed: (u64, Nanos),
}

impl Pace {
    pub fn new() -> Self {
        let mut pace = Self {
            bytes: 64.0,
            nanos: 1_000.0,
            samples: 0,
            depth: *DEPTH.start(),
            busy_since: None,
            rate: 0.0,
            piece: 0,
            window: 0,
            queued: 0,
            idle_since: 0,
            timed: (0, 0),
        };
        pace.derive();
        pace
    }

    #[inline]
    pub fn is_timing(&self) -> bool {
        self.busy_since.is_some()
    }

    pub fn start_timing(&mut self, now: Nanos) {
        self.busy_since = Some(now);
    }

    /// Takes in `bytes` that were acknowledged while timing, and have already left `queued`.
    pub fn sample(&mut self, bytes: u64, now: Nanos) {
        let Some(since) = self.busy_since else { return };
        self.bytes = self.bytes * MEMORY + bytes as f32;
        self.nanos = self.nanos * MEMORY + now.saturating_sub(since) as f32;
        self.timed = (self.timed.0 + bytes, self.timed.1 + now.saturating_sub(since));
        self.samples = self.samples.saturating_add(1);
        self.busy_since = (self.queued > 0).then_some(now);
        self.idle_since = now;
        self.depth = (self.depth - u32::from(self.samples.is_multiple_of(4))).max(*DEPTH.start());
        self.derive();
    }

    pub fn deepen(&mut self) {
        self.depth = (self.depth * 2).min(*DEPTH.end());
        self.derive();
    }

    /// Lets the next samples outweigh the old ones.
    pub fn doubt(&mut self) {
        if self.bytes > SMALLEST_PIECE as f32 {
            self.bytes /= 4.0;
            self.nanos /= 4.0;
        }
    }

    /// Takes over another strand's speed, as a weak guess.
    pub fn assume(&mut self, model: &Self) {
        (self.bytes, self.nanos, self.samples) = (model.bytes, model.nanos, model.samples);
        self.doubt();
        self.derive();
    }

    pub fn forget_queue(&mut self) {
        self.queued = 0;
        self.busy_since = None;
    }

    #[allow(clippy::cast_possible_truncation, reason = "the cast saturates, and is then clamped")]
    fn derive(&mut self) {
        self.rate = (self.bytes / self.nanos.max(1.0)).max(1e-6);
        self.piece = ((self.rate * PIECE_NANOS) as u32).clamp(SMALLEST_PIECE, LARGEST_PIECE) / GRAIN * GRAIN;
        self.window =
            u64::from(self.piece) * if self.samples < TRUSTED_AFTER { 4 } else { u64::from(self.depth / 16) };
    }
}
