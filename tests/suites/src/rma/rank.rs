//! One process of a crew.

use braid_host::one_sided::{Caller, Communicator, Plugin, Team};
use braid_host::rma::ONE_CONTEXT;
use braid_host::{Result, log};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Kind, Member, Message, Table};
use crate::Channel;
use crate::transfer::Line;

/// The hash of the ranks' communicator.
const COMMUNICATOR: u64 = 1;

/// Make it first, so that it is dropped last, and its log has the closing lines.
pub struct Rank<'a> {
    pub index: usize,
    pub size: usize,
    pub plugin: Plugin,
    communicator: Option<Communicator>,
    parent: &'a mut Channel,
}

impl<'a> Rank<'a> {
    /// Loads the crew's table, and calls `init`.
    pub fn join(parent: &'a mut Channel) -> Self {
        let (index, size, table): (_, _, Table) = parent.recv();
        let plugin = table.load();
        Self { index, size, communicator: Some(plugin.init(COMMUNICATOR).unwrap()), plugin, parent }
    }

    pub fn next(&self) -> usize {
        (self.index + 1) % self.size
    }

    pub fn previous(&self) -> usize {
        (self.index + self.size - 1) % self.size
    }

    /// Every rank's value. It makes no call of the plugin.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, value: T) -> Vec<T> {
        self.parent.send(&Message::Share(serde_json::to_value(value).unwrap()));
        self.parent.recv()
    }

    /// Waits for every rank, with no call of the plugin.
    pub fn meet(&mut self) {
        self.gather(());
    }

    /// Hands a value to [`Crew::reports`](super::Crew::reports), and repeats `work` until the parent's order comes.
    pub fn report<T: DeserializeOwned>(&mut self, value: impl Serialize, mut work: impl FnMut()) -> T {
        self.parent.send(&Message::Report(serde_json::to_value(value).unwrap()));
        while !self.parent.has_message() {
            work();
        }
        self.parent.recv()
    }

    pub fn communicator(&self) -> &Communicator {
        self.communicator.as_ref().expect("it is there until the rank is dropped")
    }

    /// Connects `device` to the other ranks.
    pub fn connect(&mut self, device: usize, caller: Caller) -> Result<Team> {
        let (listener, handle) = self.communicator().listen(device)?;
        listener.connect(&self.gather(handle), self.index, caller)
    }

    /// A team on the first device.
    #[track_caller]
    pub fn team(&mut self) -> Team {
        self.connect(0, Caller::Gin).unwrap()
    }

    /// A new team's context, with two windows of `len` bytes and one of signals.
    #[track_caller]
    pub fn member(&mut self, len: usize, kind: Kind) -> Member {
        Member::new(&self.team(), ONE_CONTEXT, len, [kind; 2]).unwrap()
    }
}

impl Drop for Rank<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.communicator.take().map(Communicator::finalize).transpose().unwrap();
        self.parent.send(&Message::Done(log::take().into_iter().map(Line::from).collect()));
    }
}
