//! Rows of text under a title, for the terminal and for the page.

use std::fmt;

use super::{BOLD, DIM};

pub struct Table {
    pub title: &'static str,
    /// The first `labels` columns hold names and are set to the left. The rest hold figures.
    pub labels: usize,
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
    /// A line under the rows, such as how many were left out.
    pub footer: Option<String>,
}

impl Table {
    pub fn new(title: &'static str, labels: usize, header: &'static [&'static str]) -> Self {
        Self { title, labels, header, rows: Vec::new(), footer: None }
    }

    pub fn rows<const N: usize>(self, rows: impl IntoIterator<Item = [String; N]>) -> Self {
        Self { rows: rows.into_iter().map(Vec::from).collect(), ..self }
    }

    pub fn at_most(mut self, rows: usize) -> Self {
        if self.rows.len() > rows {
            self.footer = Some(format!("and {} more", super::number((self.rows.len() - rows) as u64)));
            self.rows.truncate(rows);
        }
        self
    }

    fn line<'a>(&self, widths: &[usize], cells: impl Iterator<Item = &'a str>) -> String {
        let set = |(column, (cell, width))| match column < self.labels {
            true => format!("  {cell:<width$}"),
            false => format!("  {cell:>width$}"),
        };
        cells.zip(widths.iter().copied()).enumerate().map(set).collect::<String>().trim_end().to_owned()
    }
}

/// A table with no rows prints nothing.
impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.rows.is_empty() {
            return Ok(());
        }
        let width = |(column, name): (usize, &&str)| {
            self.rows.iter().map(|row| row[column].chars().count()).fold(name.len(), usize::max)
        };
        let widths: Vec<_> = self.header.iter().enumerate().map(width).collect();
        writeln!(out, "\n{BOLD}{}{BOLD:#}", self.title)?;
        writeln!(out, "{DIM}{}{DIM:#}", self.line(&widths, self.header.iter().copied()))?;
        for row in &self.rows {
            writeln!(out, "{}", self.line(&widths, row.iter().map(String::as_str)))?;
        }
        self.footer.iter().try_for_each(|footer| writeln!(out, "  {DIM}{footer}{DIM:#}"))
    }
}
