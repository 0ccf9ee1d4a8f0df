//! Streams and events. Each stream runs its tasks in order on a thread of its own.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, mpsc};

use parking_lot::{Condvar, Mutex};

use crate::api::{Error, Result};
use crate::rules;

/// Live objects by their handle. A handle is never used twice, so a stale one is an error.
pub struct Handles<T>(Mutex<BTreeMap<usize, T>>);

impl<T: Clone> Handles<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn add(&self, object: T) -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.0.lock().insert(handle, object);
        handle
    }

    pub fn get(&self, handle: usize) -> Result<T> {
        self.0.lock().get(&handle).cloned().ok_or(Error::InvalidHandle)
    }

    pub fn holds(&self, handle: usize) -> bool {
        self.0.lock().contains_key(&handle)
    }

    pub fn remove(&self, handle: usize) -> Result<T> {
        self.0.lock().remove(&handle).ok_or(Error::InvalidHandle)
    }
}

pub static STREAMS: Handles<Arc<Stream>> = Handles::new();
pub static EVENTS: Handles<Arc<Event>> = Handles::new();

/// Some work, and what to set after it.
type Task = (Box<dyn FnOnce() + Send>, Arc<Done>);

#[derive(Default)]
pub struct Stream {
    /// The thread starts with the first task, and ends after the last once the stream is dropped.
    worker: Mutex<Option<mpsc::Sender<Task>>>,
    last: Event,
}

static DEFAULT: LazyLock<Arc<Stream>> = LazyLock::new(Arc::default);

/// 0 to 2 are CUDA's names for the default stream.
fn find(handle: usize) -> Result<Arc<Stream>> {
    if handle <= 2 { Ok(DEFAULT.clone()) } else { STREAMS.get(handle) }
}

/// The stream behind a handle that a caller gave.
pub fn of(handle: usize) -> Result<Arc<Stream>> {
    if handle <= 2 {
        rules::note_device_sync("it uses the default stream, which waits for others")?;
    }
    find(handle).or_else(|error| rules::require(false, error, "there is no such stream").and(Err(error)))
}

pub fn wait_for(handle: usize) -> Result<()> {
    find(handle).map(|stream| stream.pending().wait())
}

pub fn synchronize_all() -> Result<()> {
    rules::note_device_sync("it waits for the device")?;
    let streams: Vec<_> = STREAMS.0.lock().values().cloned().collect();
    streams.iter().chain([&*DEFAULT]).for_each(|stream| stream.pending().wait());
    Ok(())
}

impl Stream {
    pub fn push(&self, task: impl FnOnce() + Send + 'static) {
        let mut worker = self.worker.lock();
        let done = Arc::<Done>::default();
        self.last.record(done.clone());
        worker.get_or_insert_with(start_worker).send((Box::new(task), done)).expect("the worker outlives us");
    }

    /// Set when all the tasks so far have run.
    pub fn pending(&self) -> Arc<Done> {
        self.last.pending()
    }
}

fn start_worker() -> mpsc::Sender<Task> {
    let (sender, tasks) = mpsc::channel::<Task>();
    let work = move || {
        for (task, done) in tasks {
            task();
            done.set();
        }
    };
    std::thread::Builder::new().name("sim-stream".into()).spawn(work).expect("a thread for the stream");
    sender
}

/// The point in a stream that was last recorded.
pub struct Event(Mutex<Arc<Done>>);

impl Default for Event {
    fn default() -> Self {
        Self(Mutex::new(Arc::new(Done { flag: true.into(), ..Done::default() })))
    }
}

impl Event {
    pub fn record(&self, point: Arc<Done>) {
        *self.0.lock() = point;
    }

    pub fn pending(&self) -> Arc<Done> {
        self.0.lock().clone()
    }
}

/// Whether one task has run.
#[derive(Default)]
pub struct Done {
    flag: AtomicBool,
    waiting: Mutex<()>,
    changed: Condvar,
}

impl Done {
    fn set(&self) {
        let _waiting = self.waiting.lock();
        self.flag.store(true, Ordering::Release);
        self.changed.notify_all();
    }

    pub fn query(&self) -> Result<()> {
        if self.flag.load(Ordering::Acquire) { Ok(()) } else { Err(Error::NotReady) }
    }

    pub fn wait(&self) {
        self.changed.wait_while(&mut self.waiting.lock(), |()| self.query().is_err());
    }
}
