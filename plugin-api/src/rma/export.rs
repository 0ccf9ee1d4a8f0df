//! What `export_rma!` expands to. Not for direct use.
//!
//! Every function here is unsafe for one reason: its pointers must be what NCCL's contract says they are.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::{Config, Rma, data};
use crate::one_sided::{Exported, OneSided, setup};
use crate::sys::Status;
use crate::sys::gin::{ConfigV13, DEVICE_PROXY, DeviceHandle};
use crate::sys::net::{Opaque, PropertiesV12};
use crate::sys::rma::{self as sys, Table, TableV13, TableV14, TableV15};

unsafe extern "C" fn get_properties<E: Exported>(device: c_int, out: *mut PropertiesV12) -> Status {
    // SAFETY: `out` is writable.
    unsafe { setup::describe::<E>(device, DEVICE_PROXY, out) }
}

unsafe extern "C" fn create_context<E: Exported<Plugin: Rma>>(
    team: Opaque,
    config: *const sys::Config,
    out: *mut Opaque,
) -> Status {
    // SAFETY: `config` is readable, and `out` is writable.
    unsafe {
        let raw = config.read();
        setup::create_context::<E>(team, out, null_mut(), |team| {
            let config = Config {
                contexts: setup::count("contexts", raw.n_contexts)?,
                traffic_class: raw.traffic_class.try_into().ok(),
                stride: setup::stride(raw.rank_stride),
            };
            Ok((E::Plugin::create_context(team, &config)?, None))
        })
    }
}

/// NCCL's proxy makes the device handle itself.
unsafe extern "C" fn create_context_v13<E: Exported<Plugin: Rma>>(
    team: Opaque,
    config: *const ConfigV13,
    out: *mut Opaque,
    _device_handle: *mut *mut DeviceHandle,
) -> Status {
    // SAFETY: `config` is readable, and `out` is writable.
    unsafe {
        let ConfigV13 { n_contexts, traffic_class, .. } = config.read();
        create_context::<E>(team, &sys::Config { n_contexts, traffic_class, rank_stride: 1 }, out)
    }
}

unsafe extern "C" fn reg_mr_sym<E: Exported>(
    team: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    flags: u64,
    out: *mut Opaque,
) -> Status {
    // SAFETY: the same pointers under the same contract.
    unsafe { setup::reg_mr_sym::<E>(team, data, len, kind, flags, out, null_mut()) }
}

unsafe extern "C" fn reg_mr_sym_dma_buf<E: Exported>(
    team: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    flags: u64,
    out: *mut Opaque,
) -> Status {
    // SAFETY: the same pointers under the same contract.
    unsafe { setup::reg_mr_sym_dma_buf::<E>(team, data, len, kind, offset, fd, flags, out, null_mut()) }
}

macro_rules! table {
    ($version:ident -> $table:ty { $($field:ident: $($call:ident)::+),* }) => {
        pub const fn $version<E: Exported<Plugin: Rma>>() -> $table {
            Table {
                name: E::Plugin::NAME.as_ptr(),
                init: Some(setup::init::<E>),
                devices: Some(setup::devices::<E>),
                get_properties: Some(get_properties::<E>),
                listen: Some(setup::listen::<E>),
                connect: Some(setup::connect::<E>),
                dereg_mr_sym: Some(setup::dereg_mr_sym::<E>),
                destroy_context: Some(setup::destroy_context::<E>),
                close_coll: Some(setup::close_coll::<E>),
                close_listen: Some(setup::close_listen::<E>),
                iflush: Some(data::iflush::<E>),
                test: Some(data::test::<E>),
                progress: Some(setup::progress::<E>),
                query_last_error: Some(setup::query_last_error::<E>),
                finalize: Some(setup::finalize::<E>),
                $($field: Some($($call)::+::<E>),)*
            }
        }
    };
}

table!(v13 -> TableV13 {
    create_context: create_context_v13, reg_mr_sym: setup::reg_mr_sym, reg_mr_sym_dma_buf: setup::reg_mr_sym_dma_buf,
    iput: data::iput, iput_signal: data::iput_signal_v13, iget: data::iget
});
table!(v14 -> TableV14 {
    create_context: create_context, reg_mr_sym: reg_mr_sym, reg_mr_sym_dma_buf: reg_mr_sym_dma_buf,
    iput: data::iput, iput_signal: data::iput_signal_v14, iget: data::iget
});
table!(v15 -> TableV15 {
    create_context: create_context, reg_mr_sym: reg_mr_sym, reg_mr_sym_dma_buf: reg_mr_sym_dma_buf,
    iput: data::iput_v15, iput_signal: data::iput_signal_v15, iget: data::iget_v15
});
