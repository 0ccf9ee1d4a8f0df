//! What `init` and `finalize` tell the collector. Its lock is never held across a system call.

use std::collections::BTreeMap;

use braid_record::Metric;
use braid_record::journal::Place;
use braid_settings::Level;
use nccl_plugin_api::profiler::{Communicator, Handle};

use crate::communicators::MOST;
use crate::counters::Hardware;
use crate::handle::Kind;
use crate::hot::Hot;

/// What holds from a first communicator until none is left.
#[derive(Clone)]
pub(crate) struct Life {
    pub place: Place,
    pub level: Level,
    pub kernel_events: bool,
    pub interface: u32,
    pub hardware: Hardware,
    pub absences: Vec<(Metric, String)>,
}

#[derive(Default)]
pub(crate) struct Control {
    life: Option<Life>,
    /// A life that the collector has yet to hear of.
    pub(super) new_life: Option<Life>,
    /// By index, with times in ticks. The collector removes one once it has recorded its end.
    pub(super) members: BTreeMap<u16, braid_record::Communicator>,
    pub(super) has_news: bool,
    pub(super) has_refused: bool,
    next_key: u32,
}

impl Control {
    pub fn life(&self) -> Option<&Life> {
        self.life.as_ref()
    }

    /// Gives the context, unless there are too many communicators.
    pub fn open(
        &mut self,
        hot: &Hot,
        life: &Life,
        communicator: &Communicator,
        gpu: String,
    ) -> Option<Handle> {
        self.has_news = true;
        let Some(entry) = hot.communicators.spare(communicator.ranks) else {
            self.has_refused = true;
            return None;
        };
        if self.life.is_none() {
            hot.names.forget();
            (self.life, self.new_life) = (Some(life.clone()), Some(life.clone()));
        }
        self.next_key = self.next_key.wrapping_add(1);
        let Communicator { id, rank, ranks, nodes, .. } = *communicator;
        let (key, name, opened) =
            (self.next_key, communicator.name.clone().unwrap_or_default(), hot.ticker.now());
        let record =
            braid_record::Communicator { key, id, name, rank, ranks, nodes, opened, closed: None, gpu };
        self.members.insert(entry.index, record);
        Some(hot.handles.make(Kind::Communicator, 0, entry.begin(key, rank)))
    }

    /// Tells whether the context was an open one.
    pub fn close(&mut self, hot: &Hot, context: Handle) -> bool {
        let Some(entry) = hot.communicator(Some(context)) else { return false };
        entry.end();
        self.members.entry(entry.index).and_modify(|member| member.closed = Some(hot.ticker.now()));
        self.has_news = true;
        if self.members.values().all(|member| member.closed.is_some()) {
            self.life = None;
        }
        true
    }

    pub(super) fn refusal() -> String {
        format!("more than {MOST} were open at once, and the later ones are not recorded")
    }
}
