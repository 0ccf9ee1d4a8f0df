//! Where threads run, and where memory lies.

use std::collections::BTreeSet;
use std::ffi::c_ulong;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::memory::page_size;
use crate::{CallError, Result};

/// The most CPUs that Linux can be built for. `cpu_set_t` holds only 1,024.
pub const MAX_CPUS: usize = 8192;
const BITS: usize = c_ulong::BITS as usize;

type Mask = [c_ulong; MAX_CPUS / BITS];

fn mask_of(members: impl IntoIterator<Item = usize>) -> Mask {
    let mut mask = [0; _];
    for member in members.into_iter().filter(|&member| member < MAX_CPUS) {
        mask[member / BITS] |= 1 << (member % BITS);
    }
    mask
}

/// The CPUs that the calling thread or the process's main thread may run on.
pub fn allowed_cpus() -> Result<BTreeSet<usize>> {
    let mut cpus = BTreeSet::new();
    for thread in [0, std::process::id().cast_signed()] {
        let mut mask = mask_of([]);
        // SAFETY: the mask is as long as the call is told.
        if unsafe { libc::sched_getaffinity(thread, size_of::<Mask>(), mask.as_mut_ptr().cast()) } != 0 {
            return Err(CallError::last("sched_getaffinity"));
        }
        cpus.extend((0..MAX_CPUS).filter(|cpu| mask[cpu / BITS] >> (cpu % BITS) & 1 != 0));
    }
    Ok(cpus)
}

/// Keeps the calling thread on these CPUs.
pub fn pin_thread(cpus: &BTreeSet<usize>) -> Result<()> {
    let mask = mask_of(cpus.iter().copied());
    // SAFETY: the mask is as long as the call is told.
    match unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(CallError::last("sched_setaffinity")),
    }
}

/// Has the calling thread's sleeps end on time. By default the kernel may add 50 us to each.
pub fn sharpen_timers() {
    const SLACK_NANOSECONDS: c_ulong = 1000;
    // SAFETY: this request takes only a number.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, SLACK_NANOSECONDS) };
}

/// An atomic integer.
///
/// # Safety
/// Any bits must be a valid value, which others may change at any time.
pub unsafe trait Word: Send + Sync {}
// SAFETY: it is an atomic integer.
unsafe impl Word for AtomicU32 {}
// SAFETY: as above.
unsafe impl Word for AtomicU64 {}

/// Whole zeroed pages, for a GPU or a NIC to share. A forked child does not get them.
pub struct Words<T: Word>(NonNull<[T]>);

// SAFETY: it owns its pages, and shows them only as atomics.
unsafe impl<T: Word> Send for Words<T> {}
// SAFETY: as above.
unsafe impl<T: Word> Sync for Words<T> {}

impl<T: Word> Words<T> {
    /// At least `count` words, and at least one page.
    pub fn new(count: usize) -> Result<Self> {
        let no_room = || CallError::new("mmap", libc::ENOMEM);
        let len = count.max(1).checked_mul(size_of::<T>());
        let len = len.and_then(|len| len.checked_next_multiple_of(page_size())).ok_or_else(no_room)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { rustix::mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) }
            .map_err(|errno| CallError::new("mmap", errno.raw_os_error()))?;
        let start = NonNull::new(start.cast()).ok_or_else(no_room)?;
        let words = Self(NonNull::slice_from_raw_parts(start, len / size_of::<T>()));
        words.advise(Advice::LinuxDontFork);
        Ok(words)
    }

    fn advise(&self, advice: Advice) {
        // SAFETY: the mapping is ours, and no advice that is given here changes its contents.
        let _ = unsafe { rustix::mm::madvise(self.0.as_ptr().cast(), self.bytes(), advice) };
    }

    /// Asks for huge pages, so that a scan across the memory does not miss the TLB at each step.
    pub fn prefer_huge_pages(&self) {
        self.advise(Advice::LinuxHugepage);
    }

    /// Takes pages from `node` while it has any. Call it before the first touch.
    pub fn prefer_node(&self, node: usize) -> Result<()> {
        const PREFERRED: c_ulong = 1;
        let (nodes, flags) = (mask_of([node]), 0 as c_ulong);
        // SAFETY: the mapping is ours, and the mask has as many bits as the call is told.
        match unsafe {
            libc::syscall(libc::SYS_mbind, self.address(), self.bytes(), PREFERRED, &nodes, MAX_CPUS, flags)
        } {
            0 => Ok(()),
            _ => Err(CallError::last("mbind")),
        }
    }

    /// Zeroes a byte of each page, which makes the kernel place it.
    pub fn touch(&mut self) {
        for offset in (0..self.bytes()).step_by(page_size()) {
            // SAFETY: the byte is in the mapping, which nobody else has borrowed.
            unsafe { self.0.cast::<u8>().add(offset).write_volatile(0) };
        }
    }

    pub fn address(&self) -> usize {
        self.0.as_ptr().cast::<u8>().expose_provenance()
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * size_of::<T>()
    }
}

impl<T: Word> std::ops::Deref for Words<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is ours and aligned, and any bits are a valid word.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Word> Drop for Words<T> {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and this is its last use.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), self.bytes()) };
    }
}
