//! The events of the deeper levels, each in a slot of its own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use braid_record::{Span, SpanKind};
use nccl_plugin_api::profiler::{Event, Handle, ProxyOp, State, Transfer};

use crate::handle::{Kind, Parts};
use crate::hot::Hot;
use crate::operations::NO_GROUP;
use crate::timeline::Timeline;

#[derive(Default)]
pub(crate) struct Slot {
    operation: AtomicU64,
    parent: AtomicU64,
    start: AtomicU64,
    marks: [AtomicU64; 3],
    stop: AtomicU64,
    bytes: AtomicU64,
    number: AtomicU64,
    gpu_start: AtomicU64,
    gpu_stop: AtomicU64,
    /// These hold one more than their value, and 0 for none.
    peer: AtomicU32,
    foreign_pid: AtomicU32,
    channel: AtomicU32,
    communicator: AtomicU16,
    kind: AtomicU8,
    sending: AtomicBool,
}

/// A span as it starts. Its `communicator` is an index here, and not yet a key.
type Draft = Span;

impl Slot {
    fn begin(&self, draft: &Draft, now: u64) {
        let optional = |field: &AtomicU32, value: Option<u32>| {
            field.store(value.map_or(0, |it| it.wrapping_add(1)), Relaxed)
        };
        self.marks.iter().chain([&self.stop, &self.gpu_stop]).for_each(|word| word.store(0, Relaxed));
        self.operation.store(draft.operation.unwrap_or(0), Relaxed);
        self.parent.store(draft.parent.unwrap_or(0), Relaxed);
        self.start.store(now, Relaxed);
        self.bytes.store(draft.bytes, Relaxed);
        self.number.store(draft.number, Relaxed);
        self.gpu_start.store(draft.gpu_start.unwrap_or(0), Relaxed);
        optional(&self.peer, draft.peer);
        optional(&self.foreign_pid, draft.foreign_pid);
        optional(&self.channel, draft.channel);
        self.communicator
            .store(draft.communicator.and_then(|it| it.try_into().ok()).unwrap_or(NO_GROUP), Relaxed);
        self.kind.store(draft.kind as u8, Relaxed);
        self.sending.store(draft.sending, Relaxed);
    }

    /// What its children inherit.
    fn lineage(&self) -> Draft {
        let optional = |field: &AtomicU32| field.load(Relaxed).checked_sub(1);
        Draft {
            communicator: self.communicator().map(Into::into),
            operation: Some(self.operation.load(Relaxed)).filter(|&it| it != 0),
            channel: optional(&self.channel),
            peer: optional(&self.peer),
            foreign_pid: optional(&self.foreign_pid),
            sending: self.sending.load(Relaxed),
            ..Draft::default()
        }
    }

    pub fn communicator(&self) -> Option<u16> {
        Some(self.communicator.load(Relaxed)).filter(|&index| index != NO_GROUP)
    }

    pub fn kind(&self) -> SpanKind {
        SpanKind::from_code(self.kind.load(Relaxed).into())
    }

    /// Whether it is a step that never reached a state. NCCL starts one anew each time that `irecv` puts it off.
    pub fn is_blank_step(&self) -> bool {
        self.kind() == SpanKind::ProxyStep && self.marks.iter().all(|mark| mark.load(Relaxed) == 0)
    }

    pub fn has_stopped(&self) -> bool {
        self.stop.load(Acquire) != 0
    }

    pub fn read(&self, id: u64, communicator: Option<u32>, timeline: &Timeline) -> Span {
        let time = |field: &AtomicU64| timeline.time(field.load(Acquire));
        let optional = |field: &AtomicU64| Some(field.load(Relaxed)).filter(|&it| it != 0);
        Span {
            id,
            communicator,
            stop: time(&self.stop),
            kind: self.kind(),
            parent: optional(&self.parent),
            start: time(&self.start).unwrap_or(0),
            first_mark: time(&self.marks[0]),
            second_mark: time(&self.marks[1]),
            third_mark: time(&self.marks[2]),
            bytes: self.bytes.load(Relaxed),
            number: self.number.load(Relaxed),
            gpu_start: optional(&self.gpu_start),
            gpu_stop: optional(&self.gpu_stop),
            ..self.lineage()
        }
    }
}

