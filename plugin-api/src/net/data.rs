//! The table's data calls, in full. Their pointers are as NCCL's contract says.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::comm::{Comm, End, Entry, Registered, State};
use super::memory::Slot;
use super::properties::int;
use super::{Buffer, MAX_GROUP, MemoryKind, Net, Receive};
use crate::boundary::bad_argument;
use crate::sys::Status;
use crate::sys::net::{OPTIONAL_RECV_COMPLETION, Opaque};
use crate::{Error, ErrorKind, Result};

#[cold]
pub(super) fn already_done() -> Error {
    Error::new(ErrorKind::Usage, "test was given a request that is already done")
}

#[cold]
fn wrong_end(call: &str) -> Error {
    Error::new(ErrorKind::Usage, format_args!("{call} was called on the wrong end of a connection"))
}

/// Describes one buffer. Memory without a registration counts as the host's, as in NCCL's socket transport.
///
/// # Safety
/// `region` is null or came from `regMr`, and outlives `'a`.
#[inline(always)]
unsafe fn describe<'a, R>(
    data: *mut c_void,
    len: usize,
    tag: c_int,
    region: Opaque,
    (slot, ticket): (Slot, u64),
) -> Receive<'a, R> {
    // SAFETY: the caller's promise.
    let registered = unsafe { region.cast::<Registered<R>>().as_ref() };
    let touchable = !data.is_null() && registered.is_none_or(|it| it.kind == MemoryKind::Host);
    let buffer =
        Buffer { address: data.expose_provenance(), len, slot, ticket: if touchable { ticket } else { 0 } };
    Receive { buffer, tag, region: registered.map(|it| &it.region) }
}

/// Builds a group on the stack, and hands it to `take`.
#[inline(always)]
fn with_group<'a, R: 'a, T>(
    count: usize,
    mut entry: impl FnMut(usize) -> Receive<'a, R>,
    take: impl FnOnce(&[Receive<'a, R>]) -> T,
) -> T {
    let mut group = [const { MaybeUninit::uninit() }; MAX_GROUP];
    for (index, place) in group[..count].iter_mut().enumerate() {
        place.write(entry(index));
    }
    // SAFETY: the first `count` entries were just written.
    take(unsafe { std::slice::from_raw_parts(group.as_ptr().cast(), count) })
}

#[inline(always)]
fn group_size(count: c_int) -> Result<usize> {
    let size = usize::try_from(count).ok().filter(|size| (1..=MAX_GROUP).contains(size));
    size.ok_or_else(|| bad_argument(format_args!("a group takes 1 to {MAX_GROUP} buffers, not {count}")))
}

/// Lengths come back from `test` as `int`.
pub(super) const LONGEST: usize = c_int::MAX as usize;

#[cold]
fn too_long(len: usize) -> Error {
    bad_argument(format_args!("a send of {len} bytes is over the limit of {LONGEST}"))
}

#[inline(never)]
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
        request.write(null_mut());
        Comm::<N>::drive(comm.cast(), "isend", |driver| {
            if len > LONGEST {
                return Err(too_long(len));
            }
            request.write(driver.start((State::Sending, len), |end, loans, slot, ticket| {
                let End::Sending(sender) = end else { return Err(wrong_end("isend")) };
                let message = describe(data, len, tag, region, (slot, ticket));
                N::send(sender, message.buffer, tag, message.region, loans)
            })?);
            if driver.events.is_some() {
                driver.start_events(*request, &{ parent }, &{ len }, 1);
            }
            Ok(())
        })
    }
}

#[inline(never)]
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
        let polled = request.replace(null_mut()).addr() == OPTIONAL_RECV_COMPLETION;
        Comm::<N>::drive(comm.cast(), "irecv", |driver| {
            let count = group_size(count)?;
            let state = if count == 1 { State::ReceivingOne } else { State::Receiving };
            request.write(driver.start((state, count), |end, loans, slot, ticket| {
                let End::Receiving(receiver) = end else { return Err(wrong_end("irecv")) };
                let entry = |i| {
                    let region = if regions.is_null() { null_mut() } else { *regions.add(i) };
                    describe(*data.add(i), LONGEST.min(*lens.add(i)), *tags.add(i), region, (slot, ticket))
                };
                with_group(count, entry, |group| N::receive(receiver, group, polled, loans))
            })?);
            if driver.events.is_some() {
                driver.start_events(*request, parents, lens, count);
            }
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn iflush<N: Net>(
    comm: Opaque,
    count: c_int,
    data: *mut *mut c_void,
    lens: *mut c_int,
    regions: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract; each array has `count` entries.
    unsafe {
        request.write(null_mut());
        Comm::<N>::drive(comm.cast(), "iflush", |driver| {
            let count = group_size(count)?;
            // A null request would tell NCCL that the flush is done.
            if driver.first_free.is_null() {
                return Err(Error::new(
                    ErrorKind::Usage,
                    "iflush found every request of the connection in use",
                ));
            }
            request.write(driver.start((State::Receiving, 0), |end, _, slot, _| {
                let End::Receiving(receiver) = end else { return Err(wrong_end("iflush")) };
                let entry = |i| {
                    describe(
                        *data.add(i),
                        (*lens.add(i)).try_into().unwrap_or(0),
                        0,
                        *regions.add(i),
                        (slot, 0),
                    )
                };
                with_group(count, entry, |group| N::flush(receiver, group))
            })?);
            Ok(())
        })
    }
}

#[inline(never)]
pub(super) unsafe extern "C" fn test_send<N: Net>(
    entry: *mut Entry<N>,
    done: *mut c_int,
    size: *mut c_int,
) -> Status {
    // SAFETY: NCCL's contract; the last pointer is null or has an entry for each buffer of the request.
    unsafe {
        Comm::drive((*entry).comm, "test", |driver| {
            let (End::Sending(sender), Some(request)) = (&mut driver.end, &mut (*entry).request) else {
                return Err(already_done());
            };
            if N::test_send(sender, request, &mut driver.loans)?.is_ready() {
                if !size.is_null() {
                    size.write((*entry).size);
                }
                driver.finish(entry);
                done.write(1);
            }
            Ok(())
        })
    }
}

#[inline(never)]
pub(super) unsafe extern "C" fn test_receive<N: Net>(
    entry: *mut Entry<N>,
    done: *mut c_int,
    sizes: *mut c_int,
) -> Status {
    // SAFETY: NCCL's contract; the last pointer is null or has an entry for each buffer of the request.
    unsafe {
        Comm::drive((*entry).comm, "test", |driver| {
            let (End::Receiving(receiver), Some(request)) = (&mut driver.end, &mut (*entry).request) else {
                return Err(already_done());
            };
            let mut lens = [0; MAX_GROUP];
            let lens = &mut lens[..MAX_GROUP.min((*entry).size.unsigned_abs() as usize)];
            if N::test_receive(receiver, request, lens, &mut driver.loans)?.is_ready() {
                if !sizes.is_null() {
                    lens.iter().enumerate().for_each(|(index, &len)| sizes.add(index).write(int(len)));
                }
                driver.finish(entry);
                done.write(1);
            }
            Ok(())
        })
    }
}
