//! The table's calls on a connection: registration, requests and closing.
//!
//! They rely on NCCL's contract: pointers are valid, one thread at a time moves a connection's data, and a
//! second thread may register memory meanwhile.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use super::properties::int;
use super::{Buffer, DmaBuf, Loans, MAX_GROUP, Memory, MemoryKind, Net, Receive};
use crate::boundary::{bad_argument, catch, enter, report};
use crate::sys::net::{MAX_REQUESTS, OPTIONAL_RECV_COMPLETION, Opaque, PTR_HOST};
use crate::sys::{SUCCESS, Status};
use crate::{Error, ErrorKind, Result};

/// What NCCL holds as a comm.
pub(super) struct Comm<N: Net> {
    registrar: N::Registrar,
    /// What NCCL holds as requests. They never change, so their addresses can be handed out.
    stubs: Box<[Stub<N>]>,
    driver: UnsafeCell<Driver<N>>,
}

struct Stub<N: Net> {
    comm: *const Comm<N>,
    slot: usize,
}

/// The part that only the data thread touches.
struct Driver<N: Net> {
    end: End<N>,
    requests: Box<[Option<InFlight<N::Request>>]>,
    free: Vec<usize>,
    loans: Loans,
    /// A dead connection fails every call, and one message is enough.
    reported: Option<Error>,
}

/// A request, with its length if it is a send, and otherwise its number of sizes.
type InFlight<R> = (R, usize);

enum End<N: Net> {
    Sending(N::Sender),
    Receiving(N::Receiver),
}

/// What NCCL holds as a memory handle.
struct Registered<R> {
    region: R,
    kind: MemoryKind,
}

impl<N: Net> Comm<N> {
    pub(super) fn sending(sender: N::Sender, registrar: N::Registrar) -> Opaque {
        Self::leak(End::Sending(sender), registrar)
    }

    pub(super) fn receiving(receiver: N::Receiver, registrar: N::Registrar) -> Opaque {
        Self::leak(End::Receiving(receiver), registrar)
    }

    fn leak(end: End<N>, registrar: N::Registrar) -> Opaque {
        let slots = MAX_REQUESTS * MAX_GROUP;
        let driver = UnsafeCell::new(Driver {
            loans: Loans::new(slots, matches!(end, End::Receiving(_))),
            end,
            requests: (0..slots).map(|_| None).collect(),
            free: (0..slots).rev().collect(),
            reported: None,
        });
        let comm = Box::into_raw(Box::new(Self { registrar, stubs: Box::default(), driver }));
        // SAFETY: nobody else has the new comm yet.
        unsafe { (*comm).stubs = (0..slots).map(|slot| Stub { comm, slot }).collect() };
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
        let Some(comm) = (unsafe { comm.as_ref() }) else { return report(&null_argument(call)) };
        // SAFETY: only data calls reach the driver, one at a time.
        let driver = unsafe { &mut *comm.driver.get() };
        match catch(call, || body(comm, driver)) {
            Ok(()) => SUCCESS,
            Err(error) if driver.reported.as_ref() == Some(&error) => error.status(),
            Err(error) => report(driver.reported.insert(error)),
        }
    }

    /// Gives `start` a free slot and its loan, and keeps the request if it makes one.
    #[inline(always)]
    fn start(
        &self,
        driver: &mut Driver<N>,
        size: usize,
        start: impl FnOnce(&mut End<N>, &mut Loans, usize, u64) -> Result<Option<N::Request>>,
    ) -> Result<Opaque> {
        let Some(&slot) = driver.free.last() else { return Ok(null_mut()) };
        let ticket = driver.loans.lend(slot);
        // A panic must not leave the loan standing either.
        match catch("a new request", || start(&mut driver.end, &mut driver.loans, slot, ticket)) {
            Ok(Some(request)) => {
                driver.free.pop();
                driver.requests[slot] = Some((request, size));
                Ok((&raw const self.stubs[slot]).cast_mut().cast())
            }
            refused => {
                driver.loans.end(slot);
                refused.map(|_| null_mut())
            }
        }
    }
}

#[cold]
fn null_argument(call: &str) -> Error {
    bad_argument(format_args!("{call} was given a null connection or request"))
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
    (slot, ticket): (usize, u64),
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

pub(super) unsafe extern "C" fn isend<N: Net>(
    comm: Opaque,
    data: *mut c_void,
    len: usize,
    tag: c_int,
    region: Opaque,
    _profiler_handle: Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract; see the top of the file.
    unsafe {
        request.write(null_mut());
        Comm::<N>::drive(comm.cast(), "isend", |comm, driver| {
            if len > LONGEST {
                return Err(bad_argument(format_args!(
                    "a send of {len} bytes is over the limit of {LONGEST}"
                )));
            }
            request.write(comm.start(driver, len, |end, loans, slot, ticket| {
                let End::Sending(sender) = end else { return Err(wrong_end("isend")) };
                let message = describe(data, len, tag, region, (slot, ticket));
                N::send(sender, message.buffer, tag, message.region, loans)
            })?);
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
    _profiler_handles: *mut Opaque,
    request: *mut Opaque,
) -> Status {
    // SAFETY: NCCL's contract; each array has `count` entries.
    unsafe {
        let polled = request.replace(null_mut()).addr() == OPTIONAL_RECV_COMPLETION;
        Comm::<N>::drive(comm.cast(), "irecv", |comm, driver| {
            let count = group_size(count)?;
            request.write(comm.start(driver, count, |end, loans, slot, ticket| {
                let End::Receiving(receiver) = end else { return Err(wrong_end("irecv")) };
                let entry = |i| {
                    let region = if regions.is_null() { null_mut() } else { *regions.add(i) };
                    describe(*data.add(i), LONGEST.min(*lens.add(i)), *tags.add(i), region, (slot, ticket))
                };
                with_group(count, entry, |group| N::receive(receiver, group, polled, loans))
            })?);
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
            if driver.free.is_empty() {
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
        let Some(&Stub { comm, slot }) = request.cast::<Stub<N>>().as_ref() else {
            return report(&null_argument("test"));
        };
        Comm::<N>::drive(comm, "test", |_, driver| {
            let Some((request, size)) = &mut driver.requests[slot] else {
                return Err(Error::new(ErrorKind::Usage, "test was given a request that is already done"));
            };
            let mut lens = [0; MAX_GROUP];
            let (poll, lens) = match &mut driver.end {
                End::Sending(sender) => {
                    (N::test_send(sender, request, &mut driver.loans)?, std::slice::from_ref(size))
                }
                End::Receiving(receiver) => (
                    N::test_receive(receiver, request, &mut lens[..*size], &mut driver.loans)?,
                    &lens[..*size],
                ),
            };
            if poll.is_ready() {
                if !sizes.is_null() {
                    lens.iter().enumerate().for_each(|(index, &len)| sizes.add(index).write(int(len)));
                }
                driver.loans.end(slot);
                driver.requests[slot] = None;
                driver.free.push(slot);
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
