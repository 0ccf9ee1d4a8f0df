//! Who is late for collectives, with no comparing of clocks.
//!
//! All ranks of an all-reduce stop together, so a rank's kernel runs shorter by as much as it started later.

use super::{Group, Job, Seat, each_operation, median};
use crate::records::{Counter, Nanos};

/// One rank's part in one communicator's collectives. Times are in nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct Lateness {
    /// Collectives that could be compared.
    pub compared: u64,
    /// Those for which it came last.
    pub last: u64,
    /// How much later than the median rank it came, in all. Coming early counts against that.
    pub net: f64,
    pub squares: f64,
    /// The same, over only the times when it was late.
    pub late: f64,
    pub late_squares: f64,
    /// How long it waited for the last to come, in all.
    pub waited: f64,
    /// The time in its kernels, and in the median rank's.
    pub own: f64,
    pub usual: f64,
    pub worst: Option<(Nanos, Counter, u64)>,
    /// From the first start to the last stop, on its GPU's clock.
    pub span: Option<[Nanos; 2]>,
}

impl Lateness {
    /// A mean in which each time counts by its length, so that the many that are nearly zero do not hide the rest.
    pub fn typical(&self) -> f64 {
        if self.late > 0.0 { self.late_squares / self.late } else { 0.0 }
    }

    /// The square root of the number of times it was late, if those were alike and it was never early.
    pub fn steadiness(&self) -> f64 {
        if self.squares > 0.0 { self.net / self.squares.sqrt() } else { 0.0 }
    }

    /// The share of the time that the others lost to it.
    pub fn cost(&self) -> f64 {
        self.span.map_or(0.0, |[start, stop]| (self.net / (stop - start).max(1) as f64).min(1.0))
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
            // Operations in one kernel share its times.
            let kernel = Some((column[0].0, column[0].1.gpu_start));
            if skipped.next().is_some() || std::mem::replace(&mut previous, kernel) == kernel {
                return;
            }
            let timed = || column.iter().filter_map(|&(seat, op)| Some((seat, op, op.run_time()?)));
            runs.clear();
            runs.extend(timed().map(|(.., run)| run));
            let (Some(usual), Some(&least), 2..) = (median(&mut runs), runs.iter().min(), runs.len()) else {
                return;
            };
            for (seat, op, run) in timed() {
                let (it, by) = (&mut all[seat], (usual - run) as f64);
                (it.compared, it.last) = (it.compared + 1, it.last + u64::from(run == least && run < usual));
                (it.net, it.squares) = (it.net + by, it.squares + by * by);
                (it.late, it.late_squares) = (it.late + by.max(0.0), it.late_squares + by.max(0.0) * by);
                (it.own, it.usual) = (it.own + run as f64, it.usual + usual as f64);
                it.waited += (run - least) as f64;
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
