//! NCCL's LL and LL128 protocols: the GPU finds data by flags inside it, and NCCL calls the completion
//! optional.

use std::collections::VecDeque;
use std::hint::spin_loop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use braid_host::{Buffer, wait};

use super::{Route, braid, stays_pending};

const SLOTS: usize = 8;
const SLOT_BYTES: usize = 64 << 10;
const ROUNDS: usize = 12;
/// What a slot is overwritten with once it is consumed. Its flag is no message's.
const REUSED: u64 = u64::MAX;

/// A message is lines of words. The top half of a line's last word is the flag, which vouches for the line.
#[derive(Clone, Copy)]
struct Message(usize);

impl Message {
    fn words_per_line(self) -> usize {
        if self.0.is_multiple_of(2) { 1 } else { 16 }
    }

    fn offset(self) -> usize {
        self.0 % SLOTS * SLOT_BYTES
    }

    fn size(self) -> usize {
        [128, 4096, SLOT_BYTES][self.0 % 3]
    }

    fn words(self, buffer: &Buffer) -> &[AtomicU64] {
        &buffer.words()[self.offset() / 8..][..self.size() / 8]
    }

    fn word(self, index: usize) -> u64 {
        ((self.0 + 1) << 32 | (index * 40_503 + self.0)) as u64
    }

    fn is_whole(self, words: &[AtomicU64], first: usize) -> bool {
        (first..).zip(words).all(|(index, word)| word.load(Relaxed) == self.word(index))
    }

    /// Reads each line as soon as its flag shows, with no word from the plugin.
    fn consume(self, buffer: &Buffer) {
        let step = self.words_per_line();
        for (first, line) in (0..).step_by(step).zip(self.words(buffer).chunks(step)) {
            let flagged = || line[step - 1].load(Acquire) >> 32 == self.word(0) >> 32;
            wait("a flag", || Ok(flagged().then_some(()))).unwrap();
            if !self.is_whole(line, first) {
                // Here a CPU plays the NIC, and the stores of one copy instruction may show out of order.
                let start = Instant::now();
                while start.elapsed() < Duration::from_micros(2) {
                    spin_loop();
                }
                assert!(self.is_whole(line, first), "message {}: a flag came before its data", self.0);
            }
        }
    }
}

pub fn an_optional_completion_is_reported_only_on_arrival(route: Route) {
    let (mut send, mut recv) = route.pair(&braid());
    let [source, target] = [(); 2].map(|()| Buffer::host(SLOTS * SLOT_BYTES).unwrap());
    let (from, to) = (send.register(&source).unwrap(), recv.register(&target).unwrap());
    let is_untouched = || target.words().iter().all(|word| word.load(Relaxed) == REUSED);
    target.words().iter().for_each(|word| word.store(REUSED, Relaxed));

    let (consumed, gpu) = (mpsc::channel(), target.clone());
    thread::spawn(move || {
        for message in (0..ROUNDS * SLOTS).map(Message) {
            message.consume(&gpu);
            consumed.0.send(()).unwrap();
        }
    });
    for round in 0..ROUNDS {
        let messages = || (round * SLOTS..).take(SLOTS).map(Message);
        let post = |message: Message| {
            let slice = to.slice(message.offset(), SLOT_BYTES);
            (message, wait("irecv", || recv.irecv_optional(slice, 0)).unwrap())
        };
        let mut receives: VecDeque<_> = messages().map(post).collect();
        stays_pending(Duration::from_millis(5), || recv.test(&mut receives[0].1));
        assert!(is_untouched(), "a slot was written after its receive was done");

        let post = |message: Message| {
            let words = message.words(&source).iter().enumerate();
            words.for_each(|(index, word)| word.store(message.word(index), Relaxed));
            send.post(from.slice(message.offset(), message.size()), 0).unwrap()
        };
        let mut sends: VecDeque<_> = messages().map(post).collect();
        wait("the round", || {
            if let Some(oldest) = sends.front_mut()
                && send.test(oldest)?.is_some()
            {
                sends.pop_front();
            }
            if let Some((message, oldest)) = receives.front_mut()
                && recv.test(oldest)?.is_some()
            {
                assert!(message.is_whole(message.words(&target), 0), "message {} was done early", message.0);
                consumed.1.recv().expect("the consumer found each line whole");
                message.words(&target).iter().for_each(|word| word.store(REUSED, Relaxed));
                receives.pop_front();
            }
            Ok((sends.is_empty() && receives.is_empty()).then_some(()))
        })
        .unwrap();
    }
    thread::sleep(Duration::from_millis(100));
    assert!(is_untouched(), "a slot was written after its receive was done");
}
