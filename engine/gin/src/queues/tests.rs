use fastrand::Rng;

use super::*;
use crate::descriptor::tests::encode;
use crate::descriptor::{Operation, Source};
use crate::shape::Request;
use crate::shape::tests::REQUEST;

const RANKS: usize = 3;
const WINDOW: Spot = Spot { handle: 1, offset: 0 };
const NEAR_THE_WRAP: u32 = u32::MAX - 2;
const VALUES: u64 = 2;
const SIGNALS: u64 = 3;
const INCREMENT: Add = Add { amount: 1, strong: true };

/// Finishes operations only when told to.
#[derive(Default)]
struct Network {
    /// By peer: each operation's source, destination and signal.
    started: [Vec<(Spot, Spot, Option<Spot>)>; RANKS],
    finished: [usize; RANKS],
}

impl Carrier for Network {
    fn put(
        &mut self,
        peer: usize,
        from: Spot,
        to: Spot,
        _: usize,
        signal: Option<(Spot, Add)>,
    ) -> Result<u64> {
        self.started[peer].push((from, to, signal.map(|signal| signal.0)));
        Ok(self.started[peer].len() as u64)
    }

    fn get(&mut self, peer: usize, from: Spot, to: Spot, len: usize) -> Result<u64> {
        self.put(peer, from, to, len, None)
    }

    fn flush(&mut self) -> Result<u64> {
        self.get(0, WINDOW, WINDOW, 0)
    }

    fn is_done(&self, peer: usize, ticket: u64) -> bool {
        ticket <= self.finished[peer] as u64
    }
}

/// Rank 0's memory, and its kernels' side of it.
struct Gpu {
    shape: Shape,
    slots: Vec<Slot>,
    consumed: Vec<AtomicU32>,
    counters: Vec<AtomicU64>,
    values: Vec<AtomicU64>,
    produced: Vec<AtomicU32>,
}

fn zeroed<T: Default>(count: usize) -> Vec<T> {
    std::iter::repeat_with(T::default).take(count).collect()
}

impl Gpu {
    fn new(request: Request) -> (Self, Queues, Network) {
        let shape = Shape::new(&request, 0, RANKS, None).unwrap();
        let indices = shape.consumer_index(shape.contexts, 0);
        let gpu = Self {
            shape,
            slots: zeroed(shape.slots()),
            consumed: zeroed(indices),
            counters: zeroed(shape.counter(shape.contexts, 0)),
            values: zeroed(shape.slots()),
            produced: zeroed(indices),
        };
        let mut queues = Queues::new(shape, 0..shape.contexts);
        for (queue, head) in queues.queues.iter_mut().zip(&mut queues.heads) {
            (queue.taken, queue.finished) = (NEAR_THE_WRAP, NEAR_THE_WRAP);
            *head = queue.head(shape.depth);
        }
        gpu.consumed
            .iter()
            .chain(&gpu.produced)
            .for_each(|index| index.store(NEAR_THE_WRAP, Ordering::Relaxed));
        (gpu, queues, Network::default())
    }

    fn board(&self) -> Board<'_> {
        let Self { slots, consumed, counters, values, .. } = self;
        Board { slots, consumed, counters, values, values_handle: VALUES, signals_handle: SIGNALS }
    }

    fn unfinished(&self, context: usize, peer: usize) -> usize {
        let read =
            |indices: &[AtomicU32]| indices[self.shape.consumer_index(context, peer)].load(Ordering::Relaxed);
        read(&self.produced).wrapping_sub(read(&self.consumed)) as usize
    }

    /// Posts if there is a credit.
    fn post(&self, context: usize, peer: usize, operation: Operation) -> bool {
        let free = self.unfinished(context, peer) < self.shape.depth;
        if free {
            let index =
                self.produced[self.shape.consumer_index(context, peer)].fetch_add(1, Ordering::Relaxed);
            let slot = &self.slots[self.shape.first_slot(context, peer) + index as usize % self.shape.depth];
            let words = encode(operation, self.shape.layout, &mut Rng::with_seed(index.into()));
            slot.iter().zip(words).for_each(|(word, value)| word.store(value, Ordering::Relaxed));
        }
        free
    }

    fn pass(&self, queues: &mut Queues, network: &mut Network) -> Result<()> {
        queues.sweep(&self.board(), false);
        let drained = queues.drain(&self.board(), network);
        queues.retire(&self.board(), network);
        drained
    }
}

