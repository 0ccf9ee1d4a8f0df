//! What NIC ports, NVLink and C2C carried. Every process that sees a device samples it, and it counts once.

use std::collections::BTreeMap;

use braid_record::Metric;

use super::Job;
use crate::records::{Interval, Nanos};

pub struct Device<'a> {
    pub metric: Metric,
    pub host: &'a str,
    pub name: &'a str,
    /// On the job's clock, with no overlap.
    pub intervals: Vec<Interval>,
    pub faults: BTreeMap<&'a str, u64>,
}

impl Device<'_> {
    /// Sent, then received.
    pub fn bytes(&self) -> [f64; 2] {
        [0, 1].map(|way| self.intervals.iter().fold(0.0, |sum, interval| sum + interval.bytes[way]))
    }

    /// In bytes a second, over the time that was sampled.
    pub fn rates(&self) -> [f64; 2] {
        let sampled: Nanos = self.intervals.iter().map(|interval| interval.stop - interval.start).sum();
        self.bytes().map(|bytes| bytes / sampled.max(1) as f64 * 1e9)
    }
}

pub fn devices<'a>(jobs: &[Job<'a>]) -> Vec<Device<'a>> {
    let mut devices = BTreeMap::new();
    for (log, clock) in jobs.iter().flat_map(|job| job.logs.iter().zip(&job.clocks)) {
        for ((metric, name), flow) in &log.flows {
            // Containers on one kernel share its GPUs under different host names.
            let by_kernel = *metric != Metric::NicPort && !log.source.boot_id.is_empty();
            let (metric, host) = (*metric, log.source.host.as_str());
            let new = || Device { metric, host, name, intervals: Vec::new(), faults: BTreeMap::new() };
            let key = (metric, if by_kernel { log.source.boot_id.as_str() } else { host }, name);
            let device = devices.entry(key).or_insert_with(new);
            let convert = |it: &Interval| Interval {
                start: clock.convert(it.start),
                stop: clock.convert(it.stop),
                ..*it
            };
            device.intervals.extend(flow.intervals.iter().map(convert));
            for (fault, &rise) in &flow.faults {
                device.faults.entry(fault).and_modify(|most| *most = rise.max(*most)).or_insert(rise);
            }
        }
    }
    let mut devices: Vec<_> = devices.into_values().collect();
    devices.iter_mut().for_each(|device| remove_overlaps(&mut device.intervals));
    devices.sort_by_key(|device| (device.metric, device.host, device.name));
    devices
}

fn remove_overlaps(intervals: &mut Vec<Interval>) {
    intervals.sort_by_key(|interval| interval.start);
    let mut covered = 0;
    intervals.retain_mut(|interval| {
        let start = interval.start.max(covered);
        if start >= interval.stop {
            return false;
        }
        let share = (interval.stop - start) as f64 / (interval.stop - interval.start) as f64;
        *interval = Interval { start, stop: interval.stop, bytes: interval.bytes.map(|bytes| bytes * share) };
        covered = interval.stop;
        true
    });
}
