//! The profiler plugin, and the records of the others. Events come from stock NCCL, or from `braid-host`.

mod counters;
mod events;
mod handles;
mod losses;
mod places;
mod stock;
mod strands;

use std::path::PathBuf;

use braid_host::profiler::{Collective, Handle, Member, Profiler};
use braid_record::{Function, Plugin, Total};
use braid_rig::build;
use braid_rig::nccl::Job;
use braid_suites::records::Log;
use braid_suites::{Process, all};
use tempfile::TempDir;

const MEMBER: Member = Member { id: 0xc0ffee, name: "world", nodes: 2, ranks: 2, rank: 0 };

/// A child that can load the plugin by its name, and the directory of its records.
fn child() -> (Process, TempDir) {
    build::staged_plugin("profiler").unwrap();
    let directory = tempfile::tempdir().unwrap();
    let process = Process::new().env("LD_LIBRARY_PATH", build::plugin_folder());
    (process.env("BRAID_DIR", directory.path()), directory)
}

fn profiled(job: Job) -> (Job, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    (job.env("NCCL_PROFILER_PLUGIN", "braid").env("BRAID_DIR", directory.path().to_str().unwrap()), directory)
}

/// In a child.
fn directory() -> PathBuf {
    std::env::var_os("BRAID_DIR").unwrap().into()
}

#[track_caller]
fn wait(done: impl Fn() -> bool) {
    braid_host::wait("the plugin's own threads", || Ok(done().then_some(()))).unwrap();
}

/// The plugin, with one communicator.
struct Rank {
    plugin: Profiler,
    context: Handle,
}

impl Rank {
    fn new() -> Self {
        Self::on_table(6)
    }

    fn on_table(version: u32) -> Self {
        let plugin = Profiler::load("braid", version).unwrap();
        Self { context: plugin.init(MEMBER).unwrap(), plugin }
    }

    fn all_reduces(&self, sequences: std::ops::Range<u64>) {
        let (mask, pid) = (self.plugin.mask(), std::process::id());
        sequences
            .for_each(|sequence| self.plugin.play(self.context, Collective::all_reduce(sequence), mask, pid));
    }

    #[track_caller]
    fn when(&self, ready: impl Fn(&Log) -> bool) -> Log {
        Log::when(directory(), Plugin::Profiler, ready)
    }

    /// Ends the communicator, and gives all that was written.
    #[track_caller]
    fn finish(&self) -> Log {
        self.plugin.finalize(self.context);
        let log = self.when(|log| matches!(log.records.last(), Some(braid_record::Record::End(_))));
        assert_eq!(log.flaws, []);
        log
    }
}

#[track_caller]
fn total(log: &Log, function: Function) -> Total {
    *all!(log, Total).rfind(|it| it.function == function && !it.copy_engine).expect("there is a total")
}