fn put(signal: Option<usize>, counter: Option<usize>) -> Operation {
    let signal = signal.map(|signal| (signal, INCREMENT));
    Operation::Put { from: Source::Window(WINDOW), to: WINDOW, len: 8, signal, counter }
}

#[test]
fn random_traffic_is_reported_in_order_and_only_once_finished_across_the_wrap() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let (gpu, mut queues, mut network) =
            Gpu::new(Request { contexts: 3, depth: 1 << (seed % 5), ..REQUEST });
        // By context and peer: how many were posted, and how many the network has finished.
        let (mut posted, mut finished) = ([[0; RANKS]; 3], [[0; RANKS]; 3]);
        let mut counted = [0; 3];
        for _ in 0..3000 {
            let (context, peer) = (random.usize(..3), random.usize(..RANKS));
            for _ in 0..random.usize(..4) {
                let number = posted[context][peer] as u64;
                let to = Spot { handle: context as u64, offset: number };
                let (signal, counter) = (Some((2, INCREMENT)), number.is_multiple_of(3).then_some(1));
                let operation = Operation::Put { from: Source::Value(!number), to, len: 8, signal, counter };
                posted[context][peer] += usize::from(gpu.post(context, peer, operation));
            }
            let peer = random.usize(..RANKS);
            for &(from, to, signal) in
                network.started[peer][network.finished[peer]..].iter().take(random.usize(..5))
            {
                let [context, slot] = [to.handle, from.offset / 8].map(|it| usize::try_from(it).unwrap());
                assert_eq!(to.offset, finished[context][peer] as u64, "a queue is drained in order");
                assert_eq!(gpu.values[slot].load(Ordering::Relaxed), !to.offset, "a value lasts to the end");
                assert_eq!(signal, Some(Spot { handle: SIGNALS, offset: (to.handle * 4 + 2) * 8 }));
                counted[context] += u64::from(to.offset.is_multiple_of(3));
                finished[context][peer] += 1;
                network.finished[peer] += 1;
            }
            gpu.pass(&mut queues, &mut network).unwrap();
            for (context, peer) in (0..3).flat_map(|context| (0..RANKS).map(move |peer| (context, peer))) {
                assert!(gpu.unfinished(context, peer) >= posted[context][peer] - finished[context][peer]);
                assert_eq!(
                    gpu.counters[gpu.shape.counter(context, 1)].load(Ordering::Relaxed),
                    counted[context]
                );
            }
        }
        network.finished = [usize::MAX; RANKS];
        gpu.pass(&mut queues, &mut network).unwrap();
        assert!(!queues.in_flight() && queues.mark(&gpu.board()).is_empty());
        assert!(queues.queues.iter().all(|queue| queue.finished < 10_000), "every index wrapped");
    }
}

#[test]
fn queues_to_a_busy_peer_take_turns_in_long_runs_and_hold_up_no_other_peer() {
    const CONTEXTS: usize = 20;
    let (gpu, mut queues, mut network) = Gpu::new(Request { contexts: CONTEXTS, ..REQUEST });
    for round in 1..=2 * CONTEXTS {
        (0..CONTEXTS).for_each(|context| while gpu.post(context, 1, put(Some(0), None)) {});
        assert!(gpu.post(round % CONTEXTS, 2, put(None, None)));
        (0..2).for_each(|_| gpu.pass(&mut queues, &mut network).unwrap());
        assert_eq!(network.started[1].len() - network.finished[1], BACKLOG as usize);
        assert_eq!(network.started[2].len(), round);
        network.finished[1] += BATCH as usize;
    }
    let runs: Vec<_> = network.started[1].chunk_by(|one, next| one.2 == next.2).collect();
    assert!(runs.iter().all(|run| run.len() == BATCH as usize));
    let signals: std::collections::BTreeSet<_> =
        runs[..CONTEXTS].iter().map(|run| run[0].2.unwrap().offset).collect();
    assert_eq!(signals.len(), CONTEXTS, "each had a turn before any had two");
}

