//! `braid top`: a live view of a job.

use std::io::{IsTerminal, stdout};
use std::time::Duration;

use anyhow::Result;

use crate::job::Input;
use crate::records::{Limits, Records};
use crate::text::{self, DIM};

mod frame;
mod screen;

use frame::Frame;
use screen::{Key, Screen};

/// Each frame compares the operations anew, so fewer are kept.
const LIMITS: Limits = Limits { operations: 2_000_000, ..Limits::USUAL };

/// Watch a job: its verdict, and what each rank and link is doing
///
/// Rates are over the last 5 s of each rank's records. The arrow keys, space and b scroll, and q quits. If the
/// output is not a terminal, it prints one view and ends.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    input: Input,

    /// The time between views
    #[arg(long, short = 'n', value_name = "SECONDS", default_value = "1", value_parser = text::parse_period)]
    interval: Duration,

    /// Print one view, and end
    #[arg(long)]
    once: bool,

    /// Print one view as JSON, and end
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let input = &options.input;
    if options.once || options.json || !stdout().is_terminal() {
        let records = Records::read(&input.directory, LIMITS)?;
        let jobs = input.jobs(&records)?;
        let frame = Frame::new(&records, &jobs)?;
        return if options.json { text::print_json(&frame) } else { text::print(frame) };
    }
    let mut records = Records::new(&input.directory, LIMITS);
    records.settle()?;
    let (mut screen, mut first_line) = (Screen::open()?, 0_usize);
    loop {
        let view = match records.logs().next() {
            Some(_) => Frame::new(&records, &input.jobs(&records)?)?.to_string(),
            None => {
                format!("Waiting for records in {}\n", text::tame(&input.directory.display().to_string()))
            }
        };
        let due = std::time::Instant::now() + options.interval;
        loop {
            first_line =
                screen.show(&view, first_line, &format!("{DIM}q quits, the arrow keys scroll{DIM:#}"))?;
            match screen.key(due)? {
                Some(Key::Quit) => return Ok(()),
                Some(Key::Scroll(lines)) => first_line = first_line.saturating_add_signed(lines),
                None => break,
            }
        }
        records.refresh(false)?;
    }
}
