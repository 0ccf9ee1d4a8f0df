//! The scribe's side of the tables: it turns slots into records, and follows the level's file.

mod control;
mod sweep;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Duration;

use braid_record::journal::{Clock, Journal, Occasion, Witness};
use braid_record::{Beat, Communicator, Depth, Function, Metric, Total};
use braid_settings::Level;
use nccl_plugin_api::profiler::{Events, Mask};
use parking_lot::Mutex;

use crate::counters::Sampler;
use crate::hot::Hot;
use crate::level::{self, Switch};
use crate::timeline::Timeline;
pub(crate) use control::{Control, Life};
use sweep::Sweep;

/// A communicator, as far as it has been recorded.
struct Member {
    record: Communicator,
    totals: BTreeMap<(Function, Option<u32>, bool), Total>,
}

/// What the collector keeps for a [`Life`].
struct Current {
    life: Life,
    level: Level,
    switch: Switch,
    depth: Option<Depth>,
    sampler: Option<Sampler>,
}

pub(crate) struct Collector {
    hot: &'static Hot,
    control: Arc<Mutex<Control>>,
    mask: Mask,
    timeline: Timeline,
    current: Option<Current>,
    /// By index.
    members: BTreeMap<u16, Member>,
    sweep: Sweep,
}

impl Witness for Collector {
    const PERIOD: Duration = Duration::from_millis(25);

    fn testify(&mut self, journal: &mut Journal, occasion: Occasion) {
        self.timeline.advance();
        self.hear_news(journal);
        if let Some(current) = &mut self.current {
            let last = current.sampler.take_if(|_| occasion == Occasion::End);
            last.into_iter().for_each(|sampler| sampler.finish(journal));
            current.sampler.iter().for_each(|sampler| sampler.drain(journal));
        }
        let mut beat =
            (occasion != Occasion::Drain).then(|| Beat { time: self.timeline.now(), ..Beat::default() });
        self.sweep.operations(self.hot, &self.members, &self.timeline, journal, beat.as_mut());
        self.sweep.spans(self.hot, &self.members, &self.timeline, journal, beat.as_mut());
        let mishaps = &self.hot.mishaps;
        journal.losses.operations += mishaps.operations.swap(0, Relaxed);
        journal.losses.others += mishaps.spans.swap(0, Relaxed);
        journal.losses.stale_handles += mishaps.stale.swap(0, Relaxed);
        journal.losses.foreign_events += mishaps.foreign.swap(0, Relaxed);
        if let Some(beat) = beat {
            self.write_totals(journal);
            self.follow_level(journal);
            self.note_blind_spots(journal);
            self.retire(journal);
            journal.write(beat);
        }
    }
}

impl Collector {
    pub fn new(hot: &'static Hot, control: Arc<Mutex<Control>>, mask: Mask, clock: Clock) -> Self {
        let timeline = Timeline::new(hot.ticker, clock);
        Self {
            hot,
            control,
            mask,
            timeline,
            current: None,
            members: BTreeMap::new(),
            sweep: Sweep::default(),
        }
    }

    fn hear_news(&mut self, journal: &mut Journal) {
        let mut control = self.control.lock();
        if !std::mem::take(&mut control.has_news) {
            return;
        }
        let is_new = |(index, _): &(&u16, &Communicator)| !self.members.contains_key(index);
        let opened: Vec<_> =
            control.members.iter().filter(is_new).map(|(index, it)| (*index, it.clone())).collect();
        let closed: Vec<_> =
            control.members.iter().filter_map(|(index, it)| Some((*index, it.closed?))).collect();
        let (life, has_refused) = (control.new_life.take(), control.has_refused);
        drop(control);

        life.into_iter().for_each(|life| self.begin(life, journal));
        if has_refused {
            journal.note_absence(Metric::Communicators, "", &Control::refusal());
        }
        for (index, record) in opened {
            let opened = self.timeline.time(record.opened).unwrap_or(0);
            let record = Communicator { opened, closed: None, ..record };
            journal.write(record.clone());
            self.members.insert(index, Member { record, totals: BTreeMap::new() });
        }
        for (index, ticks) in closed {
            self.members.entry(index).and_modify(|member| member.record.closed = self.timeline.time(ticks));
        }
    }

    fn begin(&mut self, life: Life, journal: &mut Journal) {
        let earlier = self.current.take().and_then(|current| current.sampler);
        earlier.into_iter().for_each(|sampler| sampler.finish(journal));
        life.absences.iter().for_each(|(metric, why)| journal.note_absence(*metric, "", why));
        let sampler = life.hardware.start(journal);
        self.current = Some(Current { level: life.level, life, switch: Switch::new(), depth: None, sampler });
        self.follow_level(journal);
    }

    fn follow_level(&mut self, journal: &mut Journal) {
        let Some(Current { life, level, switch, depth, .. }) = &mut self.current else { return };
        if let Some(wanted) = journal.directory().and_then(|directory| switch.poll(directory, life.level)) {
            *level = wanted;
            self.hot.follow(wanted, life.kernel_events);
            self.mask.set(level::events(wanted, life.kernel_events, life.interface));
        }
        let events = self.mask.get();
        let now = Depth {
            time: depth.as_ref().map_or(0, |depth| depth.time),
            level: braid_record::Level::from_name(level.name()),
            mask: events.bits(),
            kernel_events: events.contains(Events::KERNEL_CHANNEL),
            interface: life.interface,
        };
        if depth.as_ref() != Some(&now) {
            log::info!(
                "profiling at level {}, with kernel events {}",
                now.level,
                if now.kernel_events { "on" } else { "off" }
            );
            if events != level::events(*level, life.kernel_events, life.interface) {
                // NCCL's RAS has overridden the mask, which may now ask for anything.
                self.hot.follow((*level).max(Level::Proxy), now.kernel_events);
            }
            journal.write(depth.insert(Depth { time: self.timeline.now(), ..now }).clone());
        }
    }

    fn write_totals(&mut self, journal: &mut Journal) {
        for (index, Member { record, totals }) in &mut self.members {
            for total in
                self.hot.communicators.at(*index).into_iter().flat_map(|entry| entry.totals(record.key))
            {
                if totals.insert((total.function, total.peer, total.copy_engine), total) != Some(total) {
                    journal.write(total);
                }
            }
        }
    }

    fn note_blind_spots(&self, journal: &mut Journal) {
        let has_captured =
            self.members.values().flat_map(|it| it.totals.values()).any(|total| total.captured > 0);
        if has_captured
            && self.current.as_ref().and_then(|it| it.depth.as_ref()).is_some_and(|it| !it.kernel_events)
        {
            let why = "kernel events are off, so NCCL hides the replays of a graph that stays within a node";
            journal.note_absence(Metric::GraphReplays, "", why);
        } else if self.hot.mishaps.captured_copies.load(Relaxed) {
            journal.note_absence(
                Metric::GraphReplays,
                "",
                "NCCL hides the replays of copy-engine collectives",
            );
        }
        if let Some(name) = self.hot.names.unknown.get() {
            let why = format!("this release does not know {name:?}, and records such names as \"other\"");
            journal.note_absence(Metric::Names, "", &why);
        }
    }

    /// Records the communicators that have ended, and frees their entries.
    fn retire(&mut self, journal: &mut Journal) {
        for (index, member) in self.members.extract_if(.., |_, member| member.record.closed.is_some()) {
            journal.write(member.record);
            self.control.lock().members.remove(&index);
            self.hot.communicators.at(index).inspect(|entry| entry.in_use.store(false, Release));
        }
    }
}
