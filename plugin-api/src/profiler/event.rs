//! Events and their states, the same for every version of the table.

use std::ffi::{CStr, c_char, c_int};
use std::marker::PhantomData;

use crate::sys::profiler as sys;

/// NCCL's name for a function, a type, an algorithm or a protocol.
#[derive(Clone, Copy)]
pub struct Name<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Name<'a> {
    /// # Safety
    /// `text` is null, or a C string for `'a`.
    #[inline(always)]
    pub(super) unsafe fn new(text: *const c_char) -> Self {
        Self(text, PhantomData)
    }

    /// The text, which is empty if NCCL gave none.
    pub fn text(self) -> &'a CStr {
        // SAFETY: the promise to `new`.
        if self.0.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0) } }
    }

    /// A key to cache its meaning by, without reading it: these names are constants of NCCL's library.
    #[inline(always)]
    pub fn address(self) -> usize {
        self.0.addr()
    }
}

impl std::fmt::Debug for Name<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.text().fmt(f)
    }
}

/// Something that NCCL starts to do.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The outermost group, explicit or not, on the caller's thread.
    GroupCall {
        /// Whether a CUDA graph is capturing it.
        captured: bool,
    },
    /// The application calls a collective. Its parent is the group call.
    CollectiveCall(Call<'a>),
    /// The application sends or receives. Its parent is the group call.
    PointToPointCall(Call<'a>),
    /// A kernel is launched, or captured. Its parent is the group call.
    KernelLaunch,
    /// A kernel plan is enqueued. In version 4 it is the parent of the next two.
    Group,
    /// A collective is enqueued. Its parent is its call, which returns with each replay of a graph.
    Collective(Collective<'a>),
    /// A send or a receive is enqueued, likewise.
    PointToPoint(PointToPoint<'a>),
    /// One channel of its parent's kernel has started.
    KernelChannel {
        /// The channel.
        channel: u8,
        /// The GPU's clock, in nanoseconds.
        gpu_time: u64,
    },
    /// A phase of its parent, a kernel's channel, has started.
    KernelPhase {
        /// The channel.
        channel: u8,
        /// NCCL's number for the phase.
        phase: u8,
        /// Its name.
        name: Name<'a>,
        /// The GPU's clock, in nanoseconds.
        gpu_time: u64,
    },
    /// The proxy takes up one channel's network traffic with one peer, for its parent.
    ProxyOp(ProxyOp),
    /// One transfer of its parent, a proxy op. Its context is as foreign as that op's.
    ProxyStep {
        /// Its number within the op.
        step: u32,
    },
    /// The proxy thread's own comings and goings. These are very frequent.
    ProxyControl,
    /// The net plugin's part of its parent, a proxy step. `None` if the payload is of an unknown kind.
    Net(Option<Transfer>),
    /// A collective is enqueued on copy engines. It has no channels, algorithm or protocol.
    CopyCollective(Collective<'a>),
    /// A barrier of such a collective is enqueued.
    CopySync {
        /// How many ranks take part.
        ranks: u32,
    },
    /// A batch of its copies is enqueued.
    CopyBatch {
        /// How many there are.
        copies: u32,
        /// Their total length.
        bytes: u64,
    },
}

/// What the application asked for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The operation, such as `AllReduce` or `Send`.
    pub function: Name<'a>,
    /// How many elements it moves.
    pub count: u64,
    /// The elements' type, such as `ncclFloat32`.
    pub datatype: Name<'a>,
    /// NCCL does not give the peer of a send or a receive here.
    pub root: u32,
    /// Whether a CUDA graph is capturing it.
    pub captured: bool,
    /// The application's tag for it; zero before version 7.
    pub tag: u64,
}

/// A collective, as NCCL planned it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Collective<'a> {
    /// Counts the communicator's collectives of this function.
    pub sequence: u64,
    /// The operation, such as `AllReduce` or `Send`.
    pub function: Name<'a>,
    /// AllGather and Broadcast come converted to bytes.
    pub count: u64,
    /// The elements' type, such as `ncclFloat32`.
    pub datatype: Name<'a>,
    /// The root rank, for an operation that has one.
    pub root: u32,
    /// How many channels its kernel uses.
    pub channels: u8,
    /// Such as `RING` or `TREE`.
    pub algorithm: Name<'a>,
    /// `LL`, `LL128` or `SIMPLE`.
    pub protocol: Name<'a>,
    /// Whether it runs a symmetric-memory kernel. Before version 7, those have no such event.
    pub symmetric: bool,
    /// The application's tag for it; zero before version 7.
    pub tag: u64,
}

/// A send or a receive, as NCCL planned it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PointToPoint<'a> {
    /// The operation, such as `AllReduce` or `Send`.
    pub function: Name<'a>,
    /// How many elements it moves.
    pub count: u64,
    /// The elements' type, such as `ncclFloat32`.
    pub datatype: Name<'a>,
    /// The other rank.
    pub peer: u32,
    /// How many channels its kernel uses.
    pub channels: u8,
    /// The application's tag for it; zero before version 7.
    pub tag: u64,
}

/// The network traffic of one channel with one peer, one way.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ProxyOp {
    /// The process that it is for. If that is another, the context and the parent are that process's.
    pub pid: u32,
    /// The channel.
    pub channel: u8,
    /// The other rank.
    pub peer: u32,
    /// How many transfers it has.
    pub steps: u32,
    /// The size of a chunk.
    pub chunk_bytes: u32,
    /// Whether it sends, and does not receive.
    pub sending: bool,
}

