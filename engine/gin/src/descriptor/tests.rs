use fastrand::Rng;

use super::*;

/// Writes an operation as a kernel does: the fields that it uses, over garbage.
pub(crate) fn encode(operation: Operation, layout: Layout, random: &mut Rng) -> [u64; SLOT_WORDS] {
    let mut draft = Draft(std::array::from_fn(|_| random.u64(..) | 1));
    draft.set(0, 1..5, layout as u64);
    let code = match operation {
        Operation::Put { from, to, len, signal, counter } => {
            draft.set(0, 7..64, len as u64);
            draft.spot(3, to);
            let counted = counter.map_or(0, |counter| {
                draft.set(5, 1..24, counter as u64);
                COUNTER
            });
            let signalled = signal.map_or(0, |(index, add)| {
                draft.set(5, 24..48, index as u64);
                draft.add(add, layout)
            });
            PUT | counted | signalled | draft.source(from, len)
        }
        Operation::Signal { at, add } => {
            draft.spot(1, at);
            WINDOW_SIGNAL | draft.add(add, layout)
        }
        Operation::Get { from, to, len } => {
            draft.set(0, 7..64, len as u64);
            draft.spot(1, from);
            draft.spot(3, to);
            GET
        }
        Operation::Flush => FLUSH,
    };
    draft.set(7, 8..24, code);
    draft.0
}

struct Draft([u64; SLOT_WORDS]);

impl Draft {
    fn set(&mut self, word: usize, bits: std::ops::Range<u32>, value: u64) {
        for (from, to) in bits.enumerate() {
            self.0[word] = self.0[word] & !(1 << to) | (value >> from & 1) << to;
        }
    }

    fn spot(&mut self, word: usize, spot: Spot) {
        self.set(word, 1..64, spot.offset);
        self.set(word + 1, 1..64, spot.handle);
    }

    fn source(&mut self, source: Source, len: usize) -> u64 {
        match source {
            Source::Window(spot) => self.spot(1, spot),
            Source::Value(value) => {
                self.set(1, 8..if len > 4 { 56 } else { 40 }, value);
                self.set(2, 8..if len > 6 { 24 } else { 8 }, value >> 48);
            }
        }
        if matches!(source, Source::Value(_)) { VALUE } else { 0 }
    }

    fn add(&mut self, add: Add, layout: Layout) -> u64 {
        if layout == Layout::Second {
            self.set(6, 1..2, add.strong.into());
        }
        if add.amount == 1 {
            return INCREMENT;
        }
        self.set(5, 48..64, add.amount);
        self.set(6, 8..56, add.amount >> 16);
        ADD
    }
}

fn any_operation(layout: Layout, random: &mut Rng) -> Operation {
    let [from, to] = [(); 2].map(|()| Spot { handle: random.u64(..1 << 63), offset: random.u64(..1 << 63) });
    let amount = if random.bool() { 1 } else { random.u64(..) };
    let add = Add { amount, strong: layout == Layout::First || random.bool() };
    let signal = random.bool().then(|| (random.usize(..1 << 24), add));
    let counter = random.bool().then(|| random.usize(..1 << 23));
    let len = random.usize(..=1 << 30);
    match random.u8(..5) {
        0 => Operation::Put { from: Source::Window(from), to, len, signal, counter },
        1 => Operation::Put { from: Source::Value(random.u64(..)), to, len: 8, signal, counter },
        2 => Operation::Signal { at: from, add },
        3 => Operation::Get { from, to, len },
        _ => Operation::Flush,
    }
}

fn decode(words: [u64; SLOT_WORDS], layout: Layout) -> Result<Operation, Malformed> {
    Descriptor::take(&words.map(AtomicU64::new)).expect("every word is marked").decode(layout)
}

#[test]
fn any_operation_reads_back_whatever_its_unused_fields_hold() {
    let mut random = Rng::with_seed(1);
    for layout in [Layout::First, Layout::Second].repeat(20_000) {
        let operation = any_operation(layout, &mut random);
        assert_eq!(decode(encode(operation, layout, &mut random), layout), Ok(operation));
    }
}

#[test]
fn a_slot_is_taken_only_when_whole_in_whatever_order_its_words_land() {
    let mut random = Rng::with_seed(2);
    let slot = Slot::default();
    for _ in 0..2000 {
        let operation = any_operation(Layout::Second, &mut random);
        let mut words: Vec<_> =
            encode(operation, Layout::Second, &mut random).into_iter().zip(&slot).collect();
        random.shuffle(&mut words);
        for (value, word) in words {
            assert!(Descriptor::take(&slot).is_none());
            word.store(value, Ordering::Relaxed);
        }
        assert_eq!(Descriptor::take(&slot).unwrap().decode(Layout::Second), Ok(operation));
    }
}

#[test]
fn of_all_codes_only_those_that_device_code_builds_are_operations() {
    let mut draft = Draft([1; SLOT_WORDS]);
    draft.set(0, 1..5, 2);
    let accepted: Vec<u64> = (0..1 << 16)
        .filter(|&code| {
            draft.set(7, 8..24, code);
            decode(draft.0, Layout::Second).is_ok()
        })
        .collect();
    assert_eq!(accepted, [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 40, 48, 64, 128]);
}

#[test]
fn another_version_or_too_many_bytes_is_refused() {
    let mut random = Rng::with_seed(3);
    let to = Spot { handle: 1, offset: 0 };
    let mut put = |from, len, layout| {
        let operation = Operation::Put { from, to, len, signal: None, counter: None };
        decode(encode(operation, layout, &mut random), Layout::Second).unwrap_err()
    };
    assert_eq!(put(Source::Value(0), 8, Layout::First), Malformed::Version { found: 1, expected: 2 });
    assert_eq!(put(Source::Value(0), 9, Layout::Second), Malformed::Length(9, 8));
    assert_eq!(put(Source::Window(to), 1 << 31, Layout::Second), Malformed::Length(1 << 31, 1 << 30));
}
