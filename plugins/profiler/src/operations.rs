//! One operation's slot: how callbacks fill it in, and how the collector reads it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use braid_record::{Algorithm, Datatype, Function, Nanos, Operation, Protocol, Stage};

use crate::timeline::Timeline;

/// The GPU's clock may run this far ahead of the host's within one operation, before its times are disbelieved.
const CLOCK_SLACK: Nanos = 1_000_000_000;
/// In place of a communicator's index, or of a peer.
pub(crate) const NO_GROUP: u16 = u16::MAX;
const NO_PEER: u32 = u32::MAX;

const ENQUEUED: u8 = 1;
/// Its event has stopped.
const SEALED: u8 = 2;
const REPLAY: u8 = 4;
/// Kernel events are to come.
const TIMED: u8 = 8;

/// With its table's two words, it fills two cache lines.
#[derive(Default)]
pub(crate) struct Slot {
    sequence: AtomicU64,
    count: AtomicU64,
    tag: AtomicU64,
    called: AtomicU64,
    enqueued: AtomicU64,
    start_seen: AtomicU64,
    stop_seen: AtomicU64,
    gpu_start: AtomicU64,
    gpu_last_start: AtomicU64,
    gpu_stop: AtomicU64,
    /// A bit for each channel.
    started: AtomicU64,
    stopped: AtomicU64,
    peer: AtomicU32,
    communicator: AtomicU16,
    /// The communicator that its group began on.
    group: AtomicU16,
    flags: AtomicU8,
    function: AtomicU8,
    datatype: AtomicU8,
    algorithm: AtomicU8,
    protocol: AtomicU8,
    channels: AtomicU8,
    impossible: AtomicBool,
}

const _: () = assert!(size_of::<Slot>() == 112);

/// What both a call and its operation tell.
#[derive(Clone, Copy)]
pub(crate) struct Asked {
    pub function: Function,
    pub count: u64,
    pub datatype: Datatype,
    pub peer: Option<u32>,
    pub tag: u64,
}

impl Asked {
    #[inline(always)]
    pub fn bytes(&self) -> u64 {
        self.count.saturating_mul(self.datatype.size())
    }
}

/// What only the operation tells.
#[derive(Clone, Copy)]
pub(crate) struct Planned {
    pub sequence: u64,
    pub algorithm: Algorithm,
    pub protocol: Protocol,
    pub channels: u8,
    pub timed: bool,
}

#[inline(always)]
fn bit(channel: u8) -> u64 {
    1 << (channel % 64)
}

impl Slot {
    /// `called` is 0 if the call was not seen.
    #[inline(always)]
    pub fn begin(&self, communicator: u16, group: u16, asked: &Asked, called: u64) {
        for word in [&self.start_seen, &self.gpu_last_start, &self.gpu_stop, &self.started, &self.stopped] {
            word.store(0, Relaxed);
        }
        self.gpu_start.store(u64::MAX, Relaxed);
        self.impossible.store(false, Relaxed);
        self.flags.store(0, Relaxed);
        self.communicator.store(communicator, Relaxed);
        self.group.store(group, Relaxed);
        self.called.store(called, Relaxed);
        self.function.store(asked.function as u8, Relaxed);
        self.set_size(asked);
        self.set_peer(asked);
    }

    #[inline(always)]
    fn set_size(&self, asked: &Asked) {
        self.count.store(asked.count, Relaxed);
        self.datatype.store(asked.datatype as u8, Relaxed);
    }

    #[inline(always)]
    fn set_peer(&self, asked: &Asked) {
        self.peer.store(asked.peer.unwrap_or(NO_PEER), Relaxed);
        self.tag.store(asked.tag, Relaxed);
    }

    /// Whether it is a call on this communicator that has no operation yet.
    #[inline(always)]
    pub fn awaits(&self, communicator: u16) -> bool {
        self.flags.load(Relaxed) == 0 && self.communicator() == communicator
    }

    #[inline(always)]
    pub fn enqueue(&self, asked: &Asked, planned: &Planned, replay: bool, now: u64) {
        // NCCL turns some counts into bytes, and the application's own say more.
        let as_called = Datatype::from_code(self.datatype.load(Relaxed).into()).size();
        if self.count.load(Relaxed).wrapping_mul(as_called) != asked.bytes() {
            self.set_size(asked);
        }
        self.set_peer(asked);
        self.function.store(asked.function as u8, Relaxed);
        self.sequence.store(planned.sequence, Relaxed);
        self.algorithm.store(planned.algorithm as u8, Relaxed);
        self.protocol.store(planned.protocol as u8, Relaxed);
        self.channels.store(planned.channels, Relaxed);
        self.enqueued.store(now, Relaxed);
        self.flags.store(ENQUEUED | (u8::from(replay) * REPLAY) | (u8::from(planned.timed) * TIMED), Release);
    }

    /// Tells whether this is its first stop.
    #[inline(always)]
    pub fn seal(&self) -> bool {
        let flags = self.flags.load(Relaxed);
        self.flags.store(flags | SEALED, Release);
        flags & SEALED == 0
    }

