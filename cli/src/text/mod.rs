//! Figures, names and lists as people read them.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};

mod progress;
mod table;

pub use progress::Progress;
pub use table::Table;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default().bold();

/// A list names this many, and counts the rest.
const NAMED: usize = 6;
const COLUMNS: usize = 100;

/// Prints `text`, with its colours only on a terminal. A reader that has had enough is no error.
pub fn print(text: impl Display) -> Result<()> {
    unless_closed(anstream::stdout().lock().write_all(text.to_string().as_bytes())).context("could not print")
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)? + "\n")
}

pub fn unless_closed(written: std::io::Result<()>) -> std::io::Result<()> {
    written.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

/// `name`, with what would steer a terminal or reorder a line spelt out.
pub fn tame(name: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    name.chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// `text` broken between words, with `first` before its first line and as many spaces before the others.
pub fn wrap(first: &str, text: &str) -> String {
    let indent = first.chars().count();
    let (mut lines, mut column) = (first.to_owned(), indent);
    for word in text.split(' ') {
        let width = word.chars().count();
        if column > indent && column + 1 + width > COLUMNS {
            lines += &format!("\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            lines.push(' ');
            column += 1;
        }
        lines += word;
        column += width;
    }
    lines + "\n"
}

/// Three significant digits, in the largest unit that fits.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.abs() >= step - 0.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals = usize::from(value.abs() < 99.95) + usize::from(value.abs() < 9.995);
    format!("{value:.*} {}", if value.fract() == 0.0 { 0 } else { decimals }, units[unit])
}

pub fn time(nanos: i64) -> String {
    match nanos / 1_000_000_000 {
        seconds @ 3600.. => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds @ 120.. => format!("{} min {} s", seconds / 60, seconds % 60),
        _ => scaled(nanos as f64, 1000.0, &["ns", "us", "ms", "s"]),
    }
}

/// A time that came of a mean or a sum.
#[allow(clippy::cast_possible_truncation, reason = "the cast saturates")]
pub fn span(nanos: f64) -> String {
    time(nanos as i64)
}

pub fn size(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB"])
}

pub fn rate(bytes_a_second: f64) -> String {
    scaled(bytes_a_second, 1000.0, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

pub fn number(value: u64) -> String {
    match value {
        0..1000 => value.to_string(),
        _ => format!("{},{:03}", number(value / 1000), value % 1000),
    }
}

/// "1 rank", "1,024 ranks", "2 processes".
pub fn count(how_many: impl TryInto<u64>, noun: &str) -> String {
    match how_many.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        many => format!("{} {noun}{}", number(many), if noun.ends_with('s') { "es" } else { "s" }),
    }
}

/// "a", "a and b", "a, b, c, d, e, f and 9 more".
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let mut named: Vec<_> = items.by_ref().take(NAMED).map(|item| item.to_string()).collect();
    named.extend(Some(items.count()).filter(|&rest| rest > 0).map(|rest| format!("{rest} more")));
    match named.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => named.concat(),
    }
}

/// "rank 2", "ranks 0, 1 and 3", "ranks 0-699 and 701-1023".
pub fn ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    let mut ranks = Vec::from_iter(ranks);
    ranks.sort_unstable();
    ranks.dedup();
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{first}-{last}")],
        _ => run.iter().map(u32::to_string).collect(),
    });
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, list(runs))
}

/// A flag's value in seconds.
pub fn parse_period(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).context("it must be from 0.1 to 86400 seconds")
}

pub fn capital(sentence: &str) -> String {
    let mut rest = sentence.chars();
    rest.next().into_iter().flat_map(char::to_uppercase).chain(rest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_and_a_fitting_unit() {
        let times = [0, 999_600, 20_140_000, 61_000_000_000, 7_380_000_000_000].map(time);
        assert_eq!(times, ["0 ns", "1.00 ms", "20.1 ms", "61 s", "2 h 3 min"]);
        assert_eq!([size(4), size(256 << 10), size(400_013)], ["4 B", "256 KiB", "391 KiB"]);
        assert_eq!(count(1_024_005, "process"), "1,024,005 processes");
    }

    #[test]
    fn many_ranks_make_a_short_list() {
        assert_eq!(ranks([3, 0, 1]), "ranks 0, 1 and 3");
        assert_eq!(ranks((0..1024).filter(|&rank| rank != 700)), "ranks 0-699 and 701-1023");
        assert_eq!(ranks((0..20).step_by(2)), "ranks 0, 2, 4, 6, 8, 10 and 4 more");
    }

    #[test]
    fn a_name_cannot_steer_the_terminal() {
        assert_eq!(tame("é\x1b[2J\n\u{9b}\u{202e}"), r"é\u{1b}[2J\n\u{9b}\u{202e}");
    }
}
