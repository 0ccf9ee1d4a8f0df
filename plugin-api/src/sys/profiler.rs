//! The profiler tables, versions 4 to 7.
//!
//! Later versions only append to an event's fields, so each of their structures starts with the earlier one.
#![allow(missing_docs, reason = "fields mirror NCCL's headers")]

use std::ffi::{c_char, c_int, c_void};

use super::net::Opaque;
use super::{Logger, Status};

// The types of event, which are also the bits of the mask.
pub const GROUP: u64 = 1 << 0;
pub const COLL: u64 = 1 << 1;
pub const P2P: u64 = 1 << 2;
pub const PROXY_OP: u64 = 1 << 3;
pub const PROXY_STEP: u64 = 1 << 4;
pub const PROXY_CTRL: u64 = 1 << 5;
pub const KERNEL_CH: u64 = 1 << 6;
pub const NET_PLUGIN: u64 = 1 << 7;
pub const GROUP_API: u64 = 1 << 8;
pub const COLL_API: u64 = 1 << 9;
pub const P2P_API: u64 = 1 << 10;
pub const KERNEL_LAUNCH: u64 = 1 << 11;
pub const CE_COLL: u64 = 1 << 12;
pub const CE_SYNC: u64 = 1 << 13;
pub const CE_BATCH: u64 = 1 << 14;
pub const KERNEL_PHASE: u64 = 1 << 15;

// `ncclProfilerEventState_t`.
pub const STEP_SEND_GPU_WAIT: c_int = 8;
pub const STEP_SEND_WAIT: c_int = 9;
pub const STEP_RECV_WAIT: c_int = 10;
pub const STEP_RECV_FLUSH_WAIT: c_int = 11;
pub const STEP_RECV_GPU_WAIT: c_int = 12;
pub const CTRL_IDLE: c_int = 13;
pub const CTRL_ACTIVE: c_int = 14;
pub const CTRL_SLEEP: c_int = 15;
pub const CTRL_WAKEUP: c_int = 16;
pub const CTRL_APPEND: c_int = 17;
pub const CTRL_APPEND_END: c_int = 18;
pub const OP_IN_PROGRESS: c_int = 19;
pub const STEP_SEND_PEER_WAIT: c_int = 20;
pub const NET_PLUGIN_UPDATE: c_int = 21;
pub const KERNEL_CH_STOP: c_int = 22;
pub const GROUP_START_API_STOP: c_int = 23;
pub const GROUP_END_API_START: c_int = 24;
pub const KERNEL_PHASE_STOP: c_int = 31;

// The actions of the net plugin's callback.
pub const NET_EVENT_START: c_int = 0;
pub const NET_EVENT_STOP: c_int = 1;

/// The id of a net event whose payload is a [`NetIb`].
pub const NET_IB_V1: i64 = 1 << 16 | 1;
/// The id of a net event whose payload is a [`NetSocket`].
pub const NET_SOCKET_V1: i64 = 2 << 16 | 1;
/// The one `type` that each of those payloads has.
pub const NET_TRANSFER: u8 = 1;

macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name {
            $(pub $field: $type,)*
        }
    )*};
}

type Text = *const c_char;

