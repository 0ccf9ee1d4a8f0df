//! What `braid ping` found.

use std::fmt;

use serde::Serialize;

use super::orders::{About, Outcome};
use crate::text::{self, BAD, BOLD, DIM, DOUBTFUL, GOOD};

/// The terminal gets the reasons of this many failed pairs.
const EXPLAINED: usize = 4;

#[derive(Serialize)]
pub struct Matrix {
    /// The sender, and the receiver.
    pub hosts: [About; 2],
    pub pairs: Vec<Pair>,
    pub advice: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Pair {
    /// Places in the hosts' lists of devices.
    from: usize,
    to: usize,
    works: bool,
    latency_us: Option<f64>,
    bytes_per_second: Option<f64>,
    error: Option<String>,
}

impl Pair {
    pub fn new(from: usize, to: usize, figures: Outcome<(f64, f64)>) -> Self {
        let (seconds, bytes_per_second) = figures.as_ref().ok().copied().unzip();
        let latency_us = seconds.map(|seconds| seconds * 1e6);
        Self { from, to, works: figures.is_ok(), latency_us, bytes_per_second, error: figures.err() }
    }
}

impl Matrix {
    /// A host keeps the name that the user gave it.
    pub fn new(mut hosts: [About; 2], names: [Option<String>; 2]) -> Self {
        for (about, name) in hosts.iter_mut().zip(names) {
            about.host = name.unwrap_or(about.host.clone());
        }
        Self { hosts, pairs: Vec::new(), advice: None }
    }

    pub fn finish(&mut self, warnings: [Vec<String>; 2]) {
        self.hosts.iter_mut().zip(warnings).for_each(|(about, warnings)| about.warnings = warnings);
        let rails_work = self.pairs.iter().all(|pair| pair.works || pair.from != pair.to);
        self.advice = match () {
            () if self.all_work() => None,
            () if rails_work => Some(
                "Devices of equal number reach each other, and some others do not. If the rails are meant to be \
                 apart, set NCCL_CROSS_NIC=0 for jobs, and test with --rails.",
            ),
            () => Some(
                "Save `braid doctor --json` on both hosts, and give the two files to `braid doctor --compare`.",
            ),
        };
    }

    pub fn all_work(&self) -> bool {
        self.pairs.iter().all(|pair| pair.works)
    }

    fn device(&self, host: usize, index: usize) -> String {
        format!("[{index}] {}", text::tame(&self.hosts[host].devices[index]))
    }

    fn grid(
        &self,
        out: &mut fmt::Formatter<'_>,
        title: &str,
        figure: fn(&Pair) -> Option<String>,
    ) -> fmt::Result {
        let [rows, columns] = [0, 1]
            .map(|host| Vec::from_iter((0..self.hosts[host].devices.len()).map(|it| self.device(host, it))));
        let widest = |names: &[String]| names.iter().map(|name| name.chars().count()).fold(9, usize::max);
        let (left, width) = (widest(&rows), widest(&columns) + 2);
        write!(out, "\n{BOLD}{title}{BOLD:#}\n  {:left$}", "")?;
        columns.iter().try_for_each(|name| write!(out, "{DIM}{name:>width$}{DIM:#}"))?;
        for (from, name) in rows.iter().enumerate() {
            write!(out, "\n  {name:left$}")?;
            for to in 0..columns.len() {
                match self.pairs.iter().find(|pair| (pair.from, pair.to) == (from, to)).map(figure) {
                    Some(Some(figure)) => write!(out, "{figure:>width$}"),
                    Some(None) => write!(out, "{BAD}{:>width$}{BAD:#}", "FAILED"),
                    None => write!(out, "{:>width$}", "-"),
                }?;
            }
        }
        writeln!(out)
    }
}

impl fmt::Display for Matrix {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [near, far] = self
            .hosts
            .each_ref()
            .map(|it| format!("{} ({})", text::tame(&it.host), it.transport.to_uppercase()));
        writeln!(out, "Rows are the devices of {near}, and columns those of {far}.")?;
        self.grid(out, "Latency, half a round trip of 8 bytes", |pair| {
            Some(text::span(pair.latency_us? * 1e3))
        })?;
        self.grid(out, "Bandwidth, from row to column", |pair| pair.bytes_per_second.map(text::rate))?;
        for about in &self.hosts {
            for warning in &about.warnings {
                let line = text::tame(&format!("on {}: {warning}", about.host));
                write!(out, "\n{DOUBTFUL}warning{DOUBTFUL:#}\n{}", text::wrap("  ", &line))?;
            }
        }
        let failed: Vec<_> =
            self.pairs.iter().filter_map(|pair| Some((pair, pair.error.as_ref()?))).collect();
        for (pair, why) in failed.iter().take(EXPLAINED) {
            let (from, to) = (self.device(0, pair.from), self.device(1, pair.to));
            write!(out, "\n{BAD}{from} to {to}{BAD:#}\n{}", text::wrap("  ", &text::tame(why)))?;
        }
        if failed.len() > EXPLAINED {
            writeln!(out, "\n{DIM}--json has the reasons for {} more.{DIM:#}", failed.len() - EXPLAINED)?;
        }
        let (style, working) = (if failed.is_empty() { GOOD } else { BAD }, self.pairs.len() - failed.len());
        writeln!(out, "\n{style}Working: {working} of {}{style:#}", text::count(self.pairs.len(), "pair"))?;
        self.advice.iter().try_for_each(|advice| write!(out, "{}", text::wrap("", advice)))
    }
}
