//! The counts of strands and of hardware over time.

use std::collections::BTreeMap;

use braid_record::{Failover, StrandSample, Throughput};

use super::{Nanos, nanos};
use crate::text::tame;

/// The latest ones are kept.
const MOST_FAILOVERS: usize = 1000;

/// A strand's counts at one time.
#[derive(Clone, Copy, Default)]
pub struct Mark {
    pub time: Nanos,
    pub bytes: u64,
    pub timed_bytes: u64,
    pub busy: Nanos,
}

#[derive(Default)]
pub struct Strand {
    pub about: braid_record::Strand,
    pub last: StrandSample,
    /// When its bytes last rose.
    pub moved: Nanos,
    pub marks: Vec<Mark>,
    pub failovers: Vec<Failover>,
}

impl Strand {
    pub(super) fn describe(&mut self, about: braid_record::Strand) {
        let [nic, peer_nic, peer_host] =
            [&about.nic, &about.peer_nic, &about.peer_host].map(|name| tame(name));
        self.about = braid_record::Strand { nic, peer_nic, peer_host, ..about };
    }

    pub(super) fn add(&mut self, sample: StrandSample, limit: usize) {
        let StrandSample { bytes, timed_bytes, .. } = sample;
        let mark = Mark { time: nanos(sample.time), bytes, timed_bytes, busy: nanos(sample.busy) };
        if bytes > self.last.bytes {
            self.moved = mark.time;
        }
        self.last = sample;
        self.marks.push(mark);
        thin(&mut self.marks, limit, |mark| mark.time, |kept, later| *kept = *later);
    }

    pub(super) fn note(&mut self, failover: Failover) {
        if self.failovers.len() == MOST_FAILOVERS {
            self.failovers.drain(..MOST_FAILOVERS / 2);
        }
        self.failovers.push(Failover { cause: tame(&failover.cause), ..failover });
    }
}

/// What a device sent and received between two times.
#[derive(Clone, Copy)]
pub struct Interval {
    pub start: Nanos,
    pub stop: Nanos,
    pub bytes: [f64; 2],
}

#[derive(Default)]
pub struct Flow {
    pub intervals: Vec<Interval>,
    /// How far each counter of errors or congestion rose.
    pub faults: BTreeMap<String, u64>,
}

impl Flow {
    pub(super) fn add(&mut self, sample: &Throughput, limit: usize) {
        for fault in &sample.faults {
            let total = self.faults.entry(tame(&fault.name)).or_default();
            *total = total.saturating_add(fault.rise);
        }
        if sample.start < sample.stop {
            let bytes = [sample.sent_bytes as f64, sample.received_bytes as f64];
            self.intervals.push(Interval { start: nanos(sample.start), stop: nanos(sample.stop), bytes });
        }
        let join = |kept: &mut Interval, later: &Interval| {
            kept.stop = later.stop.max(kept.stop);
            kept.bytes = [0, 1].map(|way| kept.bytes[way] + later.bytes[way]);
        };
        thin(&mut self.intervals, limit, |interval| interval.stop, join);
    }
}

/// Above `limit`, joins neighbours until about half as many are left, evenly spread. The first stays as it is.
fn thin<T>(samples: &mut Vec<T>, limit: usize, time: fn(&T) -> Nanos, join: fn(&mut T, &T)) {
    let (Some(first), Some(last)) = (samples.first().map(time), samples.last().map(time)) else { return };
    if samples.len() > limit {
        let step = (last - first).max(0) / (limit as Nanos / 2).max(1) + 1;
        let slot = |sample: &T| (time(sample).clamp(first, last.max(first)) - first + step - 1) / step;
        samples.dedup_by(|later, kept| (slot(later) <= slot(kept)).then(|| join(kept, later)).is_some());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_samples_bounds_their_number_and_keeps_their_sum() {
        let mut flow = Flow::default();
        for second in 0..10_000 {
            let sample =
                Throughput { start: second, stop: second + 1, sent_bytes: 7, ..Throughput::default() };
            flow.add(&sample, 16);
        }
        assert!((8..=16).contains(&flow.intervals.len()));
        assert_eq!(flow.intervals.iter().map(|interval| interval.bytes[0]).sum::<f64>(), 70_000.0);
        assert!(flow.intervals.windows(2).all(|pair| pair[0].stop == pair[1].start));
    }
}
