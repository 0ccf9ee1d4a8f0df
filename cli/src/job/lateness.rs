//! Who is late for collectives, with no comparing of clocks.
//!
//! All ranks of an all-reduce stop together, so a rank's kernel runs shorter by as much as it started later.

use super::{Group, Job, Seat, each_operation, median};
use crate::records::{Counter, Nanos};

/// Delays are counted in bands from 1 ms up, each starting √2 times higher. The last has all beyond 4 s.
pub const BANDS: usize = 25;

#[derive(Clone, Copy, Default)]
pub struct Band {
    /// How often it came this much later than the median rank, and the sum of those delays.
    pub delays: u64,
    pub sum: f64,
    /// How often it waited this long for the last rank.
    pub waits: u64,
}

/// One rank's part in one communicator's collectives. Times are in nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct Lateness {
    /// Collectives that could be compared.
    pub compared: u64,
    /// Those for which it came last.
    pub last: u64,
    /// How much later than the median rank it came, in all.
    pub late: f64,
    /// How long it waited for the last to come, in all.
    pub waited: f64,
    /// The time in its kernels, and in the median rank's.
    pub own: f64,
    pub usual: f64,
    pub bands: [Band; BANDS],
    pub worst: Option<(Nanos, Counter, u64)>,
    /// From the first start to the last stop, on its GPU's clock.
    pub span: Option<[Nanos; 2]>,
}

impl Lateness {
    fn band(&mut self, time: Nanos) -> Option<&mut Band> {
        let micros = (time / 1000).clamp(0, 1 << 30);
        let at = (micros * micros / 1_000_000).checked_ilog2()?;
        Some(&mut self.bands[(at as usize).min(BANDS - 1)])
    }

    /// Counts a collective that took `run` here, `usual` on the median rank and `least` on the last.
    fn add(&mut self, run: Nanos, usual: Nanos, least: Nanos) {
        let (delay, wait) = ((usual - run).max(0), run - least);
        self.compared += 1;
        self.last += u64::from(wait == 0 && delay > 0);
        self.late += delay as f64;
        self.waited += wait as f64;
        self.own += run as f64;
        self.usual += usual as f64;
        if let Some(band) = self.band(delay) {
            (band.delays, band.sum) = (band.delays + 1, band.sum + delay as f64);
        }
        if let Some(band) = self.band(wait) {
            band.waits += 1;
        }
    }
}

/// For each seat that has kernel times, over the latest `1 / part` of each kind of collective.
pub fn measure<'a>(group: &Group<'a>, part: usize) -> Vec<(Seat<'a>, Lateness)> {
    let seats = group.cohorts().remove(&true).unwrap_or_default();
    let mut all = vec![Lateness::default(); seats.len()];
    let mut runs = Vec::new();
    for counter in group.counters().into_iter().filter(|counter| counter.synchronizes()) {
        let longest = seats.iter().map(|seat| seat.member.ops(counter).len()).max().unwrap_or(0);
        let (mut skipped, mut previous) = (0..longest - longest / part, None);
        each_operation(&seats, counter, |column| {
            // Operations in one kernel share its times. At the first, NCCL connects, and ranks leave that far apart.
            let kernel = Some((column[0].0, column[0].1.gpu_start));
            if skipped.next().is_some()
                || std::mem::replace(&mut previous, kernel) == kernel
                || column[0].1.sequence == 0
            {
                return;
            }
            let timed = || column.iter().filter_map(|&(seat, op)| Some((seat, op, op.run_time()?)));
            runs.clear();
            runs.extend(timed().map(|(.., run)| run));
            let (Some(usual), Some(&least), 2..) = (median(&mut runs), runs.iter().min(), runs.len()) else {
                return;
            };
            for (seat, op, run) in timed() {
                let it = &mut all[seat];
                it.add(run, usual, least);
                if usual - run > it.worst.map_or(0, |worst| worst.0) {
                    it.worst = Some((usual - run, counter, op.sequence));
                }
                let [start, stop] = it.span.unwrap_or([Nanos::MAX, 0]);
                it.span = Some([start.min(op.gpu_start), stop.max(op.gpu_start + run)]);
            }
        });
    }
    seats.into_iter().zip(all).filter(|(_, lateness)| lateness.compared > 0).collect()
}

/// [`measure`] over the whole run, for each of the job's groups.
pub type Measures<'a> = Vec<Vec<(Seat<'a>, Lateness)>>;

pub fn measure_all<'a>(job: &Job<'a>) -> Measures<'a> {
    job.groups.iter().map(|group| measure(group, 1)).collect()
}

/// For each of the job's ranks, the counts and the times late and waiting, over all its communicators.
pub fn by_rank(job: &Job<'_>, measures: &Measures<'_>) -> Vec<Lateness> {
    let mut all = vec![Lateness::default(); job.ranks.len()];
    for (seat, it) in measures.iter().flatten() {
        let sum = &mut all[seat.rank];
        (sum.compared, sum.late, sum.waited) =
            (sum.compared + it.compared, sum.late + it.late, sum.waited + it.waited);
    }
    all
}
