//! The GIN tables, versions 13 and 14.
#![allow(missing_docs, reason = "fields mirror NCCL's headers")]

use std::ffi::{c_char, c_int, c_void};

use super::Status;
use super::net::{Devices, GetProperties, Listen, Opaque, PropertiesV12};
pub use super::rma::TableV13;
use super::rma::{Connect, DeregMrSym, Init, OnObject, QueryLastError};

/// `NCCL_NET_DEVICE_GIN_PROXY`.
pub const DEVICE_PROXY: c_int = 2;
/// `NCCL_NET_DEVICE_GIN_GDAKI`.
pub const DEVICE_GDAKI: c_int = 3;
/// `NCCL_NET_DEVICE_GIN_GPI`.
pub const DEVICE_GPI: c_int = 4;

/// `ncclGinProperties_v14_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Properties {
    pub supports_strong_signals: bool,
    pub supports_va_signals: bool,
}

/// `ncclGinConfig_v13_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ConfigV13 {
    pub n_signals: c_int,
    pub n_counters: c_int,
    pub n_contexts: c_int,
    pub queue_depth: c_int,
    pub traffic_class: c_int,
}

/// `ncclGinConfig_v14_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ConfigV14 {
    pub n_signals: c_int,
    pub n_counters: c_int,
    pub n_contexts: c_int,
    pub queue_depth: c_int,
    pub traffic_class: c_int,
    pub backend_version: c_int,
    pub rank_stride: c_int,
}

/// `ncclNetDeviceHandle_v11_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeviceHandle {
    pub net_device_type: c_int,
    pub net_device_version: c_int,
    /// An address for the GPU.
    pub handle: usize,
    pub size: usize,
    pub needs_proxy_progress: c_int,
}

pub type GetGinProperties = unsafe extern "C" fn(properties: *mut Properties) -> Status;
pub type CreateContext<Config> = unsafe extern "C" fn(
    team: Opaque,
    config: *const Config,
    context: *mut Opaque,
    device_handle: *mut *mut DeviceHandle,
) -> Status;
pub type RegMrSym = unsafe extern "C" fn(
    team: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    flags: u64,
    window: *mut Opaque,
    device_window: *mut Opaque,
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
    device_window: *mut Opaque,
) -> Status;

/// `ncclGin_v14_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct TableV14 {
    pub name: *const c_char,
    pub init: Option<Init>,
    pub devices: Option<Devices>,
    pub get_gin_properties: Option<GetGinProperties>,
    pub get_properties: Option<GetProperties<PropertiesV12>>,
    pub listen: Option<Listen>,
    pub connect: Option<Connect>,
    pub create_context: Option<CreateContext<ConfigV14>>,
    pub reg_mr_sym: Option<RegMrSym>,
    pub reg_mr_sym_dma_buf: Option<RegMrSymDmaBuf>,
    pub dereg_mr_sym: Option<DeregMrSym>,
    pub destroy_context: Option<OnObject>,
    pub close_coll: Option<OnObject>,
    pub close_listen: Option<OnObject>,
    pub gin_progress: Option<OnObject>,
    pub query_last_error: Option<QueryLastError>,
    pub finalize: Option<OnObject>,
}

// SAFETY: a table is never written, and its one pointer is to a constant string.
unsafe impl Sync for TableV14 {}
