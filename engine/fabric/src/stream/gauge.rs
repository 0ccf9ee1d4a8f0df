//! A stream, for the records. The kernel does the counting, so its bytes include Braid's headers.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use braid_ffi::net::{traffic, unanswered_for};
use braid_record::{Strand, StrandSample, StrandState};

use crate::records::{self, Book, Gauge, Recorder};
use crate::setup::Ends;

/// Dropping it takes the last counts.
pub(super) struct Recorded {
    book: Arc<Book>,
    sockets: Arc<Sockets>,
}

struct Sockets {
    all: Vec<Arc<TcpStream>>,
    sending: bool,
    has_failed: AtomicBool,
}

impl Recorded {
    pub fn new(recorder: &Recorder, ends: &Ends, all: &[Arc<TcpStream>]) -> Self {
        let strands =
            (0..).zip(all).map(|(lane, _)| Strand { lane, ..records::socket_strand(ends) }).collect();
        let sockets =
            Arc::new(Sockets { all: all.to_vec(), sending: ends.sending, has_failed: false.into() });
        Self { book: recorder.open(strands, Arc::<Sockets>::downgrade(&sockets)), sockets }
    }

    pub fn note_failure(&self, why: &str, peer_ended: bool) {
        self.sockets.has_failed.store(true, Ordering::Relaxed);
        self.book.note_failure(why, peer_ended);
    }
}

impl Gauge for Sockets {
    fn read(&self, samples: &mut [StrandSample]) -> Option<()> {
        let has_failed = self.has_failed.load(Ordering::Relaxed);
        for (socket, sample) in self.all.iter().zip(samples) {
            let traffic = traffic(socket);
            sample.state = if has_failed { StrandState::Failed } else { StrandState::Live };
            sample.bytes = if self.sending { traffic.acknowledged } else { traffic.received };
            (sample.waiting_bytes, sample.resent_bytes) = (traffic.waiting, traffic.resent);
            sample.silence = unanswered_for(socket).as_nanos().try_into().unwrap_or(u64::MAX);
        }
        Some(())
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        self.book.close(|samples| _ = self.sockets.read(samples));
    }
}
