//! The table's data calls. They take no lock and allocate nothing.
//!
//! They rely on NCCL's contract: `request` and `done` are writable, and a context is not closed during a call on it.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};

use super::{Place, Request, Rma, Route, Signal, Transfer};
use crate::Result;
use crate::boundary::bad_argument;
use crate::one_sided::contexts::{SLOT_BITS, closed};
use crate::one_sided::{Exported, OneSided};
use crate::sys::net::Opaque;
use crate::sys::rma::{SIGNAL_ADD, SIGNAL_INCREMENT};
use crate::sys::{SUCCESS, Status};

#[inline(always)]
fn place(window: Opaque, offset: u64) -> Place {
    Place { window: window.addr() as u64, offset }
}

#[inline(always)]
fn signal(at: Place, value: u64, operation: u32, strong: bool) -> Result<Signal> {
    #[cold]
    fn unknown(operation: u32) -> crate::Error {
        bad_argument(format_args!("{operation} is not a signal operation; 1 increments and 2 adds"))
    }
    match operation {
        SIGNAL_INCREMENT => Ok(Signal { at, add: 1, strong }),
        SIGNAL_ADD => Ok(Signal { at, add: value, strong }),
        _ => Err(unknown(operation)),
    }
}

/// # Safety
/// As the module says.
#[inline(always)]
unsafe fn start<E: Exported>(
    call: &'static str,
    id: Opaque,
    (index, rank): (c_int, u32),
    out: *mut Opaque,
    body: impl FnOnce(&<E::Plugin as OneSided>::Context, Route) -> Result<Option<Request>>,
) -> Status {
    // SAFETY: the caller's promise.
    let Some(context) = (unsafe { E::instance().contexts.get(id.addr()) }) else { return closed(call) };
    let route = Route { index: index.cast_unsigned() as usize, peer: rank as usize };
    context.enter(
        call,
        #[inline(always)]
        |context| {
            #[allow(clippy::cast_possible_truncation, reason = "NCCL runs on 64-bit machines only")]
            let request = body(context, route)?.map_or(null_mut(), |request| {
                without_provenance_mut((request << SLOT_BITS) as usize | (id.addr() % (1 << SLOT_BITS)))
            });
            // SAFETY: the caller's promise.
            unsafe { out.write(request) };
            Ok(())
        },
    )
}

/// Defines a put or a get with the arguments of one table version.
macro_rules! transfer {
    ($name:ident, $call:literal, ($($extra:ident: $type:ty),*), |$context:ident, $route:ident, $bytes:ident| $body:expr) => {
        pub(super) unsafe extern "C" fn $name<E: Exported<Plugin: Rma>>(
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
        ) -> Status {
            let $bytes = Transfer { from: place(from_window, from_offset), to: place(to_window, to_offset), len };
            // SAFETY: NCCL's contract.
            unsafe {
                start::<E>($call, context, (index, rank), request, #[inline(always)] |$context, $route| $body.map(Some))
            }
        }
    };
}

// Version 15's only option asks to hold an operation for a batch, which a plugin may do until `progress` anyway.
transfer!(iput, "iput", (), |context, route, bytes| E::Plugin::put(context, route, bytes, None));
transfer!(iput_v15, "iput", (_options: u32), |context, route, bytes| E::Plugin::put(context, route, bytes, None));
transfer!(iget, "iget", (), |context, route, bytes| E::Plugin::get(context, route, bytes));
transfer!(iget_v15, "iget", (_options: u32), |context, route, bytes| E::Plugin::get(context, route, bytes));
transfer!(
    iput_signal_v13, "iputSignal", (offset: u64, window: Opaque, value: u64, operation: u32),
    |context, route, bytes| {
        E::Plugin::put(context, route, bytes, Some(signal(place(window, offset), value, operation, true)?))
    }
);
transfer!(
    iput_signal_v14, "iputSignal", (offset: u64, window: Opaque, value: u64, operation: u32, strong: bool),
    |context, route, bytes| {
        E::Plugin::put(context, route, bytes, Some(signal(place(window, offset), value, operation, strong)?))
    }
);
transfer!(
    iput_signal_v15, "iputSignal",
    (offset: u64, window: Opaque, value: u64, operation: u32, strong: bool, _options: u32),
    |context, route, bytes| {
        E::Plugin::put(context, route, bytes, Some(signal(place(window, offset), value, operation, strong)?))
    }
);

pub(super) unsafe extern "C" fn iflush<E: Exported<Plugin: Rma>>(
    context: Opaque,
    index: c_int,
    window: Opaque,
    rank: u32,
    request: *mut Opaque,
) -> Status {
    let window = (!window.is_null()).then_some(window.addr() as u64);
    let body = |context: &_, route| E::Plugin::flush(context, route, window);
    // SAFETY: NCCL's contract.
    unsafe { start::<E>("iflush", context, (index, rank), request, body) }
}

pub(super) unsafe extern "C" fn test<E: Exported<Plugin: Rma>>(
    _team: Opaque,
    request: Opaque,
    done: *mut c_int,
) -> Status {
    // SAFETY: NCCL's contract.
    unsafe {
        let Some(context) = E::instance().contexts.in_slot(request.addr()) else {
            done.write(request.is_null().into());
            return if request.is_null() { SUCCESS } else { closed("test") };
        };
        done.write(0);
        context.enter("test", |context| {
            done.write(E::Plugin::test(context, request.addr() as u64 >> SLOT_BITS)?.is_ready().into());
            Ok(())
        })
    }
}
