//! What ends a batch of puts. Its layout is part of the wire format.

use super::Place;

const OFFSET_BITS: u32 = 37;

/// A signal: an amount to add to one 64-bit word of a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Add {
    at: u64,
    pub amount: u64,
}

impl Add {
    /// Windows have numbers below this.
    pub const WINDOWS: u32 = 1 << (u64::BITS - OFFSET_BITS);
    /// Signals have offsets below this.
    pub const REACH: u64 = 8 << OFFSET_BITS;

    /// The place must lie within those limits, at a multiple of 8.
    #[inline]
    pub fn new(at: Place, amount: u64) -> Self {
        Self { at: u64::from(at.window) << OFFSET_BITS | at.offset >> 3, amount }
    }

    #[inline]
    #[allow(clippy::cast_possible_truncation, reason = "27 bits are left")]
    pub fn place(self) -> Place {
        Place { window: (self.at >> OFFSET_BITS) as u32, offset: (self.at << 3) % Self::REACH }
    }

    /// Takes in a later add, if that is to the same signal.
    #[inline]
    pub fn absorb(&mut self, later: Self) -> bool {
        let same = self.at == later.at;
        if same {
            self.amount = self.amount.wrapping_add(later.amount);
        }
        same
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    /// Never zero.
    pub(super) number: u64,
    /// Its signals wait for every manifest with a number below this.
    pub(super) needs: u64,
    count: usize,
    adds: [Add; Self::ADDS],
}

impl Manifest {
    const ADDS: usize = 7;
    /// The most words that one takes.
    pub const WORDS: usize = 2 + 2 * Self::ADDS;

    #[inline]
    pub fn adds(&self) -> &[Add] {
        &self.adds[..self.count]
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.count = 0;
    }

    /// Lists a signal, or says that there is no room.
    #[inline(always)]
    pub(super) fn list(&mut self, add: Add) -> bool {
        if self.adds.get_mut(self.count.wrapping_sub(1)).is_some_and(|last| last.absorb(add)) {
            return true;
        }
        let Some(free) = self.adds.get_mut(self.count) else { return false };
        *free = add;
        self.count += 1;
        true
    }

    /// Writes its words, and tells how many. The first is never zero.
    #[inline]
    pub fn store(&self, mut store: impl FnMut(usize, u64)) -> usize {
        store(0, self.number);
        store(1, (self.number - self.needs) << 8 | self.count as u64);
        for (index, add) in self.adds().iter().enumerate() {
            store(2 + 2 * index, add.at);
            store(3 + 2 * index, add.amount);
        }
        2 + 2 * self.count
    }

    /// Reads words that a peer stored, and tells whether they are a manifest.
    #[inline]
    pub fn load(&mut self, load: impl Fn(usize) -> u64) -> bool {
        let (number, word) = (load(0), load(1));
        let count = usize::from(word.to_le_bytes()[0]);
        let Some(needs) = number.checked_sub(word >> 8).filter(|_| count <= Self::ADDS) else { return false };
        (self.number, self.needs, self.count) = (number, needs, count);
        for (index, add) in self.adds[..count].iter_mut().enumerate() {
            *add = Add { at: load(2 + 2 * index), amount: load(3 + 2 * index) };
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_furthest_signal_survives_the_wire_and_a_wrong_count_does_not() {
        let furthest = Place { window: Add::WINDOWS - 1, offset: Add::REACH - 8 };
        let mut manifest = Manifest { number: u64::MAX, needs: u64::MAX - 5, ..Manifest::default() };
        for (at, amount) in [(furthest, u64::MAX), (furthest, 3), (Place::default(), 1)] {
            assert!(manifest.list(Add::new(at, amount)));
        }
        let (mut words, mut read) = ([0; Manifest::WORDS], Manifest::default());
        assert_eq!(manifest.store(|index, word| words[index] = word), 6);
        assert!(read.load(|index| words[index]));
        assert_eq!(read, manifest);
        assert_eq!((read.adds()[0].place(), read.adds()[0].amount), (furthest, 2));
        words[1] = 8;
        assert!(!read.load(|index| words[index]));
    }
}
