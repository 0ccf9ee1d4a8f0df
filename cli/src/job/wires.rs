//! Strands, gathered by the two NICs that they join.

use std::collections::BTreeMap;
use std::fmt;

use braid_record::{Change, Failover, StrandState, Transport};

use super::{Clock, Job};
use crate::records::{Log, Nanos, Strand};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Port<'a> {
    pub host: &'a str,
    pub nic: &'a str,
}

impl fmt::Display for Port<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} on {}", self.nic, self.host)
    }
}

/// One end of a strand.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub log: &'a Log,
    pub clock: &'a Clock,
    pub strand: &'a Strand,
}

impl<'a> End<'a> {
    /// The sender's, then the receiver's.
    pub fn ports(&self) -> [Port<'a>; 2] {
        let about = &self.strand.about;
        let ours = Port { host: &self.log.source.host, nic: &about.nic };
        let theirs = Port { host: &about.peer_host, nic: &about.peer_nic };
        if about.sending { [ours, theirs] } else { [theirs, ours] }
    }

    pub fn processes(&self) -> [u64; 2] {
        [self.log.source.process, self.strand.about.peer_process]
    }

    /// With their times on the job's clock.
    pub fn failovers(self) -> impl DoubleEndedIterator<Item = (Nanos, &'a Failover)> {
        self.strand.failovers.iter().map(|it| (self.clock.convert(crate::records::nanos(it.time)), it))
    }

    pub fn successor(&self, failover: &Failover) -> Option<&'a str> {
        Some(&self.log.strands.get(&failover.successor?)?.about.nic)
    }
}

pub fn ends<'a>(job: &'a Job<'_>) -> impl Iterator<Item = End<'a>> {
    let logs = job.logs.iter().zip(&job.clocks);
    logs.flat_map(|(&log, clock)| log.strands.values().map(move |strand| End { log, clock, strand }))
}

/// What one plugin sends one way between two ports, on one lane of a bond.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route<'a> {
    pub ports: [Port<'a>; 2],
    pub plugin: &'static str,
    pub transport: Transport,
    pub lane: u32,
}

impl fmt::Display for Route<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [from, to] = self.ports;
        write!(out, "{} {} -> {} {}", from.host, from.nic, to.host, to.nic)?;
        if self.lane > 0 { write!(out, " #{}", u64::from(self.lane) + 1) } else { Ok(()) }
    }
}

/// Each route that carried bytes or was lost, with its sending ends, or the receiving ones if it has no other.
pub fn routes<'a>(job: &'a Job<'_>) -> BTreeMap<Route<'a>, Vec<End<'a>>> {
    let mut routes = BTreeMap::<_, Vec<_>>::new();
    for end in ends(job) {
        let braid_record::Strand { transport, lane, .. } = end.strand.about;
        let route = Route { ports: end.ports(), plugin: end.log.source.plugin.name(), transport, lane };
        routes.entry(route).or_default().push(end);
    }
    routes.retain(|_, ends| {
        if ends.iter().any(|end| end.strand.about.sending) {
            ends.retain(|end| end.strand.about.sending);
        }
        let failed = |end: &End<'_>| end.strand.failovers.iter().any(|it| it.change != Change::PeerEnded);
        ends.iter().any(|end| end.strand.last.bytes > 0 || failed(end))
    });
    routes
}

/// The worst of their states.
pub fn state(ends: &[End<'_>]) -> StrandState {
    let states = [StrandState::Failed, StrandState::Lost, StrandState::Live, StrandState::Idle];
    let worst = states.into_iter().find(|&state| ends.iter().any(|end| end.strand.last.state == state));
    worst.unwrap_or(StrandState::Closed)
}

/// In bytes a second while busy. Strands that share a wire are taken to be busy together.
pub fn speed(timed: impl IntoIterator<Item = (u64, Nanos)>) -> Option<f64> {
    let (bytes, busy) = timed.into_iter().fold((0.0, 0), |sum, it| (sum.0 + it.0 as f64, sum.1.max(it.1)));
    (bytes > 0.0 && busy > 0).then(|| bytes / busy as f64 * 1e9)
}

/// The bytes a second that `ends` carried together, from each time until the next.
pub fn traffic(ends: &[End<'_>]) -> Vec<(Nanos, f64)> {
    // A strand is sampled only at the beats at which it changed.
    const BEAT: Nanos = crate::records::SECOND / 2;
    let mut changes = BTreeMap::<Nanos, (f64, i64)>::new();
    for end in ends {
        let (mut since, mut before) = (end.strand.marks.first().map_or(0, |first| first.time - BEAT), 0);
        for mark in &end.strand.marks {
            let [start, stop] = [since.max(end.log.started()), mark.time].map(|time| end.clock.convert(time));
            if mark.bytes > before && stop > start {
                let rate = (mark.bytes - before) as f64 / (stop - start) as f64 * 1e9;
                for (time, sign) in [(start, 1), (stop, -1)] {
                    let change = changes.entry(time).or_default();
                    *change = (change.0 + rate * sign as f64, change.1 + sign);
                }
            }
            (since, before) = (mark.time, mark.bytes);
        }
    }
    let step = |(rate, active): &mut (f64, i64), (time, change): (Nanos, (f64, i64))| {
        *active += change.1;
        *rate = if *active == 0 { 0.0 } else { *rate + change.0 };
        Some((time, *rate))
    };
    changes.into_iter().scan((0.0, 0), step).collect()
}

/// "lost: it stalled; mlx5_1 took over after 45 ms".
pub fn tell(end: &End<'_>, failover: &Failover) -> String {
    let cause = if failover.cause.is_empty() { String::new() } else { format!(": {}", failover.cause) };
    let successor = end.successor(failover).map(|nic| format!("; {nic} took over"));
    let pause =
        failover.pause.map(|pause| format!(" after {}", crate::text::time(crate::records::nanos(pause))));
    format!("{}{cause}{}{}", failover.change, successor.unwrap_or_default(), pause.unwrap_or_default())
}
