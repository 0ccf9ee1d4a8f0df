//! The callbacks. They take no lock and make no system call, and they believe no handle until it is checked.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use braid_ffi::process::Ticker;
use braid_record::{Algorithm, Protocol};
use braid_settings::Level;
use nccl_plugin_api::profiler::{Call, Collective, Event, Handle, PointToPoint, State};

use crate::communicators::{Communicators, Entry, raise};
use crate::handle::{Handles, Kind, Parts};
use crate::names::Names;
use crate::operations::{self, Asked, NO_GROUP, Planned};
use crate::spans;
use crate::table::Table;

/// Over half a second's worth at 100,000 a second, in 8 MiB.
pub(crate) const OPERATIONS: usize = 1 << 16;

/// Events that were lost or refused, since the collector last looked.
#[derive(Default)]
pub(crate) struct Mishaps {
    pub operations: AtomicU64,
    pub spans: AtomicU64,
    pub stale: AtomicU64,
    pub foreign: AtomicU64,
    pub captured_copies: AtomicBool,
}

pub(crate) struct Hot {
    pub handles: Handles,
    pub ticker: Ticker,
    pub pid: u32,
    kernel_events: AtomicBool,
    /// Whether the level is `all`. NCCL delivers groups and kernels' channels at any level.
    everything: AtomicBool,
    pub communicators: Communicators,
    pub operations: Table<operations::Slot>,
    /// Made when a level first needs it. It is apart, so that deep events never crowd out operations.
    pub spans: OnceLock<Table<spans::Slot>>,
    pub names: Names,
    pub mishaps: Mishaps,
}

