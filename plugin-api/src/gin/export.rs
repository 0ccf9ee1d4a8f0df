//! What `export_gin!` expands to. Not for direct use.
//!
//! Every function here is unsafe for one reason: its pointers must be what NCCL's contract says they are.

use std::ffi::c_int;

use super::{Config, Gin};
use crate::one_sided::{Exported, OneSided, setup};
use crate::sys::gin::{ConfigV14, DeviceHandle, Properties, TableV14};
use crate::sys::net::{Opaque, PropertiesV12};
use crate::sys::{SUCCESS, Status};

unsafe extern "C" fn get_gin_properties<G: Gin>(out: *mut Properties) -> Status {
    let properties =
        Properties { supports_strong_signals: G::STRONG_SIGNALS, supports_va_signals: G::VA_SIGNALS };
    // SAFETY: `out` is writable.
    unsafe { out.write(properties) };
    SUCCESS
}

unsafe extern "C" fn get_properties<E: Exported<Plugin: Gin>>(
    device: c_int,
    out: *mut PropertiesV12,
) -> Status {
    // SAFETY: `out` is writable.
    unsafe { setup::describe::<E>(device, E::Plugin::BACKEND as c_int, out) }
}

unsafe extern "C" fn create_context<E: Exported<Plugin: Gin>>(
    team: Opaque,
    config: *const ConfigV14,
    out: *mut Opaque,
    device_handle: *mut *mut DeviceHandle,
) -> Status {
    // SAFETY: `config` is readable.
    let raw = unsafe { config.read() };
    let create = |team: &_| {
        let config = Config {
            contexts: setup::count("contexts", raw.n_contexts)?,
            signals: setup::count("signals", raw.n_signals)?,
            counters: setup::count("counters", raw.n_counters)?,
            queue_depth: raw.queue_depth.try_into().unwrap_or(0),
            traffic_class: raw.traffic_class.try_into().ok(),
            backend_version: setup::count("as the backend's version", raw.backend_version)?,
            stride: setup::stride(raw.rank_stride),
        };
        let (context, handle) = E::Plugin::create_context(team, &config)?;
        let handle = DeviceHandle {
            net_device_type: handle.backend as c_int,
            net_device_version: handle.version,
            handle: handle.address,
            size: 0,
            needs_proxy_progress: handle.needs_progress.into(),
        };
        Ok((context, Some(handle)))
    };
    // SAFETY: `out` and `device_handle` are writable.
    unsafe { setup::create_context::<E>(team, out, device_handle, create) }
}

pub const fn v14<E: Exported<Plugin: Gin>>() -> TableV14 {
    TableV14 {
        name: E::Plugin::NAME.as_ptr(),
        init: Some(setup::init::<E>),
        devices: Some(setup::devices::<E>),
        get_gin_properties: Some(get_gin_properties::<E::Plugin>),
        get_properties: Some(get_properties::<E>),
        listen: Some(setup::listen::<E>),
        connect: Some(setup::connect::<E>),
        create_context: Some(create_context::<E>),
        reg_mr_sym: Some(setup::reg_mr_sym::<E>),
        reg_mr_sym_dma_buf: Some(setup::reg_mr_sym_dma_buf::<E>),
        dereg_mr_sym: Some(setup::dereg_mr_sym::<E>),
        destroy_context: Some(setup::destroy_context::<E>),
        close_coll: Some(setup::close_coll::<E>),
        close_listen: Some(setup::close_listen::<E>),
        gin_progress: Some(setup::progress::<E>),
        query_last_error: Some(setup::query_last_error::<E>),
        finalize: Some(setup::finalize::<E>),
    }
}
