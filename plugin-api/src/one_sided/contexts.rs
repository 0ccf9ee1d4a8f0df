//! The open contexts, which the data calls find without a lock.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::OneSided;
use super::instance::{Team, lock};
use crate::boundary::{bad_argument, catch, report};
use crate::sys::gin::DeviceHandle;
use crate::sys::{SUCCESS, Status};
use crate::{Error, ErrorKind, Result};

/// A context's id, and each of its requests, ends in the number of its slot. Slot zero stays empty.
pub(crate) const SLOT_BITS: u32 = 14;
const SLOTS: usize = 1 << SLOT_BITS;

pub(crate) struct Context<P: OneSided> {
    pub(crate) object: P::Context,
    pub(crate) device_handle: Option<DeviceHandle>,
    /// A dead context fails every call, and one message is enough.
    reported: Mutex<Option<Error>>,
    /// Set once another context's failure has been logged for this one.
    told: OnceLock<()>,
    /// After `object`, so that it is dropped after it.
    team: Arc<Team<P>>,
}

impl<P: OneSided> Context<P> {
    pub(crate) fn new(team: Arc<Team<P>>, object: P::Context, device_handle: Option<DeviceHandle>) -> Self {
        Self { object, device_handle, reported: Mutex::new(None), told: OnceLock::new(), team }
    }

    /// Runs a plugin call on this context, and remembers its failure.
    #[inline(always)]
    pub(crate) fn enter(&self, call: &'static str, body: impl FnOnce(&P::Context) -> Result<()>) -> Status {
        match catch(call, || body(&self.object)) {
            Ok(()) => SUCCESS,
            Err(error) => self.fail(error),
        }
    }

    #[cold]
    #[inline(never)]
    fn fail(&self, error: Error) -> Status {
        let mut reported = lock(&self.reported);
        if reported.as_ref() == Some(&error) { error.status() } else { report(reported.insert(error)) }
    }

    fn failure(&self) -> Option<Error> {
        self.enter("queryLastError", P::check);
        lock(&self.reported).clone()
    }
}

struct Slot<P: OneSided> {
    id: AtomicUsize,
    context: AtomicPtr<Context<P>>,
}

struct Owners<P: OneSided> {
    by_id: BTreeMap<usize, Arc<Context<P>>>,
    last_id: usize,
}

pub(crate) struct Contexts<P: OneSided> {
    slots: [Slot<P>; SLOTS],
    owners: Mutex<Owners<P>>,
}

#[cold]
#[inline(never)]
pub(crate) fn closed(call: &str) -> Status {
    report(&bad_argument(format_args!("{call} was given a context that is not open")))
}

impl<P: OneSided> Contexts<P> {
    pub(crate) const fn new() -> Self {
        Self {
            slots: [const { Slot { id: AtomicUsize::new(0), context: AtomicPtr::new(null_mut()) } }; SLOTS],
            owners: Mutex::new(Owners { by_id: BTreeMap::new(), last_id: 0 }),
        }
    }

    /// Ids are never reused, and slots as late as can be.
    pub(crate) fn insert(&self, context: Arc<Context<P>>) -> Result<usize> {
        let mut owners = lock(&self.owners);
        let is_free = |id: &usize| {
            !id.is_multiple_of(SLOTS) && self.slots[id % SLOTS].context.load(Ordering::Relaxed).is_null()
        };
        let id = (owners.last_id + 1..).take(SLOTS).find(is_free).ok_or_else(|| {
            Error::new(ErrorKind::Usage, format_args!("a process can hold at most {} contexts", SLOTS - 1))
        })?;
        let slot = &self.slots[id % SLOTS];
        slot.context.store(Arc::as_ptr(&context).cast_mut(), Ordering::Release);
        slot.id.store(id, Ordering::Release);
        owners.last_id = id;
        owners.by_id.insert(id, context);
        Ok(id)
    }

    /// Closes the contexts that `chosen` picks by their id and team.
    pub(crate) fn close(&self, chosen: impl Fn(usize, &Arc<Team<P>>) -> bool) {
        let mut owners = lock(&self.owners);
        let closed: Vec<_> = owners.by_id.extract_if(.., |&id, context| chosen(id, &context.team)).collect();
        for (id, _) in &closed {
            self.slots[id % SLOTS].id.store(0, Ordering::Release);
            self.slots[id % SLOTS].context.store(null_mut(), Ordering::Release);
        }
        drop(owners);
    }

    /// The context in the slot that `id_or_request` ends in.
    ///
    /// # Safety
    /// No other thread closes that context while the result is in use.
    #[inline(always)]
    pub(crate) unsafe fn in_slot(&self, id_or_request: usize) -> Option<&Context<P>> {
        // SAFETY: a slot's pointer is cleared before its context is dropped.
        unsafe { self.slots[id_or_request % SLOTS].context.load(Ordering::Acquire).as_ref() }
    }

    /// # Safety
    /// As for [`Contexts::in_slot`].
    #[inline(always)]
    pub(crate) unsafe fn get(&self, id: usize) -> Option<&Context<P>> {
        // SAFETY: the caller's promise.
        (self.slots[id % SLOTS].id.load(Ordering::Acquire) == id).then(|| unsafe { self.in_slot(id) })?
    }

    /// Whether this context has failed, or another in its communicator. A closed one has not.
    pub(crate) fn has_failed(&self, id: usize) -> bool {
        // Held throughout, so that a context is always dropped by the thread that closes it.
        let owners = lock(&self.owners);
        let Some(asked) = owners.by_id.get(&id) else { return false };
        if asked.failure().is_some() {
            return true;
        }
        let is_kin = |other: &&Arc<Context<P>>| {
            !Arc::ptr_eq(other, asked)
                && (Arc::ptr_eq(&other.team, &asked.team)
                    || asked.team.communicator.is_some_and(|hash| other.team.communicator == Some(hash)))
        };
        let failure = owners.by_id.values().filter(is_kin).find_map(|other| other.failure());
        if let Some(error) = &failure {
            asked
                .told
                .get_or_init(|| log::error!("another context of this communicator has failed: {error}"));
        }
        failure.is_some()
    }
}