impl Hot {
    fn span(&self, serial: u64) -> Option<&Slot> {
        self.spans.get()?.get(serial)
    }

    pub fn communicator_of_span(&self, serial: u64) -> u16 {
        self.span(serial).and_then(Slot::communicator).unwrap_or(NO_GROUP)
    }

    #[inline(never)]
    pub fn start_span(
        &self,
        context: Option<Handle>,
        parent: Option<Handle>,
        event: Event<'_>,
    ) -> Option<Handle> {
        let draft = self.draft(context, parent, event)?;
        let serial =
            self.spans.get().and_then(|spans| spans.claim(|slot| slot.begin(&draft, self.ticker.now())));
        if serial.is_none() {
            self.mishaps.spans.fetch_add(1, Relaxed);
        }
        Some(match (serial, event) {
            (Some(serial), _) => self.handles.make(Kind::Span, 0, serial),
            // Its operation must still hear of its stop.
            (None, Event::KernelChannel { channel, .. }) => {
                self.handles.make(Kind::Kernel, channel, draft.operation?)
            }
            (None, _) => self.handles.missed(),
        })
    }

    fn draft(&self, context: Option<Handle>, parent: Option<Handle>, event: Event<'_>) -> Option<Draft> {
        let own = |kind| {
            let communicator = Some(self.communicator(context)?.index.into());
            Some(Draft { kind, communicator, operation: self.operation_of(parent), ..Draft::default() })
        };
        Some(match event {
            Event::GroupCall { .. } => own(SpanKind::GroupCall)?,
            Event::Group => own(SpanKind::Group)?,
            Event::KernelLaunch => own(SpanKind::KernelLaunch)?,
            // The proxy keeps the context of the first communicator that used it, even once that has ended.
            Event::ProxyControl => Draft::default(),
            Event::CopySync { ranks } => Draft { number: ranks.into(), ..own(SpanKind::CopySync)? },
            Event::CopyBatch { copies, bytes } => {
                Draft { number: copies.into(), bytes, ..own(SpanKind::CopyBatch)? }
            }
            Event::KernelChannel { channel, gpu_time } => {
                let serial = self.start_channel(parent, channel, gpu_time)?;
                Draft {
                    kind: SpanKind::KernelChannel,
                    communicator: self.operations.get(serial).map(|slot| slot.communicator().into()),
                    operation: self.operations.widen(serial),
                    channel: Some(channel.into()),
                    gpu_start: Some(gpu_time),
                    ..Draft::default()
                }
            }
            Event::KernelPhase { channel, phase, gpu_time, .. } => {
                let base = match self.handles.read(parent) {
                    Some(Parts { kind: Kind::Span, .. }) => self.child_of(parent, SpanKind::KernelPhase)?,
                    _ => own(SpanKind::KernelPhase)?,
                };
                Draft {
                    channel: Some(channel.into()),
                    number: phase.into(),
                    gpu_start: Some(gpu_time),
                    ..base
                }
            }
            Event::ProxyOp(ProxyOp { pid, channel, peer, steps, chunk_bytes, sending, .. }) => {
                // Another process's context and parent mean nothing here, even if they equal some of ours.
                let base = if pid == self.pid { own(SpanKind::ProxyOp)? } else { self.foreign(pid) };
                let (number, bytes) = (steps.into(), chunk_bytes.into());
                Draft { channel: Some(channel.into()), peer: Some(peer), number, bytes, sending, ..base }
            }
            Event::ProxyStep { step } => {
                Draft { number: step.into(), ..self.child_of(parent, SpanKind::ProxyStep)? }
            }
            Event::Net(transfer) => {
                let (number, bytes) = match transfer {
                    Some(Transfer::QueuePair { number, bytes, .. }) => (number, bytes),
                    Some(Transfer::Socket { descriptor, bytes }) => (descriptor.unsigned_abs(), bytes),
                    _ => (0, 0),
                };
                Draft {
                    number: number.into(),
                    bytes: bytes as u64,
                    ..self.child_of(parent, SpanKind::NetTransfer)?
                }
            }
            _ => return None,
        })
    }

