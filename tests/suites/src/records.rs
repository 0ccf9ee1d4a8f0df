//! What plugins have written, read back whole.

use std::path::Path;
use std::time::{Duration, Instant};

use braid_record::{Flaw, Losses, Metric, Plugin, Reader, Record, Source};

/// The records of one kind in a [`Log`], in order: `all!(log, Operation)`.
#[macro_export]
macro_rules! all {
    ($log:expr, $kind:ident) => {
        $log.records.iter().filter_map(|record| match record {
            ::braid_record::Record::$kind(it) => Some(it),
            _ => None,
        })
    };
}

/// One series.
#[derive(Debug)]
pub struct Log {
    pub source: Source,
    pub records: Vec<Record>,
    pub flaws: Vec<Flaw>,
    /// The size of its files.
    pub bytes: u64,
}

impl Log {
    /// Every series of one plugin, by host and then by pid.
    pub fn read(directory: impl AsRef<Path>, plugin: Plugin) -> Vec<Self> {
        let read = |series: braid_record::Series| {
            let (mut records, mut flaws) = (Vec::new(), Vec::new());
            Reader::new(&series)
                .for_each(|item| item.map_or_else(|it| flaws.push(it), |it| records.push(it)));
            let Record::Source(source) = records.first()?.clone() else { return None };
            let bytes = series.files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum();
            (source.plugin == plugin).then_some(Self { source, records, flaws, bytes })
        };
        let series = braid_record::list(directory.as_ref()).unwrap_or_default();
        let mut logs: Vec<_> = series.into_iter().filter_map(read).collect();
        logs.sort_by_key(|log| (log.source.host.clone(), log.source.pid));
        logs
    }

    /// The directory's one series of the profiler.
    #[track_caller]
    pub fn only(directory: impl AsRef<Path>) -> Self {
        let logs = Self::read(directory, Plugin::Profiler);
        let count = logs.len();
        let Ok([log]) = <[_; 1]>::try_from(logs) else { panic!("there are {count} series of the profiler") };
        log
    }

    /// The first series of a plugin that is `ready`, within a minute.
    #[track_caller]
    pub fn when(directory: impl AsRef<Path>, plugin: Plugin, ready: impl Fn(&Self) -> bool) -> Self {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let mut logs = Self::read(&directory, plugin);
            if let Some(index) = logs.iter().position(&ready) {
                return logs.swap_remove(index);
            }
            let ends: Vec<_> =
                logs.iter().map(|log| &log.records[log.records.len().saturating_sub(12)..]).collect();
            assert!(Instant::now() < deadline, "the records never came; they end with {ends:#?}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    pub fn losses(&self) -> Losses {
        Losses { time: 0, ..all!(self, Losses).next_back().cloned().unwrap_or_default() }
    }

    /// The latest reason that something is not measured, or nothing.
    pub fn absence(&self, metric: Metric) -> &str {
        all!(self, Absence).rfind(|it| it.metric == metric).map_or("", |it| &it.reason)
    }
}
