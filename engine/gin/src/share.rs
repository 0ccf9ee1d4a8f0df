//! The part of a set of contexts that one thread serves: some queues, and the lane that carries them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use braid_fabric::rma::{Get, Lane, Pass, Place, Put, Signal, Window};
use nccl_plugin_api::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use crate::descriptor::{Add, Spot};
use crate::memory::Memory;
use crate::queues::{Board, Carrier, Marks, Queues};

/// How long a closing call waits for operations that kernels have already posted.
const PATIENCE: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_micros(200);

/// What came of a pass, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    Idle,
    /// Operations are in flight, or a peer's have arrived.
    Waiting,
    Worked,
}

/// The windows that a set of contexts has for itself.
#[derive(Clone, Copy)]
pub(crate) struct OwnWindows {
    pub signals: Window,
    pub values: Window,
}

pub(crate) struct Share {
    lane: Lane,
    queues: Mutex<Queues>,
    /// What an earlier closing call waited for in vain.
    overdue: Mutex<Marks>,
    failure: OnceLock<Error>,
    has_panicked: AtomicBool,
    abort_on_error: bool,
    windows: OwnWindows,
    memory: Arc<Memory>,
}

impl Share {
    pub fn new(
        lane: Lane,
        queues: Queues,
        memory: Arc<Memory>,
        windows: OwnWindows,
        abort_on_error: bool,
    ) -> Self {
        let (overdue, failure, has_panicked) = Default::default();
        Self {
            lane,
            queues: Mutex::new(queues),
            overdue,
            failure,
            has_panicked,
            abort_on_error,
            windows,
            memory,
        }
    }

    fn board(&self) -> Board<'_> {
        Board {
            slots: self.memory.slots.as_chunks().0,
            consumed: &self.memory.consumed,
            counters: &self.memory.counters,
            values: &self.memory.values,
            values_handle: self.windows.values.number().into(),
            signals_handle: self.windows.signals.number().into(),
        }
    }

    /// Takes what kernels have posted, rings one doorbell, and reports what has finished.
    pub fn pass(&self, every_queue: bool) -> Outcome {
        if self.has_panicked.load(Ordering::Relaxed) {
            return Outcome::Idle;
        }
        catch_unwind(AssertUnwindSafe(|| self.try_pass(every_queue))).unwrap_or_else(|_| {
            self.has_panicked.store(true, Ordering::Relaxed);
            self.fail(Error::new(ErrorKind::Internal, "a GIN progress thread panicked"));
            Outcome::Idle
        })
    }

    fn try_pass(&self, every_queue: bool) -> Outcome {
        let (board, mut queues) = (self.board(), self.queues.lock());
        let (mut pass, taken) = (self.lane.lock(), queues.taken);
        // After a failure nothing more is taken, but what was started finishes, and peers' signals still apply.
        if self.failure.get().is_none() {
            queues.sweep(&board, every_queue);
            queues.drain(&board, &mut pass).unwrap_or_else(|error| self.fail(error));
        }
        let Ok(busy) = pass.progress().map_err(|error| self.failure.set(error)) else { return Outcome::Idle };
        if queues.retire(&board, &pass) || queues.taken != taken {
            Outcome::Worked
        } else if busy || queues.in_flight() {
            Outcome::Waiting
        } else {
            Outcome::Idle
        }
    }

    #[cold]
    fn fail(&self, error: Error) {
        self.failure.get_or_init(|| {
            log::error!("{error}");
            if self.abort_on_error {
                log::error!("aborting, as BRAID_ABORT_ON_ERROR asks");
                std::process::abort();
            }
            error
        });
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.get().cloned().or_else(|| self.lane.failure())
    }

    pub fn taken(&self) -> u64 {
        self.queues.lock().taken
    }

    /// Lets what kernels have posted so far finish. A kernel may end without a flush, and its application then
    /// deregister at once, while a peer still waits for its last signal. Tells whether nothing is left.
    pub fn settle(shares: &[Arc<Self>]) -> bool {
        let deadline = Instant::now() + PATIENCE;
        shares.iter().filter(|share| !share.settle_by(deadline)).count() == 0
    }

    fn settle_by(&self, deadline: Instant) -> bool {
        let finished = |marks: &Marks| self.queues.lock().has_finished(marks);
        let mut overdue = self.overdue.lock();
        if finished(&overdue) {
            *overdue = self.queues.lock().mark(&self.board());
            while !finished(&overdue) && self.failure.get().is_none() && Instant::now() < deadline {
                std::thread::sleep(GLANCE);
            }
        }
        let settled = finished(&overdue);
        if settled {
            overdue.clear();
        }
        settled
    }

    /// For a share that no thread serves any more: lets a kernel that waits for a slot run on to its end.
    pub fn release_kernels(&self) {
        let deadline = Instant::now() + PATIENCE;
        while self.queues.lock().discard(&self.board()) && Instant::now() < deadline {
            std::thread::sleep(5 * GLANCE);
        }
    }
}

/// The lane checks the window and the range. No window has the number 0.
#[inline(always)]
fn place(spot: Spot) -> Place {
    Place { window: Window::from_number(spot.handle.try_into().unwrap_or(0)), offset: spot.offset }
}

impl Carrier for Pass<'_> {
    #[inline(always)]
    fn put(
        &mut self,
        peer: usize,
        from: Spot,
        to: Spot,
        len: usize,
        signal: Option<(Spot, Add)>,
    ) -> Result<u64> {
        let signal = signal.map(|(at, add)| Signal { at: place(at), add: add.amount, strong: add.strong });
        Pass::put(self, peer, Put { from: place(from), to: place(to), len, signal })
    }

    #[inline(always)]
    fn get(&mut self, peer: usize, from: Spot, to: Spot, len: usize) -> Result<u64> {
        Pass::get(self, peer, Get { from: place(from), to: place(to), len })
    }

    fn flush(&mut self) -> Result<u64> {
        Pass::flush(self, None)
    }

    #[inline(always)]
    fn is_done(&self, peer: usize, ticket: u64) -> bool {
        Pass::is_done(self, peer, ticket)
    }
}
