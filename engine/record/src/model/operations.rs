//! What NCCL tells the profiler.

use crate::Nanos;
use crate::codec::{codes, structures};

codes! {
    pub enum Function {
        AllReduce = 1 "AllReduce",
        AllGather = 2 "AllGather",
        ReduceScatter = 3 "ReduceScatter",
        Broadcast = 4 "Broadcast",
        Reduce = 5 "Reduce",
        Send = 6 "Send",
        Recv = 7 "Recv",
        AlltoAll = 8 "AlltoAll",
        Gather = 9 "Gather",
        Scatter = 10 "Scatter",
        AllGatherV = 11 "AllGatherV",
    }

    pub enum Datatype {
        Int8 = 1 "ncclInt8",
        Uint8 = 2 "ncclUint8",
        Int32 = 3 "ncclInt32",
        Uint32 = 4 "ncclUint32",
        Int64 = 5 "ncclInt64",
        Uint64 = 6 "ncclUint64",
        Float16 = 7 "ncclFloat16",
        Float32 = 8 "ncclFloat32",
        Float64 = 9 "ncclFloat64",
        Bfloat16 = 10 "ncclBfloat16",
        Float8e4m3 = 11 "ncclFloat8e4m3",
        Float8e5m2 = 12 "ncclFloat8e5m2",
    }

    pub enum Algorithm {
        Tree = 1 "TREE",
        Ring = 2 "RING",
        CollnetDirect = 3 "COLLNET_DIRECT",
        CollnetChain = 4 "COLLNET_CHAIN",
        Nvls = 5 "NVLS",
        NvlsTree = 6 "NVLS_TREE",
        Pat = 7 "PAT",
        /// Copy engines and no kernel. These have sequence numbers and totals of their own.
        CopyEngine = 8 "CE",
        /// A symmetric-memory kernel.
        Symmetric = 9 "SYMMETRIC",
    }

    pub enum Protocol {
        Ll = 1 "LL",
        Ll128 = 2 "LL128",
        Simple = 3 "SIMPLE",
    }

    /// How far an operation has come. Only a [`Beat`](super::Beat) holds the first three.
    pub enum Stage {
        /// The application has called it. NCCL may be connecting, or waiting for the group to end.
        Called = 1 "called",
        Enqueued = 2 "enqueued",
        /// Its kernel has started on some channel.
        Running = 3 "running",
        /// Its kernel has stopped on every channel.
        Finished = 4 "finished",
        /// NCCL does not tell of its end: kernel events are off, or it has none, or later ones finished.
        Untimed = 5 "untimed",
        /// It was unfinished when its communicator ended, or was aged out of a table that had filled.
        Abandoned = 6 "abandoned",
    }

    pub enum SpanKind {
        /// The outermost `ncclGroupStart` to `ncclGroupEnd`. Marks: the first returned, the second was called.
        GroupCall = 1 "group call",
        /// One kernel plan being enqueued.
        Group = 2 "group",
        KernelLaunch = 3 "kernel launch",
        /// One channel of a kernel. It has GPU times.
        KernelChannel = 4 "kernel channel",
        /// A phase of a channel, with GPU times. `number` is NCCL's id of the phase.
        KernelPhase = 5 "kernel phase",
        /// One channel's traffic with one peer, one way. `number` is its count of steps.
        ProxyOp = 6 "proxy op",
        /// One transfer of a proxy op; `number` is the step. The marks are the starts of its waits: for the GPU,
        /// the peer and the network if it sends, and for the network, the flush and the GPU if it receives.
        ProxyStep = 7 "proxy step",
        /// The net plugin's part of a step. `number` is the queue pair or the socket.
        NetTransfer = 8 "net transfer",
        ProxySleep = 9 "proxy sleep",
        /// The proxy takes in `number` new ops.
        ProxyAppend = 10 "proxy append",
        /// The moment at which the proxy runs out of work.
        ProxyIdle = 11 "proxy idle",
        /// The moment at which it finds some.
        ProxyActive = 12 "proxy active",
        /// A barrier of a copy-engine collective being enqueued, among `number` ranks.
        CopySync = 13 "copy sync",
        /// A batch of `number` copies being enqueued.
        CopyBatch = 14 "copy batch",
    }
}

