//! A figure that was measured several times.

use std::fmt;

/// It prints as its median and range, to the precision asked for.
pub struct Spread(Vec<f64>);

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted = Vec::from_iter(values);
        sorted.sort_by(f64::total_cmp);
        Self(sorted)
    }

    /// Round by round.
    pub fn of_ratios(ours: &[f64], theirs: &[f64]) -> Self {
        Self::of(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs))
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (digits, width) = (out.precision().unwrap_or(2), out.width().unwrap_or(0));
        let (median, least, most) = (self.0[self.0.len() / 2], self.0[0], self.0[self.0.len() - 1]);
        write!(out, "{:width$}", format!("{median:.digits$} ({least:.digits$} to {most:.digits$})"))
    }
}

/// Prints Braid's samples beside the peer's.
pub fn print_beside(what: &str, peer: &str, [ours, theirs]: &[Vec<f64>; 2]) {
    let [braid, other] = [ours, theirs].map(|samples| Spread::of(samples.iter().copied()));
    println!("  {what:26} Braid {braid:28.1} {peer} {other:28.1} ratio {}", Spread::of_ratios(ours, theirs));
}

/// Braid's results and the peer's, from rounds in which they take turns to go first.
pub fn in_turns<T>(rounds: usize, mut measure: impl FnMut(bool) -> T) -> [Vec<T>; 2] {
    let mut results = [Vec::new(), Vec::new()];
    for side in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
        results[side].push(measure(side == 0));
    }
    results
}
