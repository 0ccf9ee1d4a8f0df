//! Checked traffic with no set end, for faults to strike in.
//!
//! Both ends overwrite a buffer as soon as it is reported done, and let it rest for a window before its next
//! use. So a NIC that reads late sends wrong data, and one that writes late is found out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::Duration;

use braid_host::{Buffer, Comm, Error, RecvComm, Region, Request, Result, SendComm};
use serde::{Deserialize, Serialize};

use crate::rank::Kind;

/// The pattern of a buffer at rest.
const RESTING: u64 = u64::MAX / 2;
/// The consumer's count once it has seen a flag ahead of its data.
const TORN: usize = usize::MAX;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    /// Message sizes, used in turn.
    pub sizes: Vec<usize>,
    /// Messages in one receive, and receives in flight.
    pub group: usize,
    pub window: usize,
    pub kind: Kind,
    /// As in LL and LL128: completions are optional, nothing is flushed, and a thread finds the data by its flags.
    pub polled: bool,
}

impl Load {
    /// Empty, short and odd messages, and some that are split.
    pub fn mixed(kind: Kind) -> Self {
        Self { sizes: vec![0, 1, 4099, 70_000, 200_000], group: 1, window: 8, kind, polled: false }
    }

    pub fn of(sizes: &[usize], kind: Kind) -> Self {
        Self { sizes: sizes.into(), ..Self::mixed(kind) }
    }

    /// The payload of the first `groups`.
    pub fn bytes(&self, groups: usize) -> u64 {
        (0..groups * self.group).map(|message| self.size(message) as u64).sum()
    }

    fn size(&self, message: usize) -> usize {
        self.sizes[message % self.sizes.len()]
    }

    fn slot_len(&self) -> usize {
        (self.sizes.iter().max().unwrap() + 1).next_multiple_of(128)
    }

    fn slots(&self) -> usize {
        2 * self.window * self.group
    }

    fn offset(&self, message: usize) -> usize {
        message % self.slots() * self.slot_len()
    }

    fn messages(&self, group: usize) -> std::ops::Range<usize> {
        group * self.group..(group + 1) * self.group
    }

    fn tag(&self, message: usize) -> i32 {
        (message % self.group).try_into().unwrap()
    }
}

/// One end. The sender counts in messages, and the receiver in groups.
pub struct Stream {
    load: Load,
    region: Region,
    /// The pattern of the first message.
    seed: u64,
    in_flight: VecDeque<Request>,
    /// Requests in one group.
    requests: usize,
    retired: usize,
    last_group: usize,
    /// Whether the next message is written, at the sender, or the oldest group is in, at the receiver.
    ready: bool,
    flush: Option<Request>,
    consumed: Option<Arc<AtomicUsize>>,
}

impl Stream {
    pub fn new<End>(comm: &Comm<End>, load: &Load, number: usize) -> Result<Self> {
        let region = load.kind.register(comm, load.slots() * load.slot_len())?;
        (0..load.slots()).for_each(|slot| region.buffer().fill(load.offset(slot), load.slot_len(), RESTING));
        Ok(Self {
            load: load.clone(),
            region,
            seed: (number as u64) << 32,
            in_flight: VecDeque::new(),
            requests: load.group,
            retired: 0,
            last_group: usize::MAX,
            ready: false,
            flush: None,
            consumed: None,
        })
    }

    /// Makes it the receiving end.
    pub fn consumed(mut self) -> Self {
        self.requests = 1;
        if self.load.polled {
            let count = self.consumed.insert(Arc::default()).clone();
            let (load, buffer, seed) = (self.load.clone(), self.region.buffer().clone(), self.seed);
            thread::spawn(move || consume(&load, &buffer, seed, &count));
        }
        self
    }

    pub fn done(&self) -> usize {
        self.retired / self.requests
    }

    /// Posts no more than `groups`, or than it has already. Gives the number.
    pub fn end_at(&mut self, groups: usize) -> usize {
        self.last_group = groups.max(self.posted().div_ceil(self.requests));
        self.last_group
    }

    pub fn is_over(&self) -> bool {
        self.done() == self.last_group
    }

    fn posted(&self) -> usize {
        self.retired + self.in_flight.len()
    }

    fn may_post(&self) -> bool {
        self.in_flight.len() < self.load.window * self.requests
            && self.posted() / self.requests < self.last_group
    }

    fn retire(&mut self, messages: std::ops::Range<usize>) {
        for message in messages {
            self.region.buffer().fill(self.load.offset(message), self.load.size(message), RESTING);
        }
        self.in_flight.pop_front();
        self.retired += 1;
    }

