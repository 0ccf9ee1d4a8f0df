//! What `braid bench` prints.

use std::fmt;

use serde::Serialize;

use super::Row;
use super::subject::About;

/// A whole run. The last table is the peer.
#[derive(Serialize)]
pub struct Report {
    pub tables: Vec<About>,
    pub rounds: u16,
    pub rows: Vec<RowReport>,
}

/// One row, with a result for each table.
#[derive(Serialize)]
pub struct RowReport {
    row: String,
    unit: &'static str,
    message_bytes: usize,
    results: Vec<Figures>,
}

#[derive(Serialize)]
struct Figures {
    table: String,
    #[serde(flatten)]
    spread: Spread,
    /// The peer's time over this table's, taken round by round. The peer has none.
    ratio: Option<Spread>,
    /// Microseconds of CPU for a message or round trip, and that over the peer's.
    cpu_us: Spread,
    cpu_ratio: Option<Spread>,
    samples: Vec<f64>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Spread {
    median: f64,
    lower_quartile: f64,
    upper_quartile: f64,
}

impl Spread {
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        let quartile = |quarter: usize| {
            let quarters = (sorted.len() - 1) * quarter;
            let (below, above) = (sorted[quarters / 4], sorted[quarters.div_ceil(4)]);
            below + (above - below) * (quarters % 4) as f64 / 4.0
        };
        Self { median: quartile(2), lower_quartile: quartile(1), upper_quartile: quartile(3) }
    }
}

impl RowReport {
    /// `seconds` and `cpu` have, for each table, what one message or round trip took in each round.
    pub(super) fn new(
        row: Row,
        tables: impl Iterator<Item = String>,
        seconds: &[Vec<f64>],
        cpu: &[Vec<f64>],
    ) -> Self {
        let peer = seconds.len() - 1;
        let results = tables.zip(seconds).enumerate().map(|(index, (table, own))| {
            let samples: Vec<_> = own.iter().map(|&seconds| row.figure(seconds)).collect();
            let ratios = seconds[peer].iter().zip(own).map(|(peer, own)| peer / own);
            let ratio = (index != peer).then(|| Spread::of(ratios));
            let cpu_us = Spread::of(cpu[index].iter().map(|seconds| seconds * 1e6));
            let cpu_ratios = cpu[index].iter().zip(&cpu[peer]).map(|(own, peer)| own / peer);
            let cpu_ratio = (index != peer).then(|| Spread::of(cpu_ratios));
            Figures { table, spread: Spread::of(samples.iter().copied()), ratio, cpu_us, cpu_ratio, samples }
        });
        Self {
            row: row.name(),
            unit: row.unit(),
            message_bytes: row.work().size(),
            results: results.collect(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.tables.iter().map(|about| about.table.len()).fold("table".len(), usize::max);
        for About { table, name, version, library, send_device, recv_device } in &self.tables {
            writeln!(
                out,
                "{table:width$}  {name} {version:?}, {send_device} to {recv_device}, {}",
                library.display()
            )?;
        }
        write!(
            out,
            "\n{:14}  {:width$}  {:>16}  {:>20}  {:>9}",
            "row", "table", "median", "quartiles", "CPU us"
        )?;
        match self.tables.as_slice() {
            [_, .., peer] => writeln!(out, "  speed, and CPU, over {}", peer.table)?,
            _ => writeln!(out)?,
        }
        for RowReport { row, unit, results, .. } in &self.rows {
            for Figures { table, spread, ratio, cpu_us, cpu_ratio, .. } in results {
                let range = format!("{:.2} to {:.2}", spread.lower_quartile, spread.upper_quartile);
                write!(out, "{row:14}  {table:width$}  {:9.2} {unit:6}  {range:>20}", spread.median)?;
                write!(out, "  {:9.2}", cpu_us.median)?;
                for Spread { median, lower_quartile, upper_quartile } in ratio.iter().chain(cpu_ratio) {
                    write!(out, "  {median:.2} ({lower_quartile:.2} to {upper_quartile:.2})")?;
                }
                writeln!(out)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_fall_between_samples() {
        assert_eq!(
            Spread::of([8.0, 0.0, 12.0, 4.0]),
            Spread { median: 6.0, lower_quartile: 3.0, upper_quartile: 9.0 }
        );
        assert_eq!(Spread::of([5.0]), Spread { median: 5.0, lower_quartile: 5.0, upper_quartile: 5.0 });
    }

    #[test]
    fn the_faster_table_has_a_ratio_above_one_in_every_unit() {
        for (row, figure) in [(Row::Latency, 125_000.0), (Row::Rate, 0.004), (Row::Bandwidth4M, 16.777_216)] {
            let tables = ["fast", "peer"].map(String::from).into_iter();
            let report = RowReport::new(row, tables, &[vec![0.25], vec![0.5]], &[vec![1.0], vec![4.0]]);
            assert_eq!(report.results[0].cpu_ratio.as_ref().unwrap().median, 0.25);
            assert!((report.results[0].spread.median - figure).abs() < 1e-9);
            assert_eq!(report.results[0].ratio.as_ref().unwrap().median, 2.0);
            assert!(report.results[1].ratio.is_none());
        }
    }
}
