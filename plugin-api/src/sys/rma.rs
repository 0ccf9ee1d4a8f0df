//! The RMA tables, versions 13 to 15. Version 13 is also GIN's.
#![allow(missing_docs, reason = "fields mirror NCCL's headers")]

use std::ffi::{c_char, c_int, c_void};

use super::gin;
use super::net::{Devices, GetProperties, Listen, Opaque, PropertiesV12};
use super::{Logger, Status};

/// `NCCL_NET_MR_FLAG_FORCE_SO`.
pub const MR_STRICT_ORDER: u64 = 0x1;
/// `NCCL_NET_MR_FLAG_SIGNAL_NEVER_RESET`.
pub const MR_SIGNAL_NEVER_RESET: u64 = 0x2;

/// `NCCL_NET_SIGNAL_OP_INC`.
pub const SIGNAL_INCREMENT: u32 = 0x1;
/// `NCCL_NET_SIGNAL_OP_ADD`.
pub const SIGNAL_ADD: u32 = 0x2;

/// `ncclRmaConfig_v14_t` and `_v15_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub n_contexts: c_int,
    pub traffic_class: c_int,
    pub rank_stride: c_int,
}

pub type Init = unsafe extern "C" fn(context: *mut Opaque, comm_id: u64, logger: Option<Logger>) -> Status;
pub type Connect = unsafe extern "C" fn(
    context: Opaque,
    handles: *const *mut c_void,
    ranks: c_int,
    rank: c_int,
    listener: Opaque,
    team: *mut Opaque,
) -> Status;
pub type CreateContext =
    unsafe extern "C" fn(team: Opaque, config: *const Config, context: *mut Opaque) -> Status;
pub type RegMrSym = unsafe extern "C" fn(
    team: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    flags: u64,
    window: *mut Opaque,
) -> Status;
pub type RegMrSymDmaBuf = unsafe extern "C" fn(
    team: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    flags: u64,
    window: *mut Opaque,
) -> Status;
pub type DeregMrSym = unsafe extern "C" fn(team: Opaque, window: Opaque) -> Status;
/// A call that takes one object and nothing else.
pub type OnObject = unsafe extern "C" fn(object: Opaque) -> Status;

/// A put or a get, with `$extra` before its request. A get's source is the peer's.
macro_rules! transfer {
    ($name:ident $(, $extra:ident: $type:ty)*) => {
        pub type $name = unsafe extern "C" fn(
            context: Opaque,
            index: c_int,
            from_offset: u64,
            from_window: Opaque,
            len: usize,
            to_offset: u64,
            to_window: Opaque,
            rank: u32,
            $($extra: $type,)*
            request: *mut Opaque,
        ) -> Status;
    };
}

transfer!(Transfer);
transfer!(TransferV15, options: u32);
transfer!(PutSignalV13, signal_offset: u64, signal_window: Opaque, value: u64, operation: u32);
transfer!(PutSignalV14, signal_offset: u64, signal_window: Opaque, value: u64, operation: u32, strong: bool);
transfer!(
    PutSignalV15, signal_offset: u64, signal_window: Opaque, value: u64, operation: u32, strong: bool, options: u32
);

pub type Flush = unsafe extern "C" fn(
    context: Opaque,
    index: c_int,
    window: Opaque,
    rank: u32,
    request: *mut Opaque,
) -> Status;
pub type Test = unsafe extern "C" fn(team: Opaque, request: Opaque, done: *mut c_int) -> Status;
pub type QueryLastError = unsafe extern "C" fn(context: Opaque, has_error: *mut bool) -> Status;

/// The layout that every version shares. They differ in some calls' arguments.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Table<Create, Register, RegisterDmaBuf, Move, PutSignal> {
    pub name: *const c_char,
    pub init: Option<Init>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV12>>,
    pub listen: Option<Listen>,
    pub connect: Option<Connect>,
    pub create_context: Option<Create>,
    pub reg_mr_sym: Option<Register>,
    pub reg_mr_sym_dma_buf: Option<RegisterDmaBuf>,
    pub dereg_mr_sym: Option<DeregMrSym>,
    pub destroy_context: Option<OnObject>,
    pub close_coll: Option<OnObject>,
    pub close_listen: Option<OnObject>,
    pub iput: Option<Move>,
    pub iput_signal: Option<PutSignal>,
    pub iget: Option<Move>,
    pub iflush: Option<Flush>,
    pub test: Option<Test>,
    /// `ginProgress` in version 13, and `rmaProgress` since.
    pub progress: Option<OnObject>,
    pub query_last_error: Option<QueryLastError>,
    pub finalize: Option<OnObject>,
}

// SAFETY: a table is never written, and its one pointer is to a constant string.
unsafe impl<A: Sync, B: Sync, C: Sync, D: Sync, E: Sync> Sync for Table<A, B, C, D, E> {}

/// `ncclRma_v13_t`, which is `ncclGin_v13_t`.
pub type TableV13 =
    Table<gin::CreateContext<gin::ConfigV13>, gin::RegMrSym, gin::RegMrSymDmaBuf, Transfer, PutSignalV13>;
/// `ncclRma_v14_t`.
pub type TableV14 = Table<CreateContext, RegMrSym, RegMrSymDmaBuf, Transfer, PutSignalV14>;
/// `ncclRma_v15_t`.
pub type TableV15 = Table<CreateContext, RegMrSym, RegMrSymDmaBuf, TransferV15, PutSignalV15>;
