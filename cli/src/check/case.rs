//! A rule, the test of it, and how that test ends.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::child;
use super::subject::Subject;

/// Each table's first case. If it does not pass, the others could only say the same.
pub const LOAD: &str = "load";

pub struct Case {
    pub name: &'static str,
    /// What NCCL expects, in words for the plugin's author.
    pub rule: &'static str,
    pub test: fn(&Subject) -> Result<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
}

pub struct Outcome {
    pub verdict: Verdict,
    /// What went wrong, or why the case does not apply.
    pub detail: Option<String>,
    /// What the plugin logged and printed.
    pub output: String,
}

#[derive(Debug)]
struct Skip(String);

impl fmt::Display for Skip {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl std::error::Error for Skip {}

/// The error that ends a case which does not apply to this plugin, or cannot run on this host.
pub fn skip(why: impl fmt::Display) -> anyhow::Error {
    Skip(why.to_string()).into()
}

impl Case {
    pub fn run_apart(&self, subject: &Subject) -> Result<Outcome> {
        let ended = child::run(subject.options.timeout, || match (self.test)(subject) {
            Ok(()) => (Verdict::Passed, None),
            Err(error) => match error.downcast::<Skip>() {
                Ok(Skip(why)) => (Verdict::Skipped, Some(why)),
                Err(error) => (Verdict::Failed, Some(format!("{error:#}"))),
            },
        })?;
        let (verdict, detail) = ended.answer.unwrap_or_else(|how| (Verdict::Failed, Some(how)));
        Ok(Outcome { verdict, detail, output: ended.output })
    }
}
