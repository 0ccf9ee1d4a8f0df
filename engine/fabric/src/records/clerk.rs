//! The scribe's side: it reads each connection, and writes what has changed.

use std::mem::take;
use std::sync::Arc;

use braid_record::journal::{Journal, Occasion, Witness};
use braid_record::{Beat, StrandSample, StrandState};
use parking_lot::Mutex;

use super::{Book, Inbox, News};

pub(super) struct Clerk {
    inbox: Arc<Mutex<Inbox>>,
    accounts: Vec<Account>,
}

struct Account {
    book: Arc<Book>,
    /// For each strand that has a record, its last sample, without the time.
    told: Vec<Option<StrandSample>>,
}

impl Clerk {
    pub fn new(inbox: Arc<Mutex<Inbox>>) -> Self {
        Self { inbox, accounts: Vec::new() }
    }
}

impl Witness for Clerk {
    fn testify(&mut self, journal: &mut Journal, occasion: Occasion) {
        if occasion == Occasion::Drain {
            return;
        }
        let Inbox { books, lost } = take(&mut *self.inbox.lock());
        journal.losses.others += lost;
        self.accounts
            .extend(books.into_iter().map(|book| Account { told: vec![None; book.strands.len()], book }));
        self.accounts.retain_mut(|account| account.write(journal));
        journal.write(Beat { time: journal.clock().now(), ..Beat::default() });
    }
}

impl Account {
    /// Tells whether there will be more.
    fn write(&mut self, journal: &mut Journal) -> bool {
        let News { failovers, lost, last_samples } = take(&mut *self.book.news.lock());
        journal.losses.others += lost;
        let is_open = last_samples.is_none();
        let samples = last_samples.or_else(|| self.read()).unwrap_or_default();
        for (index, (strand, told)) in self.book.strands.iter().zip(&mut self.told).enumerate() {
            let sample = samples.get(index).map(|&it| StrandSample { strand: strand.key, ..it });
            let is_named =
                failovers.iter().any(|it| it.strand == strand.key || it.successor == Some(strand.key));
            // Most standbys are never needed.
            let is_used = |it: StrandSample| it.state == StrandState::Live || it.bytes + it.losses > 0;
            if told.is_none() && (is_named || !strand.standby || sample.is_some_and(is_used)) {
                journal.write(strand.clone());
                *told = Some(StrandSample::default());
            }
            if let Some((told, sample)) = told.as_mut().zip(sample)
                && std::mem::replace(told, StrandSample { time: 0, ..sample }) != *told
            {
                journal.write(sample);
            }
        }
        failovers.into_iter().for_each(|failover| journal.write(failover));
        is_open
    }

    fn read(&self) -> Option<Vec<StrandSample>> {
        let mut samples = vec![StrandSample::default(); self.told.len()];
        self.book.gauge.upgrade()?.read(&mut samples)?;
        let time = self.book.now();
        samples.iter_mut().for_each(|sample| sample.time = time);
        Some(samples)
    }
}