structures! {
    /// One rank of a communicator. It is recorded when it opens, and again when it closes.
    pub struct Communicator {
        /// What other records of this series call it. A process may hold several ranks of one `id`.
        pub key: u32,
        /// NCCL's hash, the same on all its ranks.
        pub id: u64,
        pub name: String,
        pub rank: u32,
        pub ranks: u32,
        pub nodes: u32,
        pub opened: Nanos as Host,
        pub closed: Option<Nanos> as Host,
        /// The GPU's UUID as NVML spells it, or empty.
        pub gpu: String,
    }

    /// A collective, a send or a receive. These are recorded as they end, which is not always in order.
    #[derive(Copy)]
    pub struct Operation {
        /// Counts up within the series, with gaps.
        pub id: u64,
        pub communicator: u32,
        pub function: Function,
        pub stage: Stage,
        /// NCCL's count for this function, from 0. For a send or a receive, our count for this peer and direction.
        /// One that was only called has none yet.
        pub sequence: Option<u64>,
        /// As the application gave them, if its call was seen. Else AllGather and Broadcast are in bytes.
        pub count: u64,
        pub datatype: Datatype,
        /// The peer of a send or a receive, or the root of a function that has one.
        pub peer: Option<u32>,
        pub algorithm: Algorithm,
        pub protocol: Protocol,
        pub channels: u32,
        /// Whether it is one replay of a CUDA graph. A replay has no `called`.
        pub replay: bool,
        pub called: Option<Nanos> as Host,
        pub enqueued: Option<Nanos> as Host,
        /// When NCCL's proxy saw the first channel start, and the last one stop. It sees them late, never early.
        pub start_seen: Option<Nanos> as Host,
        pub stop_seen: Option<Nanos> as Host,
        /// The earliest start and the latest stop, on the GPU's own clock. See [`Operation::run_time`].
        pub gpu_start: Option<Nanos> as Gpu,
        pub gpu_stop: Option<Nanos> as Gpu,
        /// Whether some channel gave a time of zero, or stopped before it started.
        pub impossible_times: bool,
        /// The application's tag, from NCCL 2.31.
        pub tag: u64,
    }

    /// Counts since a communicator opened, which hold even when records were lost. The latest stands.
    #[derive(Copy)]
    pub struct Total {
        pub communicator: u32,
        pub function: Function,
        /// Sends and receives are counted by peer.
        pub peer: Option<u32>,
        pub copy_engine: bool,
        /// Operations that NCCL enqueued, with each replay of a graph.
        pub enqueued: u64,
        /// The sum of their [`Operation::bytes`].
        pub bytes: u64,
        /// Calls outside graphs, and calls captured into one. NCCL names neither peer nor engine at the call, so
        /// these are in the function's total that has no peer and no copy engine.
        pub called: u64,
        pub captured: u64,
    }

    /// An event of the deeper levels.
    #[derive(Copy)]
    pub struct Span {
        /// Counts up within the series, apart from operations.
        pub id: u64,
        pub kind: SpanKind,
        /// None for work done for another process.
        pub communicator: Option<u32>,
        /// The operation that it serves, and the span that it is part of.
        pub operation: Option<u64>,
        pub parent: Option<u64>,
        pub start: Nanos as Host,
        pub first_mark: Option<Nanos> as Host,
        pub second_mark: Option<Nanos> as Host,
        pub third_mark: Option<Nanos> as Host,
        /// None if it is still open, or never stopped.
        pub stop: Option<Nanos> as Host,
        pub channel: Option<u32>,
        pub peer: Option<u32>,
        pub sending: bool,
        pub bytes: u64,
        pub number: u64,
        /// The process that the work is for, if that is another one.
        pub foreign_pid: Option<u32>,
        pub gpu_start: Option<Nanos> as Gpu,
        pub gpu_stop: Option<Nanos> as Gpu,
    }
}

impl Function {
    pub fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }
}

impl Datatype {
    /// In bytes. NCCL has no name for `ncclUint8`, so an unknown type counts as one.
    #[inline]
    pub fn size(self) -> u64 {
        match self {
            Self::Other | Self::Int8 | Self::Uint8 | Self::Float8e4m3 | Self::Float8e5m2 => 1,
            Self::Float16 | Self::Bfloat16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float32 => 4,
            Self::Int64 | Self::Uint64 | Self::Float64 => 8,
        }
    }
}

impl Operation {
    /// The count times the type's size. For AllGather and ReduceScatter that is one rank's share.
    pub fn bytes(&self) -> u64 {
        self.count.saturating_mul(self.datatype.size())
    }

    /// How long its kernel ran, by the GPU's clock, with any wait for late ranks. None unless that is known.
    pub fn run_time(&self) -> Option<Nanos> {
        let known = self.stage == Stage::Finished && !self.impossible_times;
        self.gpu_stop?.checked_sub(self.gpu_start?).filter(|_| known)
    }
}
