//! Something that is wrong or worth knowing, and what to do about it.

use std::fmt;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

use crate::text::{self, BAD, DIM, DOUBTFUL, GOOD};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A job fails, or does not get what was asked for.
    Error,
    /// A job may be slow, or fail in some uses.
    Warning,
    Note,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub severity: Severity,
    /// A stable name for scripts.
    pub topic: String,
    pub message: String,
    pub fix: String,
}

/// The gravest first, and each once.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings(Vec<Finding>);

impl Findings {
    pub fn add(
        &mut self,
        severity: Severity,
        topic: &str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        let finding = Finding { severity, topic: topic.into(), message: message.into(), fix: fix.into() };
        if !self.0.contains(&finding) {
            self.0.insert(self.0.partition_point(|it| it.severity <= severity), finding);
        }
    }

    fn count(&self, severity: Severity) -> usize {
        self.0.iter().filter(|it| it.severity == severity).count()
    }

    pub fn exit_code(&self, strict: bool) -> ExitCode {
        let failed = self.count(Severity::Error) > 0 || (strict && self.count(Severity::Warning) > 0);
        u8::from(failed).into()
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.0 {
            let (style, label) = match finding.severity {
                Severity::Error => (BAD, "error   "),
                Severity::Warning => (DOUBTFUL, "warning "),
                Severity::Note => (DIM, "note    "),
            };
            let message = text::wrap(label, &text::tame(&finding.message));
            let fix = text::wrap("        fix: ", &text::tame(&finding.fix));
            write!(out, "\n{style}{label}{style:#}{}{fix}", &message[label.len()..])?;
        }
        let [errors, warnings] = [Severity::Error, Severity::Warning].map(|it| self.count(it));
        let style = [(errors, BAD), (warnings, DOUBTFUL)].iter().find(|it| it.0 > 0).map_or(GOOD, |it| it.1);
        writeln!(
            out,
            "\n{style}{}, {}{style:#}",
            text::count(errors, "error"),
            text::count(warnings, "warning")
        )
    }
}
