//! Who wrote a series, whether it is alive, and what it could not record.

use super::{Operation, Span};
use crate::Nanos;
use crate::codec::{codes, structures};

codes! {
    /// The library that wrote a series.
    pub enum Plugin {
        Profiler = 1 "profiler",
        Net = 2 "net",
        Rma = 3 "rma",
        Gin = 4 "gin",
    }

    /// How deep the profiler looks. Each level includes those before it.
    pub enum Level {
        Operations = 1 "operations",
        Proxy = 2 "proxy",
        Steps = 3 "steps",
        All = 4 "all",
    }

    pub enum Ending {
        /// The library's last communicator or connection closed.
        Closed = 1 "closed",
        /// The process called `exit` with some still open.
        Exited = 2 "exited",
    }

    /// Something that Braid measures where it can.
    pub enum Metric {
        NicPort = 1 "NIC port",
        NvLink = 2 "NVLink",
        C2c = 3 "C2C",
        KernelTime = 4 "kernel time",
        GraphReplays = 5 "graph replays",
        /// The time at which an operation was called, and whether it came from a graph.
        ApiCalls = 6 "API calls",
        /// The names of functions, types, algorithms or protocols.
        Names = 7 "names",
        Communicators = 8 "communicators",
    }
}

structures! {
    /// The first record of each file.
    pub struct Source {
        pub plugin: Plugin,
        /// The host's name, and `/` and `NCCL_HOSTID` if that is set.
        pub host: String,
        pub pid: u32,
        /// The same in each library of one process, and in no other process, even with equal hosts and pids.
        pub process: u64,
        /// When the series began. Its clock is the wall clock as it stood then, advanced by `CLOCK_MONOTONIC`.
        pub started: Nanos as Host,
        /// `CLOCK_MONOTONIC` at that time. Processes with one `boot_id` share it, outside time namespaces.
        pub monotonic: Nanos,
        pub boot_id: String,
        /// This file's place in its series. If the first that is left is not 0, older ones made room.
        pub part: u32,
        /// Braid's version.
        pub release: String,
    }

    /// What the profiler asks NCCL for, from this time on.
    pub struct Depth {
        pub time: Nanos as Host,
        pub level: Level,
        /// NCCL's event mask.
        pub mask: u32,
        /// Fixed for the process. Never compare sequence numbers between ranks that differ in it.
        pub kernel_events: bool,
        /// The version of the profiler table that NCCL chose.
        pub interface: u32,
    }

    /// A sign of life, twice a second, also when idle. It follows all that had finished by its time.
    pub struct Beat {
        pub time: Nanos as Host,
        /// How many operations are unfinished.
        pub open_count: u64,
        /// The oldest of them on each communicator, oldest first. Each is recorded again when it ends.
        pub open: Vec<Operation>,
        /// The oldest unfinished spans.
        pub open_spans: Vec<Span>,
    }

    /// What was lost or refused since the series began. The latest stands. With none, nothing was.
    pub struct Losses {
        pub time: Nanos as Host,
        /// Operations that are in the totals but have no record: the table was full, or a write failed.
        pub operations: u64,
        /// Other records, lost likewise.
        pub others: u64,
        /// Events with a handle or context that was stale, or never ours.
        pub stale_handles: u64,
        /// Proxy operations done for another process, under PXN.
        pub foreign_events: u64,
        pub write_errors: u64,
        /// Operations that were in the files which made room for newer ones.
        pub trimmed_operations: u64,
        pub last_error: String,
    }

    /// A series that stops without this was killed, is cut off from its disk, or is still running.
    /// More may follow it, if the process makes a new communicator.
    pub struct End {
        pub time: Nanos as Host,
        pub how: Ending,
    }

    /// Something is not measured, and why. A [`Throughput`](super::Throughput) of a later time overrides it.
    pub struct Absence {
        pub time: Nanos as Host,
        pub metric: Metric,
        /// The GPU's UUID or the port's name. Empty if it holds for the whole process.
        pub device: String,
        pub reason: String,
    }
}
