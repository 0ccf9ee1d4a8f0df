//! Where the table's data calls enter. Each tries the plugin's shortcut, and otherwise jumps to its full form.
//!
//! They are separate functions with one ABI, so that a short way saves no register that only a longer one needs.

use std::ffi::{c_int, c_void};
use std::hint::unreachable_unchecked;
use std::ptr::null_mut;
use std::task::Poll;

use super::comm::{Comm, Driver, End, Entry, Registered, State, refuse_null};
use super::data::{self, LONGEST};
use super::properties::int;
use super::{Buffer, Net, Receive};
use crate::boundary::catch;
use crate::sys::net::Opaque;
use crate::sys::{SUCCESS, Status};

/// Gives the call's result, unless the shortcut declines.
///
/// # Safety
/// `comm` is null or open, and no other data call is running on it.
#[inline(always)]
unsafe fn attempt<N: Net>(
    comm: *const Comm<N>,
    call: &'static str,
    shortcut: impl FnOnce(&mut Driver<N>) -> Option<()>,
) -> Option<Status> {
    // SAFETY: the caller's promise.
    let comm = unsafe { comm.as_ref() }?;
    // SAFETY: only data calls reach the driver, one at a time.
    let driver = unsafe { &mut *comm.driver.get() };
    match catch(call, || Ok(shortcut(driver))) {
        Ok(taken) => taken.map(|()| SUCCESS),
        Err(error) => Some(driver.failed(error)),
    }
}

/// A buffer whose bytes are not lent.
#[inline(always)]
fn unlent(data: *mut c_void, len: usize) -> Buffer {
    Buffer { address: data.expose_provenance(), len, slot: 0, ticket: 0 }
}

pub(super) unsafe extern "C" fn isend<N: Net>(
    comm: Opaque,
    data: *mut c_void,
    len: usize,
    tag: c_int,
    region: Opaque,
    parent: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract.
    unsafe {
        let refused = attempt::<N>(comm.cast(), "isend", |driver| {
            let End::Sending(sender) = &mut driver.end else { return None };
            N::is_blocked(sender).then(|| request.write(null_mut()))
        });
        refused.unwrap_or_else(|| quick_isend::<N>(comm, data, len, tag, region, parent, request))
    }
}

#[inline(never)]
unsafe extern "C" fn quick_isend<N: Net>(
    comm: Opaque,
    data: *mut c_void,
    len: usize,
    tag: c_int,
    region: Opaque,
    parent: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract.
    unsafe {
        let sent = attempt::<N>(comm.cast(), "isend", |driver| {
            let (End::Sending(sender), false) = (&mut driver.end, driver.first_free.is_null()) else {
                return None;
            };
            let registered = region.cast::<Registered<N::Region>>().as_ref()?;
            (len <= LONGEST && (driver.events.is_none() || parent.is_null())).then_some(())?;
            let made = N::quick_send(sender, unlent(data, len), tag, &registered.region)?;
            request.write(driver.keep(made, State::Sending, len));
            Some(())
        });
        sent.unwrap_or_else(|| data::isend::<N>(comm, data, len, tag, region, parent, request))
    }
}

pub(super) unsafe extern "C" fn irecv<N: Net>(
    comm: Opaque,
    count: c_int,
    data: *mut *mut c_void,
    lens: *mut usize,
    tags: *mut c_int,
    regions: *mut Opaque,
    parents: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract; each array has `count` entries.
    unsafe {
        let posted = attempt::<N>(comm.cast(), "irecv", |driver| {
            let (End::Receiving(receiver), false, 1) = (&mut driver.end, driver.first_free.is_null(), count)
            else {
                return None;
            };
            (driver.events.is_none() || parents.is_null() || (*parents).is_null()).then_some(())?;
            let region = Some(&regions.as_ref()?.cast::<Registered<N::Region>>().as_ref()?.region);
            (*lens <= LONGEST).then_some(())?;
            let one = Receive { buffer: unlent(*data, *lens), tag: *tags, region };
            let made = N::quick_receive(receiver, &one)?;
            request.write(driver.keep(made, State::ReceivingOne, 1));
            Some(())
        });
        posted.unwrap_or_else(|| data::irecv::<N>(comm, count, data, lens, tags, regions, parents, request))
    }
}

pub(super) unsafe extern "C" fn test<N: Net>(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    let entry = request.cast::<Entry<N>>();
    // SAFETY: NCCL's contract.
    unsafe {
        done.write(0);
        match entry.as_ref() {
            Some(Entry { state: State::ReceivingOne, .. }) => test_receive(entry, done, sizes),
            Some(Entry { state: State::Sending, .. }) => test_send(entry, done, sizes),
            _ => test_other(entry, done, sizes),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn test_other<N: Net>(entry: *mut Entry<N>, done: *mut c_int, sizes: *mut c_int) -> Status {
    // SAFETY: as in `test`.
    unsafe {
        match entry.as_ref().map(|it| it.state) {
            None => refuse_null("test"),
            Some(State::Free) => Comm::drive((*entry).comm, "test", |_| Err(data::already_done())),
            Some(_) => data::test_receive(entry, done, sizes),
        }
    }
}

/// Tries a test's shortcut, which gives the size to report.
///
/// # Safety
/// The pointers are those of a call of `test`, and `entry` is not null.
#[inline(always)]
unsafe fn attempt_test<N: Net>(
    entry: *mut Entry<N>,
    (done, size): (*mut c_int, *mut c_int),
    shortcut: impl FnOnce(&mut End<N>, &Entry<N>) -> Option<Poll<c_int>>,
) -> Option<Status> {
    // SAFETY: the caller's promise, and an entry's comm is never null.
    unsafe {
        std::hint::assert_unchecked(!(*entry).comm.is_null());
        attempt((*entry).comm, "test", |driver| {
            if let Poll::Ready(len) = shortcut(&mut driver.end, &*entry)? {
                size.as_mut().into_iter().for_each(|size| *size = len);
                done.write(1);
                driver.finish(entry);
            }
            Some(())
        })
    }
}

#[inline(never)]
unsafe extern "C" fn test_send<N: Net>(entry: *mut Entry<N>, done: *mut c_int, size: *mut c_int) -> Status {
    // SAFETY: as in `test`, which has seen the entry's state.
    unsafe {
        let tested = attempt_test(entry, (done, size), |end, entry| {
            let End::Sending(sender) = end else { unreachable_unchecked() };
            Some(N::quick_test_send(sender, entry.request.as_ref().unwrap_unchecked())?.map(|()| entry.size))
        });
        tested.unwrap_or_else(|| data::test_send(entry, done, size))
    }
}

#[inline(never)]
unsafe extern "C" fn test_receive<N: Net>(
    entry: *mut Entry<N>,
    done: *mut c_int,
    sizes: *mut c_int,
) -> Status {
    // SAFETY: as in `test`, which has seen the entry's state.
    unsafe {
        let tested = attempt_test(entry, (done, sizes), |end, entry| {
            let End::Receiving(receiver) = end else { unreachable_unchecked() };
            Some(N::quick_test_receive(receiver, entry.request.as_ref().unwrap_unchecked())?.map(int))
        });
        tested.unwrap_or_else(|| data::test_receive(entry, done, sizes))
    }
}
