//! What the network plugins and the hardware's counters tell.

use super::Metric;
use crate::Nanos;
use crate::codec::{codes, structures};

codes! {
    pub enum Transport {
        Rdma = 1 "RDMA",
        Tcp = 2 "TCP",
    }

    pub enum StrandState {
        Live = 1 "live",
        /// A standby that is not needed.
        Idle = 2 "idle",
        /// It was fenced, and is being retried.
        Lost = 3 "lost",
        /// Its whole link has failed for good.
        Failed = 4 "failed",
        Closed = 5 "closed",
    }

    pub enum Change {
        Lost = 1 "lost",
        /// Traffic that had no path goes on over this strand.
        Resumed = 2 "resumed",
        /// A lost strand works again.
        Back = 3 "back",
        /// The whole link has failed for good. The strand is its first.
        Failed = 4 "failed",
        /// The same, because the peer closed, failed or died. That is no fault of the path.
        PeerEnded = 5 "peer ended",
    }
}

structures! {
    /// One end of one path. It is recorded before its first sample or failover.
    pub struct Strand {
        /// What other records of this series call it.
        pub key: u32,
        /// The same for all strands of one link, within this series.
        pub link: u32,
        pub transport: Transport,
        /// Whether payload leaves by this end. Only such an end knows busy time and waiting bytes.
        pub sending: bool,
        /// A port as `NCCL_IB_HCA` names it, or an interface.
        pub nic: String,
        pub peer_nic: String,
        /// The peer's [`Source`](super::Source) has the same host, pid and process.
        pub peer_host: String,
        pub peer_pid: u32,
        pub peer_process: u64,
        /// Tells apart the strands of one link between the same two ports, as on a bond.
        pub lane: u32,
        /// Whether it carries traffic only when the link's own device cannot.
        pub standby: bool,
        /// What our port claims, or one member of a bond. 0 if unknown.
        pub nominal_mbps: u32,
    }

    /// A strand's counts since it opened. They are recorded with each beat at which they changed.
    #[derive(Copy)]
    pub struct StrandSample {
        pub strand: u32,
        pub time: Nanos as Host,
        pub state: StrandState,
        /// Payload that was acknowledged, or that arrived. A get counts only at its origin. A plain TCP connection
/// counts its headers too, and times nothing.
        pub bytes: u64,
        /// The bytes that were timed, and for how long they were in flight: their ratio is the path's speed.
        /// Small messages are not timed, and waiting for the receiver to offer a buffer does not count.
        pub timed_bytes: u64,
        pub busy: Nanos,
        /// Bytes that the path has taken, or should take, and has not acknowledged.
        pub waiting_bytes: u64,
        /// For how long an acknowledgement has been due. A peer that is merely slow to receive causes none.
        pub silence: Nanos,
        pub resent_bytes: u64,
        pub losses: u64,
    }

    pub struct Failover {
        pub strand: u32,
        pub time: Nanos as Host,
        pub change: Change,
        /// In words.
        pub cause: String,
        /// The strand that took over, if one has.
        pub successor: Option<u32>,
        /// How long traffic paused, or how long the strand was away.
        pub pause: Option<Nanos>,
    }

    /// What a NIC port, or all NVLinks or C2C links of a GPU, carried between two times, for any process.
    ///
    /// Every process that sees a device records it. Count each host's device once.
    pub struct Throughput {
        pub metric: Metric,
        /// The GPU's UUID, or the port's or the interface's name.
        pub device: String,
        pub start: Nanos as Host,
        pub stop: Nanos as Host,
        pub sent_bytes: u64,
        pub received_bytes: u64,
        /// The port's counters of errors and congestion that rose in that time.
        pub faults: Vec<Count>,
    }

    pub struct Count {
        pub name: String,
        pub rise: u64,
    }
}
