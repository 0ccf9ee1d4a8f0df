//! The calls that every RMA and GIN table has.
//!
//! Every function here is unsafe for one reason: its pointers must be what NCCL's contract says they are.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use super::contexts::{Context, closed};
use super::instance::device_index;
use super::{Exported, Nccl, OneSided, WindowOptions};
use crate::boundary::{bad_argument, enter};
use crate::net::properties::{RawProperties, int};
use crate::net::{DmaBuf, Handle, Memory, MemoryKind};
use crate::sys::gin::DeviceHandle;
use crate::sys::net::{Opaque, PTR_HOST, PropertiesV12};
use crate::sys::rma::{MR_SIGNAL_NEVER_RESET, MR_STRICT_ORDER};
use crate::sys::{Logger, Status};
use crate::{Error, ErrorKind, Result, logger};

type TeamOf<E> = <<E as Exported>::Plugin as OneSided>::Team;
type ContextOf<E> = <<E as Exported>::Plugin as OneSided>::Context;

/// A count in one of NCCL's configurations.
pub(crate) fn count(what: &str, value: c_int) -> Result<usize> {
    value.try_into().map_err(|_| bad_argument(format_args!("createContext was asked for {value} {what}")))
}

/// An unset stride arrives as zero.
pub(crate) fn stride(value: c_int) -> usize {
    value.try_into().unwrap_or(1).max(1)
}

