//! What a verdict consists of.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::job::Job;
use crate::job::wires::Port;
use crate::text;

/// Evidence of one kind takes no more lines than this.
pub const LINES: usize = 4;

/// The gravest last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum Verdict {
    Healthy,
    Unknown,
    Straggler,
    Link,
    Hang,
    Mismatch,
}

impl Verdict {
    pub const ALL: [Self; 6] =
        [Self::Healthy, Self::Unknown, Self::Straggler, Self::Link, Self::Hang, Self::Mismatch];

    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unknown => "unknown",
            Self::Straggler => "straggler",
            Self::Link => "link",
            Self::Hang => "hang",
            Self::Mismatch => "mismatch",
        }
    }

    pub fn is_fault(self) -> bool {
        self > Self::Unknown
    }
}

impl From<Verdict> for &str {
    fn from(verdict: Verdict) -> Self {
        verdict.name()
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub verdict: Verdict,
    /// The ranks at fault. For a link, those at its ends.
    pub ranks: Vec<u32>,
    pub summary: String,
    pub evidence: Vec<String>,
    /// Where each of `ranks` ran.
    processes: Vec<Process>,
    /// The two ends of each link at fault.
    links: Vec<[Nic; 2]>,
}

#[derive(Serialize)]
struct Process {
    rank: u32,
    host: String,
    pid: u32,
}

#[derive(Serialize)]
struct Nic {
    host: String,
    nic: String,
}

impl Finding {
    pub fn new(verdict: Verdict, summary: impl Into<String>) -> Self {
        let (ranks, evidence, processes, links) = Default::default();
        Self { verdict, ranks, summary: summary.into(), evidence, processes, links }
    }

    /// `ranks` are indices into the job's.
    pub fn blaming(mut self, job: &Job<'_>, ranks: impl IntoIterator<Item = usize>) -> Self {
        for rank in BTreeSet::from_iter(ranks).into_iter().map(|rank| &job.ranks[rank]) {
            let source = &rank.log.source;
            self.processes.push(Process { rank: rank.number, host: source.host.clone(), pid: source.pid });
            self.ranks.push(rank.number);
        }
        self.ranks.dedup();
        self
    }

    pub fn between<'a>(mut self, links: impl IntoIterator<Item = [Port<'a>; 2]>) -> Self {
        let nic = |port: Port<'_>| Nic { host: port.host.into(), nic: port.nic.into() };
        self.links.extend(links.into_iter().map(|ports| ports.map(nic)));
        self
    }

    /// Adds each as a sentence.
    pub fn because(mut self, evidence: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(evidence.into_iter().map(|line| text::capital(&line) + "."));
        self
    }
}
