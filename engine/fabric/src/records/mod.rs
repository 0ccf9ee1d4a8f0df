//! Each strand's counters and failovers, as records. They are written only for a user who asked for records.
//!
//! The data path knows nothing of this. Twice a second the scribe's thread reads what connections count anyway.

mod clerk;

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use braid_record::journal::{Clock, Place, Scribe};
use braid_record::{Change, Failover, Nanos, Plugin, Strand, StrandSample, StrandState, Transport};
use parking_lot::Mutex;

use crate::settings::Recording;
use crate::setup::Ends;
use clerk::Clerk;

/// While the disk is stuck, so many new connections wait, and so many failovers of each. More are counted as lost.
const MOST_NEW_BOOKS: usize = 1 << 14;
const MOST_FAILOVERS: usize = 256;

/// Failures that come closer together than this share a flush.
const FLUSH_GAP: Nanos = 100_000_000;

static LIBRARY: Mutex<Option<Arc<Library>>> = Mutex::new(None);

/// A connection, to the scribe's thread.
pub(crate) trait Gauge: Send + Sync {
    /// Fills in each strand's counts and state. `None` if that cannot be done now.
    fn read(&self, samples: &mut [StrandSample]) -> Option<()>;
}

/// One fabric's part in its library's records.
pub(crate) struct Recorder {
    library: Arc<Library>,
    place: Place,
    /// A job that never uses the network gets no file.
    held: Once,
}

/// It outlives fabrics, so that a process has one series, of bounded size, however many communicators it makes.
struct Library {
    pid: u32,
    scribe: Scribe,
    clock: Clock,
    inbox: Arc<Mutex<Inbox>>,
    next_key: AtomicU32,
    last_hurried: AtomicU64,
}

#[derive(Default)]
struct Inbox {
    books: Vec<Arc<Book>>,
    lost: u64,
}

/// What is recorded of one end of a connection.
pub(crate) struct Book {
    strands: Vec<Strand>,
    gauge: Weak<dyn Gauge>,
    library: Arc<Library>,
    news: Mutex<News>,
}

#[derive(Default)]
struct News {
    failovers: Vec<Failover>,
    lost: u64,
    last_samples: Option<Vec<StrandSample>>,
}

impl Recorder {
    pub fn if_wanted(plugin: Plugin, settings: &Recording, variables: &[(String, String)]) -> Option<Self> {
        let names_braid = settings.profiler.as_ref().is_some_and(|name| name.contains("braid"));
        if settings.directory.is_none() && !names_braid {
            return None;
        }
        let (mut library, pid) = (LIBRARY.lock(), std::process::id());
        // A parent's thread did not come through the fork.
        std::mem::forget(library.take_if(|library| library.pid != pid));
        let library = library.get_or_insert_with(|| {
            let (clock, inbox) = (Clock::start(), Arc::<Mutex<Inbox>>::default());
            let scribe = Scribe::new(plugin, clock, Clerk::new(inbox.clone()));
            Arc::new(Library { pid, scribe, clock, inbox, next_key: 0.into(), last_hurried: 0.into() })
        });
        Some(Self { library: library.clone(), place: Place::new(settings, variables, 0), held: Once::new() })
    }

    /// Starts to record a connection. Its strands get their keys here.
    pub fn open(&self, mut strands: Vec<Strand>, gauge: Weak<dyn Gauge>) -> Arc<Book> {
        let Library { scribe, inbox, next_key, .. } = &*self.library;
        self.held.call_once(|| scribe.hold(&self.place.clone().beside_profiler()));
        let link = next_key.fetch_add(strands.len().try_into().unwrap_or(0), Ordering::Relaxed);
        for (index, strand) in (0..).zip(&mut strands) {
            (strand.key, strand.link) = (link.wrapping_add(index), link);
        }
        let (book, mut inbox) = (
            Arc::new(Book { strands, gauge, library: self.library.clone(), news: Mutex::default() }),
            inbox.lock(),
        );
        match inbox.books.len() < MOST_NEW_BOOKS {
            true => inbox.books.push(book.clone()),
            false => inbox.lost += 1,
        }
        book
    }

    /// Writes what is left. No connection may open after it.
    pub fn finish(&self) {
        if self.held.is_completed() {
            self.library.scribe.release();
        }
    }
}

/// A TCP strand between the interfaces of these ends.
pub(crate) fn socket_strand(ends: &Ends) -> Strand {
    Strand {
        transport: Transport::Tcp,
        sending: ends.sending,
        nic: ends.ours.interface.clone(),
        peer_nic: ends.theirs.interface.clone(),
        peer_host: ends.theirs.host.clone(),
        peer_pid: ends.theirs.pid,
        peer_process: ends.theirs.process,
        ..Strand::default()
    }
}

/// Gives what is known a moment to reach the disk, before the process is aborted.
pub(crate) fn flush() {
    let library = LIBRARY.lock().clone().filter(|library| library.pid == std::process::id());
    library.iter().for_each(|library| library.scribe.flush(Duration::from_secs(1)));
}

impl Book {
    fn now(&self) -> Nanos {
        self.library.clock.now()
    }

    /// Notes a change of the strand with this index. `successor` is an index too.
    pub fn note(&self, strand: u8, change: Change, cause: &str, successor: Option<u8>, pause: Option<Nanos>) {
        let key = |index: u8| self.strands[0].key.wrapping_add(index.into());
        let (time, cause, successor) = (self.now(), cause.into(), successor.map(key));
        let mut news = self.news.lock();
        match news.failovers.len() < MOST_FAILOVERS {
            true => {
                news.failovers.push(Failover { strand: key(strand), time, change, cause, successor, pause })
            }
            false => news.lost += 1,
        }
    }

    /// Notes that the connection has failed for good.
    pub fn note_failure(&self, why: &str, peer_ended: bool) {
        self.note(0, if peer_ended { Change::PeerEnded } else { Change::Failed }, why, None, None);
        // The job may well be ended before the next beat.
        let (Library { scribe, last_hurried, .. }, now) = (&*self.library, self.now());
        if now.saturating_sub(last_hurried.swap(now, Ordering::Relaxed)) > FLUSH_GAP {
            scribe.flush(Duration::ZERO);
        }
    }

    /// Takes the last counts.
    pub fn close(&self, read: impl FnOnce(&mut [StrandSample])) {
        let mut samples = vec![StrandSample::default(); self.strands.len()];
        read(&mut samples);
        for sample in &mut samples {
            (sample.time, sample.state) = (self.now(), StrandState::Closed);
            (sample.waiting_bytes, sample.silence) = (0, 0);
        }
        self.news.lock().last_samples = Some(samples);
    }
}
