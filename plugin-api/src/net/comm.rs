//! The table's calls on a connection: registration, requests and closing.
//!
//! They rely on NCCL's contract: pointers are valid, one thread at a time moves a connection's data, and a
//! second thread may register memory meanwhile.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};

use super::events::{Events, Route};
use super::memory::{SLOTS, Slot};
use super::properties::int;
use super::{Buffer, DmaBuf, Loans, MAX_GROUP, Memory, MemoryKind, Net, Receive};
use crate::boundary::{bad_argument, catch, enter, report};
use crate::sys::net::{MAX_REQUESTS, OPTIONAL_RECV_COMPLETION, Opaque, PTR_HOST};
use crate::sys::{ProfilerCallback, SUCCESS, Status};
use crate::{Error, ErrorKind, Result};

const _: () = assert!(SLOTS >= MAX_REQUESTS * MAX_GROUP);

/// What NCCL holds as a comm.
pub(super) struct Comm<N: Net> {
    registrar: N::Registrar,
    /// What NCCL holds as requests. They never change, so their addresses can be handed out.
    stubs: [Stub<N>; SLOTS],
    driver: UnsafeCell<Driver<N>>,
}

struct Stub<N: Net> {
    comm: *const Comm<N>,
    slot: Slot,
    sending: bool,
}

/// The part that only the data thread touches.
struct Driver<N: Net> {
    end: End<N>,
    requests: [Entry<N::Request>; SLOTS],
    first_free: Option<Slot>,
    loans: Loans,
    events: Option<Box<Events>>,
    /// A dead connection fails every call, and one message is enough.
    reported: Option<Error>,
}

struct Entry<R> {
    request: Option<R>,
    /// A send's length, or else how many sizes `test` reports.
    size: usize,
    next_free: Option<Slot>,
}

enum End<N: Net> {
    Sending(N::Sender),
    Receiving(N::Receiver),
}

impl<N: Net> End<N> {
    fn route(&self) -> Option<Route> {
        match self {
            Self::Sending(sender) => N::send_route(sender),
            Self::Receiving(receiver) => N::receive_route(receiver),
        }
    }
}

/// What NCCL holds as a memory handle.
struct Registered<R> {
    region: R,
    kind: MemoryKind,
}

impl<N: Net> Comm<N> {
    pub(super) fn sending(
        sender: N::Sender,
        registrar: N::Registrar,
        profiler: Option<ProfilerCallback>,
    ) -> Opaque {
        Self::leak(End::Sending(sender), registrar, profiler)
    }

    pub(super) fn receiving(
        receiver: N::Receiver,
        registrar: N::Registrar,
        profiler: Option<ProfilerCallback>,
    ) -> Opaque {
        Self::leak(End::Receiving(receiver), registrar, profiler)
    }

    fn leak(end: End<N>, registrar: N::Registrar, profiler: Option<ProfilerCallback>) -> Opaque {
        let sending = matches!(end, End::Sending(_));
        let requests = std::array::from_fn(|slot| Entry {
            request: None,
            size: 0,
            next_free: (slot + 1).try_into().ok(),
        });
        let events = profiler.filter(|_| end.route().is_some()).map(Events::new);
        let driver = Driver {
            events,
            end,
            requests,
            first_free: Some(0),
            loans: Loans::new(!sending),
            reported: None,
        };
        let stubs =
            std::array::from_fn(|slot| Stub { comm: null(), slot: slot.try_into().unwrap_or(0), sending });
        let comm = Box::into_raw(Box::new(Self { registrar, stubs, driver: driver.into() }));
        // SAFETY: nobody else has the new comm yet.
        unsafe { (*comm).stubs.iter_mut().for_each(|stub| stub.comm = comm) };
        comm.cast()
    }

    /// Runs a data call.
    ///
    /// # Safety
    /// `comm` is null or open, and no other data call is running on it.
    #[inline(always)]
    unsafe fn drive(
        comm: *const Self,
        call: &'static str,
        body: impl FnOnce(&Self, &mut Driver<N>) -> Result<()>,
    ) -> Status {
        // SAFETY: the caller's promise.
        let Some(comm) = (unsafe { comm.as_ref() }) else { return refuse_null(call) };
        // SAFETY: only data calls reach the driver, one at a time.
        let driver = unsafe { &mut *comm.driver.get() };
        match catch(call, || body(comm, driver)) {
            Ok(()) => SUCCESS,
            Err(error) => driver.failed(error),
        }
    }