    fn foreign(&self, pid: u32) -> Draft {
        self.mishaps.foreign.fetch_add(1, Relaxed);
        Draft { kind: SpanKind::ProxyOp, foreign_pid: Some(pid), ..Draft::default() }
    }

    /// The operation may well have left its slot by now.
    fn operation_of(&self, parent: Option<Handle>) -> Option<u64> {
        let parent =
            self.handles.read(parent).filter(|it| matches!(it.kind, Kind::Operation | Kind::Kernel))?;
        self.operations.widen(parent.serial)
    }

    /// A child goes by its parent alone, since its context may be another process's.
    fn child_of(&self, parent: Option<Handle>, kind: SpanKind) -> Option<Draft> {
        match self.handles.read(parent) {
            Some(Parts { kind: Kind::Missed, .. }) => _ = self.mishaps.spans.fetch_add(1, Relaxed),
            Some(Parts { kind: Kind::Span, serial, .. }) => match self.span(serial) {
                Some(slot) => {
                    return Some(Draft { kind, parent: self.spans.get()?.widen(serial), ..slot.lineage() });
                }
                None => self.count_stale(),
            },
            _ => self.count_stale(),
        }
        None
    }

    #[inline(never)]
    pub fn record_span(&self, serial: u64, state: State) {
        let Some(slot) = self.span(serial).filter(|slot| !slot.has_stopped()) else {
            return self.count_stale();
        };
        let mark = |index: usize| {
            // A state repeats while NCCL retries, and the wait began with the first.
            if slot.marks[index].load(Relaxed) == 0 {
                slot.marks[index].store(self.ticker.now(), Release);
            }
        };
        let becomes = |kind: SpanKind| slot.kind.store(kind as u8, Relaxed);
        if let State::SendWaitsForNetwork(bytes) | State::ReceiveWaitsForFlush(bytes) = state {
            slot.bytes.store(bytes as u64, Relaxed);
        }
        match state {
            State::GroupStarted
            | State::SendWaitsForGpu
            | State::ReceiveWaitsForNetwork
            | State::InProgress => mark(0),
            State::GroupEnding | State::SendWaitsForPeer | State::ReceiveWaitsForFlush(_) => mark(1),
            State::SendWaitsForNetwork(_) | State::ReceiveWaitsForGpu => mark(2),
            State::Idle => becomes(SpanKind::ProxyIdle),
            State::Active => becomes(SpanKind::ProxyActive),
            State::Sleep => becomes(SpanKind::ProxySleep),
            State::Appended(ops @ 1..) => {
                slot.number.store(ops.into(), Relaxed);
                becomes(SpanKind::ProxyAppend);
            }
            State::KernelStopped(gpu_time) => {
                slot.gpu_stop.store(gpu_time, Relaxed);
                if let (SpanKind::KernelChannel, Some(channel)) = (slot.kind(), slot.lineage().channel) {
                    self.stop_channel(slot.operation.load(Relaxed), channel.to_le_bytes()[0], gpu_time);
                }
            }
            _ => {}
        }
    }

    #[inline(never)]
    pub fn stop_span(&self, serial: u64) {
        let Some(slot) = self.span(serial).filter(|slot| !slot.has_stopped()) else {
            return self.count_stale();
        };
        if slot.kind() == SpanKind::GroupCall {
            self.group_returned(slot.communicator.load(Relaxed));
        }
        slot.stop.store(self.ticker.now(), Release);
    }
}