#[test]
fn one_pass_drains_a_burst_and_then_the_queue_cools() {
    let (gpu, mut queues, mut network) = Gpu::new(REQUEST);
    (0..200).for_each(|_| assert!(gpu.post(128, 1, put(None, None))));
    gpu.pass(&mut queues, &mut network).unwrap();
    assert_eq!((network.started[1].len(), queues.hot.len()), (200, 1));
    (0..COOLING).for_each(|_| gpu.pass(&mut queues, &mut network).unwrap());
    assert!(queues.hot.is_empty());
}

#[test]
fn every_one_of_many_queues_is_found_even_one_that_the_stride_rules_out() {
    let (gpu, mut queues, mut network) = Gpu::new(Request { contexts: 700, depth: 2, stride: 2, ..REQUEST });
    (0..5).for_each(|_| gpu.pass(&mut queues, &mut network).unwrap());
    for (context, peer) in (0..700).flat_map(|context| (0..RANKS).map(move |peer| (context, peer))) {
        gpu.post(context, peer, put(None, None));
    }
    (0..4).for_each(|_| gpu.pass(&mut queues, &mut network).unwrap());
    assert_eq!(network.started.each_ref().map(Vec::len), [700, 0, 700]);
    (0..3 * STRAY_SWEEPS).for_each(|_| gpu.pass(&mut queues, &mut network).unwrap());
    assert_eq!(network.started[1].len(), 700);
}

#[test]
fn a_flush_on_a_peers_queue_keeps_its_place_there() {
    let (gpu, mut queues, mut network) = Gpu::new(REQUEST);
    for operation in [put(None, None), Operation::Flush, put(None, None)] {
        gpu.post(0, 1, operation);
    }
    for (finished, unfinished) in [([1, 0, 0], 3), ([1, 1, 0], 1), ([1, 2, 0], 0)] {
        network.finished = finished;
        gpu.pass(&mut queues, &mut network).unwrap();
        assert_eq!(gpu.unfinished(0, 1), unfinished);
    }
}

#[test]
fn an_index_beyond_the_context_is_refused_and_never_reported_done() {
    for (operation, why) in [(put(Some(4), None), "signal 4"), (put(None, Some(2)), "counter 2")] {
        let (gpu, mut queues, mut network) = Gpu::new(REQUEST);
        network.finished = [usize::MAX; RANKS];
        gpu.post(5, 2, put(Some(3), Some(1)));
        gpu.post(5, 2, operation);
        let error = gpu.pass(&mut queues, &mut network).unwrap_err().to_string();
        assert!(error.contains("context 5, from rank 0 to rank 2") && error.contains(why), "{error}");
        assert_eq!((network.started[2].len(), gpu.unfinished(5, 2)), (1, 1));
    }
}

#[test]
fn a_mark_covers_what_was_posted_before_it_and_discarding_frees_a_full_queue() {
    let (gpu, mut queues, mut network) = Gpu::new(Request { depth: 4, ..REQUEST });
    (0..2).for_each(|_| assert!(gpu.post(1, 1, put(None, Some(0)))));
    let marks = queues.mark(&gpu.board());
    while gpu.post(1, 1, put(None, None)) {}
    for finished in 0..=2 {
        assert!(!queues.has_finished(&marks));
        network.finished[1] = finished;
        gpu.pass(&mut queues, &mut network).unwrap();
    }
    assert!(queues.has_finished(&marks));
    while gpu.post(1, 1, put(None, None)) {}
    assert!(queues.discard(&gpu.board()) && !queues.discard(&gpu.board()));
    assert_eq!(gpu.unfinished(1, 1), 0);
}