/// What a net plugin tells the profiler of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transfer {
    /// It went by RDMA.
    QueuePair {
        /// The net plugin's device.
        device: u32,
        /// The queue pair's number.
        number: u32,
        /// The message's length.
        bytes: usize,
    },
    /// It went by a socket.
    Socket {
        /// The socket.
        descriptor: i32,
        /// The message's length.
        bytes: usize,
    },
}

/// A state that an event reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// A group call's `ncclGroupStart` has returned.
    GroupStarted,
    /// Its `ncclGroupEnd` is called.
    GroupEnding,
    /// A kernel's channel or phase has stopped, at this time on the GPU's clock.
    KernelStopped(u64),
    /// A proxy op has begun.
    InProgress,
    /// A sending step waits for the GPU's data.
    SendWaitsForGpu,
    /// It waits for the peer's buffer. This repeats with each retry.
    SendWaitsForPeer,
    /// It has given so many bytes to the network.
    SendWaitsForNetwork(usize),
    /// A receiving step waits for the network.
    ReceiveWaitsForNetwork,
    /// It has so many bytes, and waits for their flush.
    ReceiveWaitsForFlush(usize),
    /// It waits for the GPU to take them.
    ReceiveWaitsForGpu,
    /// The proxy has nothing to do.
    Idle,
    /// It has work again.
    Active,
    /// It goes to sleep.
    Sleep,
    /// It wakes.
    Wakeup,
    /// It starts to take in new ops.
    Append,
    /// It has taken in so many.
    Appended(u32),
    /// Any other, by NCCL's number.
    Other(c_int),
}

impl State {
    /// # Safety
    /// `arguments` is null, or holds what belongs to the state.
    #[inline(always)]
    pub(super) unsafe fn new(state: c_int, arguments: *const sys::StateArgs) -> Self {
        // SAFETY: the caller's promise; each member is read only for its own state.
        unsafe {
            let arguments = arguments.as_ref().unwrap_or(&sys::StateArgs { p_timer: 0 });
            match state {
                sys::KERNEL_CH_STOP | sys::KERNEL_PHASE_STOP => Self::KernelStopped(arguments.p_timer),
                sys::GROUP_START_API_STOP => Self::GroupStarted,
                sys::GROUP_END_API_START => Self::GroupEnding,
                sys::OP_IN_PROGRESS => Self::InProgress,
                sys::STEP_SEND_GPU_WAIT => Self::SendWaitsForGpu,
                sys::STEP_SEND_PEER_WAIT => Self::SendWaitsForPeer,
                sys::STEP_SEND_WAIT => Self::SendWaitsForNetwork(arguments.trans_size),
                sys::STEP_RECV_WAIT => Self::ReceiveWaitsForNetwork,
                sys::STEP_RECV_FLUSH_WAIT => Self::ReceiveWaitsForFlush(arguments.trans_size),
                sys::STEP_RECV_GPU_WAIT => Self::ReceiveWaitsForGpu,
                sys::CTRL_IDLE => Self::Idle,
                sys::CTRL_ACTIVE => Self::Active,
                sys::CTRL_SLEEP => Self::Sleep,
                sys::CTRL_WAKEUP => Self::Wakeup,
                sys::CTRL_APPEND => Self::Append,
                sys::CTRL_APPEND_END => Self::Appended(natural(arguments.appended_proxy_ops)),
                other => Self::Other(other),
            }
        }
    }
}

#[inline(always)]
pub(super) fn natural(number: c_int) -> u32 {
    number.try_into().unwrap_or(0)
}
