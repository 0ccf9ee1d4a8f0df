//! The net tables, versions 10 to 12.
#![allow(missing_docs, reason = "fields mirror NCCL's headers")]

use std::ffi::{c_char, c_int, c_void};

use super::{Logger, ProfilerCallback, Status};

/// `NCCL_NET_HANDLE_MAXSIZE`.
pub const HANDLE_BYTES: usize = 128;
/// `NCCL_NET_MAX_REQUESTS`: receives in flight on one comm.
pub const MAX_REQUESTS: usize = 32;
/// What `*request` holds on entry to `irecv` when NCCL does not need the completion.
pub const OPTIONAL_RECV_COMPLETION: usize = 0x1;

pub const PTR_HOST: c_int = 0x1;
pub const PTR_CUDA: c_int = 0x2;
pub const PTR_DMABUF: c_int = 0x4;

/// An object that the plugin owns and NCCL only hands back.
pub type Opaque = *mut c_void;

/// `ncclNetVDeviceProps_v10_t` to `_v12_t`, which differ in `N`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct VDeviceProps<const N: usize> {
    pub ndevs: c_int,
    pub devs: [c_int; N],
}

/// `ncclNetCommConfig_v10_t` to `_v12_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CommConfig {
    pub traffic_class: c_int,
}

/// `ncclNetCommAttr_v11_t` and `_v12_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CommAttr {
    pub max_concurrent_peers: i32,
    pub min_concurrent_peers: i32,
    pub max_flows_per_peer: i32,
    pub min_flows_per_peer: i32,
}

/// `ncclNetAttr_v11_t` and `_v12_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NetAttr {
    pub send_comm_attr: CommAttr,
    pub recv_comm_attr: CommAttr,
    pub op: u32,
    pub algo: u32,
    pub proto: u32,
}

/// The fields that every version of the properties starts with, followed by that version's own.
macro_rules! properties {
    ($(#[$doc:meta])* $name:ident, $members:literal, { $($field:ident: $type:ty),* }) => {
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug)]
        pub struct $name {
            pub name: *const c_char,
            pub pci_path: *const c_char,
            pub guid: u64,
            pub ptr_support: c_int,
            pub reg_is_global: c_int,
            pub force_flush: c_int,
            pub speed: c_int,
            pub port: c_int,
            pub latency: f32,
            pub max_comms: c_int,
            pub max_recvs: c_int,
            pub net_device_type: c_int,
            pub net_device_version: c_int,
            pub v_props: VDeviceProps<$members>,
            pub max_p2p_bytes: usize,
            pub max_coll_bytes: usize,
            $(pub $field: $type,)*
        }
    };
}

properties!(
    /// `ncclNetProperties_v10_t`.
    PropertiesV10, 4, {}
);
properties!(
    /// `ncclNetProperties_v11_t`.
    PropertiesV11, 4, { max_multi_request_size: c_int }
);
properties!(
    /// `ncclNetProperties_v12_t`.
    PropertiesV12, 8, { max_multi_request_size: c_int, rail_id: i16, plane_id: i16 }
);

pub type InitV10 = unsafe extern "C" fn(Option<Logger>, Option<ProfilerCallback>) -> Status;
pub type Init = unsafe extern "C" fn(
    context: *mut Opaque,
    comm_id: u64,
    config: *const CommConfig,
    logger: Option<Logger>,
    profiler: Option<ProfilerCallback>,
) -> Status;
pub type Devices = unsafe extern "C" fn(count: *mut c_int) -> Status;
pub type GetProperties<P> = unsafe extern "C" fn(device: c_int, properties: *mut P) -> Status;
pub type ListenV10 =
    unsafe extern "C" fn(device: c_int, handle: *mut c_void, listener: *mut Opaque) -> Status;
pub type Listen = unsafe extern "C" fn(
    context: Opaque,
    device: c_int,
    handle: *mut c_void,
    listener: *mut Opaque,
) -> Status;
pub type ConnectV10 = unsafe extern "C" fn(
    device: c_int,
    config: *const CommConfig,
    handle: *mut c_void,
    comm: *mut Opaque,
    device_handle: *mut Opaque,
) -> Status;
pub type Connect = unsafe extern "C" fn(
    context: Opaque,
    device: c_int,
    handle: *mut c_void,
    comm: *mut Opaque,
    device_handle: *mut Opaque,
) -> Status;
pub type Accept =
    unsafe extern "C" fn(listener: Opaque, comm: *mut Opaque, device_handle: *mut Opaque) -> Status;
