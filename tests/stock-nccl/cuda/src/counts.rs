//! What plugins have asked of the driver: each call by its name, and a few sums.

use std::collections::BTreeMap;

use parking_lot::Mutex;

static COUNTS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());

pub fn add(name: &'static str, amount: usize) {
    *COUNTS.lock().entry(name).or_default() += amount;
}

pub fn get(name: &str) -> usize {
    COUNTS.lock().get(name).copied().unwrap_or(0)
}

/// `name=count` for each that is not zero.
pub fn all() -> String {
    Vec::from_iter(COUNTS.lock().iter().map(|(name, count)| format!("{name}={count}"))).join(" ")
}
