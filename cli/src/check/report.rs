//! What the check found, for people and as JSON.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::case::{Case, Outcome, Verdict};
use super::subject::Subject;
use crate::text::{self, BAD, BOLD, DIM, DOUBTFUL, GOOD};

/// How many lines of the plugin's output a failure shows.
const LAST_LINES: usize = 4;

#[derive(Serialize)]
pub struct Report {
    passed: usize,
    failed: usize,
    skipped: usize,
    tables: Vec<TableReport>,
}

#[derive(Serialize)]
pub struct TableReport {
    table: String,
    library: PathBuf,
    pub cases: Vec<CaseReport>,
}

#[derive(Serialize)]
pub struct CaseReport {
    case: String,
    pub verdict: Verdict,
    rule: &'static str,
    detail: Option<String>,
    output: Vec<String>,
}

impl Report {
    pub fn new(tables: Vec<TableReport>) -> Self {
        let count =
            |verdict| tables.iter().flat_map(|it| &it.cases).filter(|it| it.verdict == verdict).count();
        let [passed, failed, skipped] = [Verdict::Passed, Verdict::Failed, Verdict::Skipped].map(count);
        Self { passed, failed, skipped, tables }
    }

    pub fn is_success(&self) -> bool {
        self.failed == 0 && self.passed > 0
    }
}

impl TableReport {
    pub fn new(subject: &Subject) -> Self {
        Self { table: subject.name().into(), library: subject.library.clone(), cases: Vec::new() }
    }
}

impl CaseReport {
    pub fn new(name: String, case: &Case, outcome: Outcome, verbose: bool) -> Self {
        let Outcome { verdict, detail, output } = outcome;
        let lines: Vec<_> = output.lines().filter(|line| !line.trim().is_empty()).collect();
        let shown = match verdict {
            _ if verbose => lines.len(),
            Verdict::Failed => LAST_LINES.min(lines.len()),
            _ => 0,
        };
        let output = lines[lines.len() - shown..].iter().map(|line| line.trim().to_owned()).collect();
        Self { case: name, verdict, rule: case.rule, detail, output }
    }
}

/// The last line. Tables and cases are printed as they come.
impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { passed, failed, skipped, .. }, style) =
            (self, if self.is_success() { GOOD } else { BAD });
        let note = if passed + failed == 0 { ": nothing was checked" } else { "" };
        writeln!(out, "\n{style}{passed} passed, {failed} failed, {skipped} skipped{note}{style:#}")
    }
}

impl fmt::Display for TableReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{BOLD}{}{BOLD:#} in {}", self.table, text::tame(&self.library.to_string_lossy()))
    }
}

impl fmt::Display for CaseReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (style, word, lead) = match self.verdict {
            Verdict::Passed => (GOOD, "ok", ""),
            Verdict::Failed => (BAD, "FAILED", "           Seen: "),
            Verdict::Skipped => (DOUBTFUL, "skipped", "           Why: "),
        };
        writeln!(out, "  {style}{word:<8}{style:#} {}", self.case)?;
        if self.verdict == Verdict::Failed {
            out.write_str(&text::wrap("           Rule: ", self.rule))?;
        }
        self.detail.iter().try_for_each(|detail| out.write_str(&text::wrap(lead, &text::tame(detail))))?;
        self.output.iter().try_for_each(|line| writeln!(out, "           {DIM}| {}{DIM:#}", text::tame(line)))
    }
}