    /// One thread of NCCL's reports all of an operation's channels, so nothing here needs an atomic exchange.
    #[inline(always)]
    pub fn start_channel(&self, channel: u8, gpu_time: u64, now: impl FnOnce() -> u64) {
        if gpu_time == 0 {
            self.impossible.store(true, Relaxed);
        }
        self.gpu_start.store(self.gpu_start.load(Relaxed).min(gpu_time), Relaxed);
        self.gpu_last_start.store(self.gpu_last_start.load(Relaxed).max(gpu_time), Relaxed);
        if self.start_seen.load(Relaxed) == 0 {
            self.start_seen.store(now(), Relaxed);
        }
        self.started.store(self.started.load(Relaxed) | bit(channel), Release);
    }

    /// Tells whether this is the channel's first stop.
    #[inline(always)]
    pub fn stop_channel(&self, channel: u8, gpu_time: u64, now: impl FnOnce() -> u64) -> bool {
        let before = self.stopped.load(Relaxed);
        if before & bit(channel) != 0 {
            return false;
        }
        if gpu_time < self.gpu_start.load(Relaxed) {
            self.impossible.store(true, Relaxed);
        }
        self.gpu_stop.store(self.gpu_stop.load(Relaxed).max(gpu_time), Relaxed);
        let stopped = before | bit(channel);
        // Only the last stop's time is kept, and the clock is the dearest thing here.
        if stopped == self.started.load(Relaxed) || stopped.count_ones() >= self.channels.load(Relaxed).into()
        {
            self.stop_seen.store(now(), Relaxed);
        }
        self.stopped.store(stopped, Release);
        true
    }

    #[inline(always)]
    pub fn communicator(&self) -> u16 {
        self.communicator.load(Relaxed)
    }

    pub fn group(&self) -> u16 {
        self.group.load(Relaxed)
    }

    pub fn knows_channels(&self) -> bool {
        self.channels.load(Relaxed) > 0
    }

    /// Whether each channel that started has stopped, though NCCL announced more, or no number.
    pub fn is_quiet(&self) -> bool {
        let stopped = self.stopped.load(Acquire);
        stopped != 0 && stopped == self.started.load(Acquire)
    }

    pub fn stage(&self) -> Stage {
        let flags = self.flags.load(Acquire);
        let (stopped, channels) =
            (self.stopped.load(Acquire).count_ones(), self.channels.load(Relaxed).min(64));
        match () {
            () if flags & ENQUEUED == 0 => Stage::Called,
            () if flags & SEALED != 0 && channels > 0 && stopped >= channels.into() => Stage::Finished,
            () if self.started.load(Acquire) != 0 => Stage::Running,
            () if flags & (SEALED | TIMED) == SEALED => Stage::Untimed,
            () => Stage::Enqueued,
        }
    }

    pub fn read(&self, id: u64, communicator: u32, stage: Stage, timeline: &Timeline) -> Operation {
        let code = |field: &AtomicU8| field.load(Relaxed).into();
        let time = |field: &AtomicU64| timeline.time(field.load(Relaxed));
        let flags = self.flags.load(Acquire);
        let mut operation = Operation {
            id,
            communicator,
            stage,
            function: Function::from_code(code(&self.function)),
            count: self.count.load(Relaxed),
            datatype: Datatype::from_code(code(&self.datatype)),
            peer: Some(self.peer.load(Relaxed)).filter(|&peer| peer != NO_PEER),
            tag: self.tag.load(Relaxed),
            called: time(&self.called),
            ..Operation::default()
        };
        if flags & ENQUEUED != 0 {
            operation.sequence = Some(self.sequence.load(Relaxed));
            operation.algorithm = Algorithm::from_code(code(&self.algorithm));
            operation.protocol = Protocol::from_code(code(&self.protocol));
            operation.channels = self.channels.load(Relaxed).into();
            operation.replay = flags & REPLAY != 0;
            operation.enqueued = time(&self.enqueued);
        }
        if self.started.load(Acquire) != 0 {
            (operation.start_seen, operation.gpu_start) =
                (time(&self.start_seen), Some(self.gpu_start.load(Relaxed)));
        }
        if stage == Stage::Finished {
            let stop = self.gpu_stop.load(Relaxed);
            (operation.stop_seen, operation.gpu_stop) = (time(&self.stop_seen), Some(stop));
            operation.impossible_times = self.impossible.load(Relaxed)
                || stop < self.gpu_last_start.load(Relaxed)
                || outlasts_its_call(&operation);
        }
        operation
    }
}

/// Whether the GPU claims to have run for longer than the host saw pass.
fn outlasts_its_call(operation: &Operation) -> bool {
    let on_host =
        operation.stop_seen.unwrap_or(0).saturating_sub(operation.called.or(operation.enqueued).unwrap_or(0));
    operation.run_time().is_none_or(|on_gpu| on_gpu > on_host + on_host / 8 + CLOCK_SLACK)
}
