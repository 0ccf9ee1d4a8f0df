//! Devices, contexts, queries and events.

use std::ffi::{CStr, c_char, c_int};
use std::io::Read;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use braid_ffi::generated::verbs::*;

use super::{
    Context, call, connect, destroyed, exchange, forward, host_directory, object, queues, set_errno, status,
};
use crate::call::{Call, Listed};

/// Acknowledging a port event names no context, so these can only be counted for the process.
static UNACKNOWLEDGED: AtomicI64 = AtomicI64::new(0);
static OPEN_CONTEXTS: AtomicI64 = AtomicI64::new(0);

#[derive(Clone)]
#[repr(C)]
pub struct Device {
    verbs: ibv_device,
    listed: Listed,
    host: PathBuf,
}

fn copy_name(field: &mut [c_char], text: &str) {
    field.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from as c_char);
}

pub fn list(host: &Path) -> Result<Vec<*mut ibv_device>, c_int> {
    let mut entries = vec![Listed { nic: 0, mlx5: 0, name: [0; 64] }; 256];
    let args = [entries.as_mut_ptr() as u64, entries.len() as u64];
    entries.truncate(exchange(&connect(host)?, Call::GetDeviceList, &args)? as usize);
    let devices = entries.into_iter().enumerate().map(|(index, listed)| {
        let name = CStr::from_bytes_until_nul(&listed.name).unwrap_or_default().to_string_lossy();
        let mut verbs = ibv_device { node_type: IBV_NODE_CA, ..Default::default() };
        copy_name(&mut verbs.name, &name);
        copy_name(&mut verbs.dev_name, &format!("uverbs{index}"));
        copy_name(&mut verbs.ibdev_path, &format!("/sys/class/infiniband/{name}"));
        object(Ok(Device { verbs, listed, host: host.into() })).cast()
    });
    Ok(devices.collect())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let Ok(mut devices) = host_directory().ok_or(libc::ENOSYS).and_then(list).map_err(set_errno) else {
        return null_mut();
    };
    // SAFETY: the count is optional, and writable if given.
    if let Some(count) = unsafe { count.as_mut() } {
        *count = devices.len() as c_int;
    }
    devices.push(null_mut());
    Box::into_raw(devices.into_boxed_slice()).cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_free_device_list(list: *mut *mut ibv_device) {
    let mut count = 0;
    // SAFETY: the list is a boxed slice of boxed devices that ends with null.
    unsafe {
        while !(*list.add(count)).is_null() {
            drop(Box::from_raw((*list.add(count)).cast::<Device>()));
            count += 1;
        }
        drop(Box::from_raw(std::ptr::slice_from_raw_parts_mut(list, count + 1)));
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the device is listed or open.
    unsafe { (*device).name.as_ptr() }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_mlx5dv_is_supported(device: *mut ibv_device) -> bool {
    // SAFETY: the device is listed or open, and so the start of a `Device`.
    unsafe { (*device.cast::<Device>()).listed.mlx5 != 0 }
}

fn open(device: Device) -> Result<Context, c_int> {
    let (commands, events) = (connect(&device.host)?, connect(&device.host)?);
    let id = exchange(&commands, Call::OpenDevice, &[device.listed.nic])?;
    exchange(&events, Call::OpenEvents, &[id])?;
    let mut verbs = verbs_context { sz: size_of::<verbs_context>(), ..Default::default() };
    verbs.query_port = Some(fake_query_port_extended);
    verbs.context.ops.post_send = Some(queues::fake_post_send);
    verbs.context.ops.post_recv = Some(queues::fake_post_recv);
    verbs.context.ops.poll_cq = Some(queues::poll_cq);
    verbs.context.cmd_fd = commands.as_raw_fd();
    verbs.context.async_fd = events.as_raw_fd();
    verbs.context.num_comp_vectors = 1;
    // All ones marks a context as the tail of a `verbs_context`.
    verbs.context.abi_compat = usize::MAX as *mut _;
    Ok(Context { commands: commands.into(), events, device, verbs })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: the device is the start of a `Device`, and a new context is ours alone.
    unsafe {
        let context = object(open((*device.cast::<Device>()).clone()));
        if context.is_null() {
            return null_mut();
        }
        OPEN_CONTEXTS.fetch_add(1, SeqCst);
        (*context).verbs.context.device = (&raw mut (*context).device).cast();
        &raw mut (*context).verbs.context
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_close_device(context: *mut ibv_context) -> c_int {
    let last = OPEN_CONTEXTS.fetch_sub(1, SeqCst) == 1;
    let unacknowledged = if last { UNACKNOWLEDGED.swap(0, SeqCst) } else { 0 };
    // SAFETY: the caller gives up an open context.
    unsafe { destroyed(Context::of(context), call(context, Call::CloseDevice, &[unacknowledged as u64])) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the same contract. The old entry point knows only the fields before this one.
    unsafe { fake_query_port_extended(context, port, attr, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    gid: *mut ibv_gid,
) -> c_int {
    // SAFETY: the context is open.
    -status(unsafe { call(context, Call::QueryGid, &[port.into(), index as u64, gid as u64]) }).signum()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    key: *mut u16,
) -> c_int {
    // SAFETY: the context is open.
    -status(unsafe { call(context, Call::QueryPkey, &[port.into(), index as u64, key as u64]) }).signum()
}

forward! {
    fake_ibv_query_device(context: ibv_context, attr: *mut ibv_device_attr) => QueryDevice;
    fake_query_port_extended(context: ibv_context, port: u8, attr: *mut ibv_port_attr, size: usize) => QueryPort;
    fake_ibv_query_port_speed(context: ibv_context, port: u32, speed: *mut u64) => QueryPortSpeed;
    fake_mlx5dv_query_device(context: ibv_context, attr: *mut mlx5dv_context) => Mlx5QueryDevice;
    fake_mlx5dv_get_data_direct_sysfs_path(context: ibv_context, path: *mut c_char, size: usize) => DataDirectPath;
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the context is open.
    let mut events = unsafe { &(*Context::of(context)).events };
    // One byte announces each event, but an event is withdrawn when its object is destroyed.
    loop {
        if let Err(error) = events.read_exact(&mut [0]) {
            set_errno(error.raw_os_error().unwrap_or(libc::EIO));
            return -1;
        }
        // SAFETY: the context is open.
        if unsafe { call(context, Call::GetAsyncEvent, &[event as u64]) }.is_ok() {
            UNACKNOWLEDGED.fetch_add(1, SeqCst);
            return 0;
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fake_ibv_ack_async_event(event: *mut ibv_async_event) {
    UNACKNOWLEDGED.fetch_sub(1, SeqCst);
    // SAFETY: the type says which member is set, and its object outlives the acknowledgement.
    unsafe {
        let element = (*event).element;
        let (context, handle) = match (*event).event_type {
            IBV_EVENT_CQ_ERR => ((*element.cq).context, (*element.cq).handle),
            IBV_EVENT_QP_FATAL..=IBV_EVENT_QP_ACCESS_ERR => ((*element.qp).context, (*element.qp).handle),
            _ => return,
        };
        let _ = call(context, Call::AckAsyncEvent, &[handle.into()]);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn fake_ibv_event_type_str(event: ibv_event_type) -> *const c_char {
    let text = match event {
        IBV_EVENT_CQ_ERR => c"completion queue overrun",
        IBV_EVENT_QP_FATAL..=IBV_EVENT_QP_ACCESS_ERR => c"queue pair error",
        IBV_EVENT_DEVICE_FATAL => c"device fatal",
        IBV_EVENT_PORT_ACTIVE => c"port active",
        IBV_EVENT_PORT_ERR => c"port error",
        IBV_EVENT_GID_CHANGE => c"GID change",
        IBV_EVENT_DEVICE_SPEED_CHANGE => c"speed change",
        _ => c"unknown",
    };
    text.as_ptr()
}