impl Hot {
    pub fn leak(capacity: usize) -> &'static Self {
        Box::leak(Box::new(Self {
            handles: Handles::new(braid_record::journal::process_identity()),
            ticker: Ticker::choose(),
            pid: std::process::id(),
            kernel_events: false.into(),
            everything: false.into(),
            communicators: Communicators::new(),
            operations: Table::new(capacity),
            spans: OnceLock::new(),
            names: Names::default(),
            mishaps: Mishaps::default(),
        }))
    }

    /// Readies for the events of a level, before NCCL is asked for them.
    pub fn follow(&self, level: Level, kernel_events: bool) {
        if level > Level::Operations {
            self.spans.get_or_init(|| Table::new(2 * self.operations.capacity()));
        }
        self.everything.store(level == Level::All, Relaxed);
        self.kernel_events.store(kernel_events, Relaxed);
    }

    #[inline(always)]
    pub fn start(&self, context: Option<Handle>, parent: Option<Handle>, event: Event<'_>) -> Option<Handle> {
        match event {
            Event::Group | Event::GroupCall { .. } | Event::KernelChannel { .. }
                if self.everything.load(Relaxed) =>
            {
                self.start_span(context, parent, event)
            }
            Event::Group => None,
            Event::GroupCall { .. } => {
                self.handles.read(context).map(|context| self.handles.make(Kind::Group, 0, context.serial))
            }
            Event::CollectiveCall(call) | Event::PointToPointCall(call) => self.call(context, parent, &call),
            Event::Collective(collective) => self.collective(context, parent, &collective, false),
            Event::CopyCollective(collective) => self.collective(context, parent, &collective, true),
            Event::PointToPoint(transfer) => self.point_to_point(context, parent, &transfer),
            Event::KernelChannel { channel, gpu_time } => {
                let serial = self.start_channel(parent, channel, gpu_time)?;
                Some(self.handles.make(Kind::Kernel, channel, serial))
            }
            _ => self.start_span(context, parent, event),
        }
    }

    #[inline(always)]
    pub fn record(&self, handle: Handle, state: State) {
        match (self.handles.read(Some(handle)), state) {
            (Some(Parts { kind: Kind::Kernel, channel, serial }), State::KernelStopped(gpu_time)) => {
                self.stop_channel(serial, channel, gpu_time);
            }
            (Some(Parts { kind: Kind::Span, serial, .. }), _) => self.record_span(serial, state),
            (Some(Parts { kind: Kind::Group | Kind::Missed, .. }), _) => {}
            _ => self.count_stale(),
        }
    }

    #[inline(always)]
    pub fn stop(&self, handle: Handle) {
        let Some(Parts { kind, serial, .. }) = self.handles.read(Some(handle)) else {
            return self.count_stale();
        };
        match kind {
            Kind::Operation if !self.operations.get(serial).is_some_and(operations::Slot::seal) => {
                self.count_stale()
            }
            Kind::Group => self.group_returned(Communicators::index_of(serial)),
            Kind::Span => self.stop_span(serial),
            Kind::Communicator => self.count_stale(),
            _ => {}
        }
    }

    #[cold]
    pub fn count_stale(&self) {
        self.mishaps.stale.fetch_add(1, Relaxed);
    }

    #[inline(always)]
    pub fn communicator(&self, context: Option<Handle>) -> Option<&Entry> {
        let entry = match self.handles.read(context) {
            Some(Parts { kind: Kind::Communicator, serial, .. }) => self.communicators.get(serial),
            Some(Parts { kind: Kind::Missed, .. }) => return None,
            _ => None,
        };
        if entry.is_none() {
            self.count_stale();
        }
        entry
    }

    #[inline(always)]
    pub fn group_returned(&self, communicator: u16) {
        if let Some(entry) = self.communicators.at(communicator) {
            entry.returned.store(self.operations.next_serial(), Relaxed);
        }
    }

    #[inline(always)]
    fn call(&self, context: Option<Handle>, parent: Option<Handle>, call: &Call<'_>) -> Option<Handle> {
        let (entry, function) = (self.communicator(context)?, self.names.function(call.function));
        if call.captured {
            raise(&entry.counts(function).captured, 1);
            return Some(self.handles.make(Kind::Captured, 0, 0));
        }
        raise(&entry.counts(function).called, 1);
        let group = match self.handles.read(parent) {
            Some(Parts { kind: Kind::Group, serial, .. }) => Communicators::index_of(serial),
            Some(Parts { kind: Kind::Span, serial, .. }) => self.communicator_of_span(serial),
            _ => NO_GROUP,
        };
        let (datatype, peer) = (self.names.datatype(call.datatype), function.has_root().then_some(call.root));
        let asked = Asked { function, count: call.count, datatype, peer, tag: call.tag };
        let serial = self.operations.claim(
            #[inline(always)]
            |slot| slot.begin(entry.index, group, &asked, self.ticker.now()),
        );
        Some(serial.map_or(self.handles.missed(), |serial| self.handles.make(Kind::Call, 0, serial)))
    }

    #[inline(always)]
    fn collective(
        &self,
        context: Option<Handle>,
        parent: Option<Handle>,
        it: &Collective<'_>,
        copies: bool,
    ) -> Option<Handle> {
        let (entry, function) = (self.communicator(context)?, self.names.function(it.function));
        let parent = self.handles.read(parent);
        if copies && parent.is_some_and(|parent| parent.kind == Kind::Captured) {
            // This is the capture. The replays will be silent.
            self.mishaps.captured_copies.store(true, Relaxed);
            return None;
        }
        let (datatype, peer) = (self.names.datatype(it.datatype), function.has_root().then_some(it.root));
        let asked = Asked { function, count: it.count, datatype, peer, tag: it.tag };
        let counts = entry.counts(function);
        let (tally, algorithm) = match (copies, it.symmetric) {
            (true, _) => (&counts.copies, Algorithm::CopyEngine),
            (_, true) => (&counts.kernels, Algorithm::Symmetric),
            _ => (&counts.kernels, self.names.algorithm(it.algorithm)),
        };
        tally.add(asked.bytes());
        let protocol =
            if copies || it.symmetric { Protocol::Other } else { self.names.protocol(it.protocol) };
        let timed = !copies && self.kernel_events.load(Relaxed);
        let planned = Planned { sequence: it.sequence, algorithm, protocol, channels: it.channels, timed };
        Some(self.enqueue(entry, parent, &asked, &planned))
    }

    #[inline(always)]
    fn point_to_point(
        &self,
        context: Option<Handle>,
        parent: Option<Handle>,
        it: &PointToPoint<'_>,
    ) -> Option<Handle> {
        let (entry, function) = (self.communicator(context)?, self.names.function(it.function));
        let datatype = self.names.datatype(it.datatype);
        let asked = Asked { function, count: it.count, datatype, peer: Some(it.peer), tag: it.tag };
        let planned = Planned {
            sequence: entry.with_peer(function, it.peer).add(asked.bytes()),
            algorithm: Algorithm::Other,
            protocol: Protocol::Other,
            channels: it.channels,
            // A rank's copy to itself has no kernel events.
            timed: self.kernel_events.load(Relaxed) && it.peer != entry.rank.load(Relaxed),
        };
        Some(self.enqueue(entry, self.handles.read(parent), &asked, &planned))
    }

    /// Goes on in the call's slot, if that is still there, and else takes a new one.
    #[inline(always)]
    fn enqueue(&self, entry: &Entry, parent: Option<Parts>, asked: &Asked, planned: &Planned) -> Handle {
        let (now, replay) = (self.ticker.now(), parent.is_some_and(|parent| parent.kind == Kind::Captured));
        if let Some(Parts { kind: Kind::Call, serial, .. }) = parent {
            if let Some(slot) = self.operations.get(serial).filter(|slot| slot.awaits(entry.index)) {
                slot.enqueue(asked, planned, false, now);
                return self.handles.make(Kind::Operation, 0, serial);
            }
            self.count_stale();
        }
        let claimed = self.operations.claim(
            #[inline(always)]
            |slot| {
                slot.begin(entry.index, NO_GROUP, asked, 0);
                slot.enqueue(asked, planned, replay, now);
            },
        );
        let Some(serial) = claimed else {
            self.mishaps.operations.fetch_add(1, Relaxed);
            return self.handles.missed();
        };
        self.handles.make(Kind::Operation, 0, serial)
    }

    /// Gives the operation's serial.
    #[inline(always)]
    pub fn start_channel(&self, parent: Option<Handle>, channel: u8, gpu_time: u64) -> Option<u64> {
        match self.handles.read(parent) {
            Some(Parts { kind: Kind::Operation, serial, .. }) => {
                if let Some(slot) = self.operations.get(serial) {
                    slot.start_channel(channel, gpu_time, || self.ticker.now());
                    return Some(serial);
                }
            }
            Some(Parts { kind: Kind::Missed, .. }) => return None,
            _ => {}
        }
        self.count_stale();
        None
    }

    #[inline(always)]
    pub fn stop_channel(&self, serial: u64, channel: u8, gpu_time: u64) {
        if !self
            .operations
            .get(serial)
            .is_some_and(|slot| slot.stop_channel(channel, gpu_time, || self.ticker.now()))
        {
            self.count_stale();
        }
    }
}