    /// Gives `start` a free slot and its loan, and keeps the request if it makes one.
    #[inline(always)]
    fn start(
        &self,
        driver: &mut Driver<N>,
        size: usize,
        start: impl FnOnce(&mut End<N>, &mut Loans, Slot, u64) -> Result<Option<N::Request>>,
    ) -> Result<Opaque> {
        let Some(slot) = driver.first_free else { return Ok(null_mut()) };
        let ticket = driver.loans.lend(slot);
        let Some(request) = start(&mut driver.end, &mut driver.loans, slot, ticket)? else {
            driver.loans.end(slot);
            return Ok(null_mut());
        };
        let entry = &mut driver.requests[usize::from(slot)];
        (entry.request, entry.size, driver.first_free) = (Some(request), size, entry.next_free);
        Ok((&raw const self.stubs[usize::from(slot)]).cast_mut().cast())
    }
}

impl<N: Net> Driver<N> {
    #[inline(always)]
    fn finish(&mut self, slot: Slot) {
        if let Some(events) = &mut self.events {
            events.stop(slot);
        }
        self.loans.end(slot);
        let entry = &mut self.requests[usize::from(slot)];
        (entry.request, entry.next_free) = (None, self.first_free.replace(slot));
    }

    /// # Safety
    /// `request` is null or was just made. `parents` is null, or it and `lens` are NCCL's for `count` messages.
    #[cold]
    #[inline(never)]
    unsafe fn start_events(
        &mut self,
        request: Opaque,
        parents: *const Opaque,
        lens: *const usize,
        count: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let stub = request.cast::<Stub<N>>().as_ref().filter(|_| !parents.is_null());
            if let Some((stub, events)) = stub.zip(self.events.as_mut())
                && let Some(route) = self.end.route()
            {
                events.start(
                    stub.slot,
                    route,
                    stub.sending,
                    (0..count).map(|i| (*parents.add(i), *lens.add(i))),
                );
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn failed(&mut self, error: Error) -> Status {
        // The call may have lent the next free slot's buffers.
        self.first_free.into_iter().for_each(|slot| self.loans.end(slot));
        if self.reported.as_ref() == Some(&error) {
            error.status()
        } else {
            report(self.reported.insert(error))
        }
    }
}

#[cold]
fn already_done() -> Error {
    Error::new(ErrorKind::Usage, "test was given a request that is already done")
}

#[cold]
fn null_argument(call: &str) -> Error {
    bad_argument(format_args!("{call} was given a null connection or request"))
}

#[cold]
#[inline(never)]
fn refuse_null(call: &str) -> Status {
    report(&null_argument(call))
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
const LONGEST: usize = c_int::MAX as usize;

#[cold]
fn too_long(len: usize) -> Error {
    bad_argument(format_args!("a send of {len} bytes is over the limit of {LONGEST}"))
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
    // SAFETY: NCCL's contract; see the top of the file.
    unsafe {
        request.write(null_mut());
        Comm::<N>::drive(comm.cast(), "isend", |comm, driver| {
            if len > LONGEST {
                return Err(too_long(len));
            }
            request.write(comm.start(driver, len, |end, loans, slot, ticket| {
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
    // SAFETY: the same pointers under the same contract.
    unsafe {
        match count {
            1 => receive::<N, true>(comm, count, data, lens, tags, regions, parents, request),
            _ => receive::<N, false>(comm, count, data, lens, tags, regions, parents, request),
        }
    }
}

/// Nearly every group has one buffer, and compiles to far less as a `LONE` one.
#[inline(never)]
#[allow(clippy::too_many_arguments, reason = "they are NCCL's")]
unsafe fn receive<N: Net, const LONE: bool>(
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
        Comm::<N>::drive(comm.cast(), "irecv", |comm, driver| {
            let count = if LONE { 1 } else { group_size(count)? };
            request.write(comm.start(driver, count, |end, loans, slot, ticket| {
                let End::Receiving(receiver) = end else { return Err(wrong_end("irecv")) };
                let entry = |i| {
                    let region = if regions.is_null() { null_mut() } else { *regions.add(i) };
                    describe(*data.add(i), LONGEST.min(*lens.add(i)), *tags.add(i), region, (slot, ticket))
                };
                with_group(
                    count,
                    entry,
                    #[inline(always)]
                    |group| N::receive(receiver, group, polled, loans),
                )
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
        Comm::<N>::drive(comm.cast(), "iflush", |comm, driver| {
            let count = group_size(count)?;
            // A null request would tell NCCL that the flush is done.
            if driver.first_free.is_none() {
                return Err(Error::new(
                    ErrorKind::Usage,
                    "iflush found every request of the connection in use",
                ));
            }
            request.write(comm.start(driver, 0, |end, _, slot, _| {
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

pub(super) unsafe extern "C" fn test<N: Net>(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Status {
    // SAFETY: NCCL's contract; `sizes` is null or has an entry for each buffer of the request.
    unsafe {
        done.write(0);
        match request.cast::<Stub<N>>().as_ref() {
            Some(stub) if stub.sending => test_send(stub, done, sizes),
            Some(stub) => test_receive(stub, done, sizes),
            None => test_nothing(),
        }
    }
}

/// These three share the ABI of `test`, which so only jumps to them.
#[cold]
#[inline(never)]
extern "C" fn test_nothing() -> Status {
    refuse_null("test")
}

#[inline(never)]
unsafe extern "C" fn test_send<N: Net>(stub: &Stub<N>, done: *mut c_int, size: *mut c_int) -> Status {
    // SAFETY: as in `test`.
    unsafe {
        Comm::drive(stub.comm, "test", |_, driver| {
            let entry = &mut driver.requests[usize::from(stub.slot)];
            let (End::Sending(sender), Some(request)) = (&mut driver.end, &mut entry.request) else {
                return Err(already_done());
            };
            if N::test_send(sender, request, &mut driver.loans)?.is_ready() {
                if !size.is_null() {
                    size.write(int(entry.size));
                }
                driver.finish(stub.slot);
                done.write(1);
            }
            Ok(())
        })
    }
}

#[inline(never)]
unsafe extern "C" fn test_receive<N: Net>(stub: &Stub<N>, done: *mut c_int, sizes: *mut c_int) -> Status {
    // SAFETY: as in `test`.
    unsafe {
        Comm::drive(stub.comm, "test", |_, driver| {
            let entry = &mut driver.requests[usize::from(stub.slot)];
            let (End::Receiving(receiver), Some(request)) = (&mut driver.end, &mut entry.request) else {
                return Err(already_done());
            };
            let mut lens = [0; MAX_GROUP];
            let lens = &mut lens[..entry.size.min(MAX_GROUP)];
            if N::test_receive(receiver, request, lens, &mut driver.loans)?.is_ready() {
                if !sizes.is_null() {
                    lens.iter().enumerate().for_each(|(index, &len)| sizes.add(index).write(int(len)));
                }
                driver.finish(stub.slot);
                done.write(1);
            }
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn reg_mr<N: Net>(
    comm: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    region: *mut Opaque,
) -> Status {
    // SAFETY: the same pointers under the same contract.
    unsafe { reg_mr_dma_buf::<N>(comm, data, len, kind, 0, -1, region) }
}

pub(super) unsafe extern "C" fn reg_mr_dma_buf<N: Net>(
    comm: Opaque,
    data: *mut c_void,
    len: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    out: *mut Opaque,
) -> Status {
    // SAFETY: the comm is null or open, `fd` is negative or open for this call, and `out` is writable.
    enter("regMr", || unsafe {
        let comm = comm.cast::<Comm<N>>().as_ref().ok_or_else(|| null_argument("regMr"))?;
        let kind = if kind == PTR_HOST { MemoryKind::Host } else { MemoryKind::Device };
        let dma_buf = (fd >= 0).then(|| DmaBuf { fd: BorrowedFd::borrow_raw(fd), offset });
        let region =
            N::register(&comm.registrar, Memory { address: data.expose_provenance(), len, kind, dma_buf })?;
        out.write(Box::into_raw(Box::new(Registered { region, kind })).cast());
        Ok(())
    })
}

pub(super) unsafe extern "C" fn dereg_mr<N: Net>(comm: Opaque, region: Opaque) -> Status {
    // SAFETY: the comm is null or open, and NCCL deregisters each region from `regMr` once.
    enter("deregMr", || unsafe {
        let comm = comm.cast::<Comm<N>>().as_ref().ok_or_else(|| null_argument("deregMr"))?;
        if region.is_null() {
            return Ok(());
        }
        N::deregister(&comm.registrar, Box::from_raw(region.cast::<Registered<N::Region>>()).region)
    })
}

pub(super) unsafe extern "C" fn close<N: Net>(comm: Opaque) -> Status {
    enter("close", || {
        if !comm.is_null() {
            // SAFETY: NCCL closes each comm once, after its last other call.
            drop(unsafe { Box::from_raw(comm.cast::<Comm<N>>()) });
        }
        Ok(())
    })
}