pub(crate) unsafe extern "C" fn init<E: Exported>(
    context: *mut Opaque,
    communicator: u64,
    log: Option<Logger>,
) -> Status {
    // SAFETY: NCCL's logger outlives its plugins, and `context` is writable.
    enter("init", || unsafe {
        logger::install(log, E::Plugin::NAME);
        context.write(without_provenance_mut(E::instance().init(communicator, &Nccl::behind(log))?));
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn devices<E: Exported>(count: *mut c_int) -> Status {
    enter("devices", || {
        let devices = E::instance().plugin()?.devices();
        // SAFETY: `count` is writable.
        unsafe { count.write(int(devices)) };
        Ok(())
    })
}

/// # Safety
/// `out` is writable.
pub(crate) unsafe fn describe<E: Exported>(device: c_int, kind: c_int, out: *mut PropertiesV12) -> Status {
    enter("getProperties", || {
        let plugin = E::instance().plugin()?;
        let device = device_index(&*plugin, device)?;
        let properties = plugin.properties(device)?;
        if !properties.max_group.is_power_of_two() {
            let (name, group) = (&properties.name, properties.max_group);
            let message = format_args!("{name} has groups of {group}, and NCCL needs a power of two");
            return Err(Error::new(ErrorKind::Internal, message));
        }
        let raw = PropertiesV12 { net_device_type: kind, ..PropertiesV12::new(device, &properties)? };
        // SAFETY: the caller's promise.
        unsafe { out.write(raw) };
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn listen<E: Exported>(
    context: Opaque,
    device: c_int,
    handle: *mut c_void,
    listener: *mut Opaque,
) -> Status {
    // SAFETY: `handle` has room for a whole handle, and `listener` is writable.
    enter("listen", || unsafe {
        let (id, made) = E::instance().listen(context.addr(), device)?;
        handle.cast::<Handle>().write(made);
        listener.write(without_provenance_mut(id));
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn connect<E: Exported>(
    context: Opaque,
    handles: *const *mut c_void,
    ranks: c_int,
    rank: c_int,
    listener: Opaque,
    team: *mut Opaque,
) -> Status {
    // SAFETY: `handles` holds `ranks` pointers to whole handles, and `team` is writable.
    enter("connect", || unsafe {
        team.write(null_mut());
        let position = usize::try_from(rank).ok().filter(|_| rank < ranks);
        let position =
            position.ok_or_else(|| bad_argument(format_args!("there is no rank {rank} among {ranks}")))?;
        let handles: Vec<_> =
            (0..ranks).map(|peer| handles.offset(peer as isize).read().cast::<Handle>().read()).collect();
        let id = E::instance().connect(context.addr(), listener.addr(), &handles, position)?;
        team.write(without_provenance_mut(id));
        Ok(())
    })
}

/// The body of every version's `createContext`.
///
/// # Safety
/// `out` is writable, and so is `device_handle` unless it is null.
pub(crate) unsafe fn create_context<E: Exported>(
    team: Opaque,
    out: *mut Opaque,
    device_handle: *mut *mut DeviceHandle,
    create: impl FnOnce(&TeamOf<E>) -> Result<(ContextOf<E>, Option<DeviceHandle>)>,
) -> Status {
    // SAFETY: the caller's promise. NCCL only reads the handle, and only while its context is open.
    enter("createContext", || unsafe {
        out.write(null_mut());
        let team = E::instance().team("createContext", team.addr())?;
        let (object, handle) = create(&team.object)?;
        let context = Arc::new(Context::new(team, object, handle));
        let handle = context.device_handle.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        out.write(without_provenance_mut(E::instance().contexts.insert(context)?));
        if !device_handle.is_null() {
            device_handle.write(handle.cast_mut());
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn reg_mr_sym<E: Exported>(
    team: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    flags: u64,
    window: *mut Opaque,
    device_window: *mut Opaque,
) -> Status {
    // SAFETY: the same pointers under the same contract.
    unsafe { reg_mr_sym_dma_buf::<E>(team, data, len, kind, 0, -1, flags, window, device_window) }
}

pub(crate) unsafe extern "C" fn reg_mr_sym_dma_buf<E: Exported>(
    team: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    flags: u64,
    out: *mut Opaque,
    device_window: *mut Opaque,
) -> Status {
    // SAFETY: `fd` is negative or open for this call, `out` is writable, and `device_window` is that or null.
    enter("regMrSym", || unsafe {
        out.write(null_mut());
        let team = E::instance().team("regMrSym", team.addr())?;
        let kind = if kind == PTR_HOST { MemoryKind::Host } else { MemoryKind::Device };
        let dma_buf = (fd >= 0).then(|| DmaBuf { fd: BorrowedFd::borrow_raw(fd), offset });
        let memory = Memory { address: data.expose_provenance(), len, kind, dma_buf };
        let options = WindowOptions {
            strict: flags & MR_STRICT_ORDER != 0,
            signals_never_reset: flags & MR_SIGNAL_NEVER_RESET != 0,
        };
        let window = E::Plugin::register(&team.object, memory, options)?;
        let Some(number) = isize::try_from(window).ok().filter(|&number| number != 0) else {
            E::Plugin::deregister(&team.object, window)?;
            let message = format_args!("the plugin named a window {window}; NCCL takes 1 to 2^63 - 1");
            return Err(Error::new(ErrorKind::Internal, message));
        };
        out.write(without_provenance_mut(number.cast_unsigned()));
        if !device_window.is_null() {
            device_window.write(out.read());
        }
        Ok(())
    })
}

/// A closed team has freed its windows already.
pub(crate) unsafe extern "C" fn dereg_mr_sym<E: Exported>(team: Opaque, window: Opaque) -> Status {
    enter("deregMrSym", || match E::instance().find_team(team.addr()) {
        Some(team) if !window.is_null() => E::Plugin::deregister(&team.object, window.addr() as u64),
        _ => Ok(()),
    })
}

pub(crate) unsafe extern "C" fn progress<E: Exported>(context: Opaque) -> Status {
    // SAFETY: NCCL does not close a context while it drives it.
    match unsafe { E::instance().contexts.get(context.addr()) } {
        Some(context) => context.enter("progress", E::Plugin::progress),
        None => closed("progress"),
    }
}

pub(crate) unsafe extern "C" fn query_last_error<E: Exported>(context: Opaque, out: *mut bool) -> Status {
    enter("queryLastError", || {
        let failed = E::instance().contexts.has_failed(context.addr());
        // SAFETY: `out` is writable.
        unsafe { out.write(failed) };
        Ok(())
    })
}

fn close(call: &'static str, body: impl FnOnce()) -> Status {
    enter(call, || {
        body();
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn destroy_context<E: Exported>(context: Opaque) -> Status {
    close("destroyContext", || E::instance().contexts.close(|id, _| id == context.addr()))
}

pub(crate) unsafe extern "C" fn close_coll<E: Exported>(team: Opaque) -> Status {
    close("closeColl", || E::instance().close_team(team.addr()))
}

pub(crate) unsafe extern "C" fn close_listen<E: Exported>(listener: Opaque) -> Status {
    close("closeListen", || E::instance().close_listener(listener.addr()))
}

pub(crate) unsafe extern "C" fn finalize<E: Exported>(context: Opaque) -> Status {
    close("finalize", || E::instance().finalize(context.addr()))
}