    pub fn send(&mut self, comm: &mut SendComm) -> Result<()> {
        while self.may_post() {
            let message = self.posted();
            let (offset, size) = (self.load.offset(message), self.load.size(message));
            if !std::mem::replace(&mut self.ready, true) {
                self.region.buffer().fill(offset, size, self.seed + message as u64);
            }
            let data = self.region.slice(offset, size);
            let Some(request) = comm.isend(data, self.load.tag(message))? else { break };
            self.in_flight.push_back(request);
            self.ready = false;
        }
        while let Some(oldest) = self.in_flight.front_mut()
            && comm.test(oldest)?.is_some()
        {
            self.retire(self.retired..self.retired + 1);
        }
        Ok(())
    }

    pub fn receive(&mut self, comm: &mut RecvComm) -> Result<()> {
        while self.may_post() {
            let (load, mut group) = (&self.load, Vec::new());
            // Backwards, so that only the tags can match messages to buffers.
            for message in load.messages(self.posted()).rev() {
                let late =
                    |_| Error::Contract(format!("the buffer of message {message} was written at rest"));
                self.region.buffer().check(load.offset(message), load.slot_len(), RESTING).map_err(late)?;
                group.push((self.region.slice(load.offset(message), load.slot_len()), load.tag(message)));
            }
            let request = if load.polled { comm.irecv_optional(group[0].0, 0) } else { comm.irecv(&group) };
            let Some(request) = request? else { break };
            self.in_flight.push_back(request);
        }
        while self.oldest_is_visible(comm)? {
            for message in self.load.messages(self.retired) {
                let (offset, size) = (self.load.offset(message), self.load.size(message));
                self.region.buffer().check(offset, size, self.seed + message as u64)?;
            }
            self.ready = false;
            self.retire(self.load.messages(self.retired));
        }
        Ok(())
    }

    fn oldest_is_visible(&mut self, comm: &mut RecvComm) -> Result<bool> {
        let (load, Some(oldest)) = (&self.load, self.in_flight.front_mut()) else { return Ok(false) };
        if !self.ready {
            let Some(sizes) = comm.test(oldest)? else { return Ok(false) };
            self.ready = true;
            let mut arrived = Vec::new();
            for (message, &size) in load.messages(self.retired).rev().zip(sizes.iter()) {
                assert_eq!(usize::try_from(size), Ok(load.size(message)), "the size of message {message}");
                arrived.push(self.region.slice(load.offset(message), load.size(message)));
            }
            if load.kind != Kind::Host && !load.polled {
                self.flush = comm.iflush(&arrived)?;
            }
        }
        if let Some(flush) = &mut self.flush
            && comm.test(flush)?.is_some()
        {
            self.flush = None;
        }
        let consumed = self.consumed.as_ref().map(|count| count.load(Acquire));
        assert_ne!(consumed, Some(TORN), "a flag came before its data");
        Ok(self.flush.is_none() && consumed.is_none_or(|count| count > self.retired))
    }
}

/// Plays the GPU until the stream is dropped. Each look goes over all the lines that are still due, last first.
/// Even messages have LL's flag in each word, and odd ones LL128's at the end of each 128 bytes.
fn consume(load: &Load, buffer: &Buffer, seed: u64, count: &Arc<AtomicUsize>) {
    let model = Buffer::host(load.slot_len()).unwrap();
    for message in 0.. {
        let (size, line) = (load.size(message), if message % 2 == 0 { 1 } else { 16 });
        model.fill(0, size, seed + message as u64);
        let (words, wanted) = (&buffer.words()[load.offset(message) / 8..], model.words());
        let matches = |index: usize| words[index].load(Acquire) == wanted[index].load(Relaxed);
        let flagged = |index: usize| (words[index].load(Acquire) ^ wanted[index].load(Relaxed)) >> 32 == 0;
        let mut due: Vec<usize> = (0..size / 8).step_by(line).rev().collect();
        while !due.is_empty() {
            if Arc::strong_count(count) == 1 {
                return;
            }
            thread::sleep(Duration::from_micros(50));
            for first in due.extract_if(.., |first| flagged(*first + line - 1)) {
                // A CPU plays the NIC, and the stores of one copy instruction may show a moment apart.
                if !(0..1000).any(|_| (first..first + line).all(matches)) {
                    return count.store(TORN, Release);
                }
            }
        }
        count.store(message + 1, Release);
    }
}