pub type RegMr = unsafe extern "C" fn(
    comm: Opaque,
    data: *mut c_void,
    size: usize,
    kind: c_int,
    region: *mut Opaque,
) -> Status;
pub type RegMrDmaBuf = unsafe extern "C" fn(
    comm: Opaque,
    data: *mut c_void,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    region: *mut Opaque,
) -> Status;
pub type DeregMr = unsafe extern "C" fn(comm: Opaque, region: Opaque) -> Status;
pub type Isend = unsafe extern "C" fn(
    comm: Opaque,
    data: *mut c_void,
    size: usize,
    tag: c_int,
    region: Opaque,
    profiler_handle: Opaque,
    request: *mut Opaque,
) -> Status;
pub type Irecv = unsafe extern "C" fn(
    comm: Opaque,
    n: c_int,
    data: *mut *mut c_void,
    sizes: *mut usize,
    tags: *mut c_int,
    regions: *mut Opaque,
    profiler_handles: *mut Opaque,
    request: *mut Opaque,
) -> Status;
pub type Iflush = unsafe extern "C" fn(
    comm: Opaque,
    n: c_int,
    data: *mut *mut c_void,
    sizes: *mut c_int,
    regions: *mut Opaque,
    request: *mut Opaque,
) -> Status;
pub type Test = unsafe extern "C" fn(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status;
pub type Close = unsafe extern "C" fn(object: Opaque) -> Status;
pub type GetDeviceMr =
    unsafe extern "C" fn(comm: Opaque, region: Opaque, device_region: *mut Opaque) -> Status;
pub type IrecvConsumed = unsafe extern "C" fn(comm: Opaque, n: c_int, request: Opaque) -> Status;
pub type MakeVDevice<const N: usize> =
    unsafe extern "C" fn(device: *mut c_int, members: *const VDeviceProps<N>) -> Status;
pub type SetNetAttr = unsafe extern "C" fn(context: Opaque, attributes: *const NetAttr) -> Status;

/// The calls from `accept` to `irecvConsumed`, which stand in this order in every version.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CommCalls {
    pub accept: Option<Accept>,
    pub reg_mr: Option<RegMr>,
    pub reg_mr_dma_buf: Option<RegMrDmaBuf>,
    pub dereg_mr: Option<DeregMr>,
    pub isend: Option<Isend>,
    pub irecv: Option<Irecv>,
    pub iflush: Option<Iflush>,
    pub test: Option<Test>,
    pub close_send: Option<Close>,
    pub close_recv: Option<Close>,
    pub close_listen: Option<Close>,
    pub get_device_mr: Option<GetDeviceMr>,
    pub irecv_consumed: Option<IrecvConsumed>,
}

/// `ncclNet_v10_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct TableV10 {
    pub name: *const c_char,
    pub init: Option<InitV10>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<PropertiesV10>>,
    pub listen: Option<ListenV10>,
    pub connect: Option<ConnectV10>,
    pub comm: CommCalls,
    pub make_v_device: Option<MakeVDevice<4>>,
}

/// A table with contexts, whose properties are `P` and whose fused devices have at most `N` members.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Table<P, const N: usize> {
    pub name: *const c_char,
    pub init: Option<Init>,
    pub devices: Option<Devices>,
    pub get_properties: Option<GetProperties<P>>,
    pub listen: Option<Listen>,
    pub connect: Option<Connect>,
    pub comm: CommCalls,
    pub make_v_device: Option<MakeVDevice<N>>,
    pub finalize: Option<Close>,
    pub set_net_attr: Option<SetNetAttr>,
}

/// `ncclNet_v11_t`.
pub type TableV11 = Table<PropertiesV11, 4>;
/// `ncclNet_v12_t`.
pub type TableV12 = Table<PropertiesV12, 8>;

// SAFETY: a table holds function pointers and a pointer to a name that nobody writes.
unsafe impl Sync for TableV10 {}
// SAFETY: as for `TableV10`.
unsafe impl<P, const N: usize> Sync for Table<P, N> {}