structures! {
    GroupApi { graph_captured: bool, group_depth: c_int }
    CollApi { func: Text, count: usize, datatype: Text, root: c_int, stream: Opaque, graph_captured: bool }
    P2pApi { func: Text, count: usize, datatype: Text, stream: Opaque, graph_captured: bool }
    KernelLaunch { stream: Opaque }
    CollV4 {
        seq_number: u64, func: Text, send_buff: *const c_void, recv_buff: Opaque, count: usize, root: c_int,
        datatype: Text, n_channels: u8, n_warps: u8, algo: Text, proto: Text
    }
    CollV5 { v4: CollV4, parent_group: Opaque }
    CollV7 { v5: CollV5, kernel_variant: Text, is_sym_coll: bool, user_tag: u64 }
    P2pV4 { func: Text, buff: Opaque, datatype: Text, count: usize, peer: c_int, n_channels: u8 }
    P2pV5 { v4: P2pV4, parent_group: Opaque }
    ProxyOp { pid: c_int, channel_id: u8, peer: c_int, n_steps: c_int, chunk_size: c_int, is_send: c_int }
    ProxyStep { step: c_int }
    KernelCh { channel_id: u8, p_timer: u64 }
    KernelPhase { channel_id: u8, phase_id: u8, phase_name: Text, p_timer: u64 }
    NetPlugin { id: i64, data: Opaque }
    CeColl {
        seq_number: u64, func: Text, send_buff: *const c_void, recv_buff: Opaque, count: usize, root: c_int,
        datatype: Text, sync_strategy: Text, intra_batch_sync: bool, batch_size: u32, num_batches: u32,
        ce_seq_num: u32, stream: Opaque
    }
    CeCollSync { is_complete: bool, n_ranks: c_int }
    CeCollBatch { num_ops: c_int, total_bytes: usize, use_intra_sync: bool }

    /// `ncclProfilerNetIbDescr_v1_t`.
    NetIb { r#type: u8, qp: Qp }
    Qp { device: c_int, wr_id: u64, opcode: c_int, qp_num: c_int, length: usize }
    /// `ncclProfilerNetSockDescr_v1_t`.
    NetSocket { r#type: u8, sock: Sock }
    Sock { fd: c_int, op: c_int, length: usize }
}

/// An event's fields, and the tag that version 7 adds to them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Tagged<T> {
    pub event: T,
    pub user_tag: u64,
}

macro_rules! bodies {
    ($($name:ident { $($field:ident: $type:ty),* })*) => {$(
        /// The union in a descriptor.
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub union $name {
            pub proxy_op: ProxyOp,
            pub proxy_step: ProxyStep,
            pub kernel_ch: KernelCh,
            pub net_plugin: NetPlugin,
            $(pub $field: $type,)*
        }
    )*};
}

bodies! {
    BodyV4 { coll: CollV4, p2p: P2pV4 }
    BodyV5 {
        coll: CollV5, p2p: P2pV5, group_api: GroupApi, coll_api: CollApi, p2p_api: P2pApi, kernel_launch: KernelLaunch
    }
    BodyV6 {
        coll: CollV5, p2p: P2pV5, group_api: GroupApi, coll_api: CollApi, p2p_api: P2pApi, kernel_launch: KernelLaunch,
        ce_coll: CeColl, ce_coll_sync: CeCollSync, ce_coll_batch: CeCollBatch
    }
    BodyV7 {
        coll: CollV7, p2p: Tagged<P2pV5>, group_api: GroupApi, coll_api: Tagged<CollApi>, p2p_api: Tagged<P2pApi>,
        kernel_launch: KernelLaunch, ce_coll: Tagged<CeColl>, ce_coll_sync: CeCollSync, ce_coll_batch: CeCollBatch,
        kernel_phase: KernelPhase
    }
}

/// `ncclProfilerEventDescr_v4_t` to `_v7_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Descriptor<Type, Body> {
    pub r#type: Type,
    pub parent_obj: Opaque,
    pub rank: c_int,
    pub body: Body,
}

pub type DescriptorV4 = Descriptor<u8, BodyV4>;
pub type DescriptorV5 = Descriptor<u64, BodyV5>;
pub type DescriptorV6 = Descriptor<u64, BodyV6>;
pub type DescriptorV7 = Descriptor<u64, BodyV7>;

/// `ncclProfilerEventStateArgs_v4_t` to `_v7_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub union StateArgs {
    pub trans_size: usize,
    pub appended_proxy_ops: c_int,
    pub data: Opaque,
    pub p_timer: u64,
}

pub type InitV4 = unsafe extern "C" fn(
    context: *mut Opaque,
    mask: *mut c_int,
    name: *const c_char,
    id: u64,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    log: Option<Logger>,
) -> Status;

pub type Init = unsafe extern "C" fn(
    context: *mut Opaque,
    id: u64,
    mask: *mut c_int,
    name: *const c_char,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    log: Option<Logger>,
) -> Status;

/// `ncclProfiler_v4_t` to `_v7_t`.
#[repr(C)]
pub struct Table<I, D> {
    pub name: *const c_char,
    pub init: Option<I>,
    pub start_event:
        Option<unsafe extern "C" fn(context: Opaque, handle: *mut Opaque, event: *mut D) -> Status>,
    pub stop_event: Option<unsafe extern "C" fn(handle: Opaque) -> Status>,
    pub record_event_state:
        Option<unsafe extern "C" fn(handle: Opaque, state: c_int, arguments: *mut StateArgs) -> Status>,
    pub finalize: Option<unsafe extern "C" fn(context: Opaque) -> Status>,
}

// SAFETY: a table is never written, and its name is a static string.
unsafe impl<I: Sync, D> Sync for Table<I, D> {}

pub type TableV4 = Table<InitV4, DescriptorV4>;
pub type TableV5 = Table<Init, DescriptorV5>;
pub type TableV6 = Table<Init, DescriptorV6>;
pub type TableV7 = Table<Init, DescriptorV7>;
