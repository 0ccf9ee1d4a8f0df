//! Memory that something other than Rust code reads or writes.

use std::os::fd::AsRawFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{MapFlags, ProtFlags};

use crate::{CallError, Result};

pub fn page_size() -> usize {
    // Not rustix: it asks the kernel for the start-up vector, which under valgrind is not this program's.
    // SAFETY: it has no preconditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// Whether the CPU can read this byte. The kernel tries it, so a wrong guess is no crash.
pub fn is_readable(address: usize) -> std::io::Result<bool> {
    let (_reader, writer) = std::io::pipe()?;
    // SAFETY: the kernel checks the address.
    Ok(unsafe { libc::write(writer.as_raw_fd(), std::ptr::with_exposed_provenance(address), 1) } == 1)
}

/// Whole zeroed pages. Fork protection hides registered pages from a child, so they must hold nothing else.
pub(crate) struct Pages {
    words: NonNull<[AtomicU64]>,
    mapping: Arc<Mapping>,
}

/// An address and a length, unmapped on drop.
struct Mapping(usize, usize);

// SAFETY: it keeps its pages mapped, and shows them only as atomics.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(len: usize) -> Result<Self> {
        let len = len.next_multiple_of(page_size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { rustix::mm::mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) }
            .map_err(|errno| CallError::new("mmap", errno.raw_os_error()))?;
        let start = NonNull::new(start.cast()).ok_or_else(|| CallError::new("mmap", libc::ENOMEM))?;
        let mapping = Arc::new(Mapping(start.expose_provenance().get(), len));
        Ok(Self { words: NonNull::slice_from_raw_parts(start, len / 8), mapping })
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is ours, aligned and initialised.
        unsafe { self.words.as_ref() }
    }

    pub fn watch(&self, index: usize) -> Watched {
        Watched { word: NonNull::from(&self.words()[index]), _mapping: Some(self.mapping.clone()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and this is its last use.
        let _ = unsafe { rustix::mm::munmap(std::ptr::with_exposed_provenance_mut(self.0), self.1) };
    }
}

/// A word that a NIC may write. It keeps its page mapped.
pub struct Watched {
    word: NonNull<AtomicU64>,
    _mapping: Option<Arc<Mapping>>,
}

// SAFETY: it only reads an atomic.
unsafe impl Send for Watched {}

impl Default for Watched {
    fn default() -> Self {
        static ZERO: AtomicU64 = AtomicU64::new(0);
        Self { word: NonNull::from(&ZERO), _mapping: None }
    }
}

impl Watched {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the word lies in the mapping, or is static.
        unsafe { self.word.as_ref() }.load(Ordering::Relaxed)
    }
}

/// Copies in rising order, a word at a time, for a reader that polls flags inside the data.
///
/// NCCL's LL protocol keeps a flag in each word, and LL128 one at the end of each 128 bytes. `memcpy` may store
/// such a flag before the bytes that it vouches for.
pub fn copy_in_order(target: &mut [u8], source: &[u8]) {
    assert_eq!(target.len(), source.len());
    // SAFETY: any bits are a valid atomic, and the exclusive borrow covers the words.
    let (head, words, tail) = unsafe { target.align_to_mut::<AtomicU64>() };
    let (first, rest) = source.split_at(head.len());
    head.copy_from_slice(first);
    let (whole, last) = rest.split_at(words.len() * 8);
    for (index, (word, bytes)) in words.iter().zip(whole.as_chunks().0).enumerate() {
        if index % 16 == 15 {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Release);
        } else {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
    }
    tail.copy_from_slice(last);
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_ordered_copy_moves_every_byte_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..8).flat_map(|start| [0, 1, 7, 8, 9, 128, 255].map(|len| (start, len))) {
            let mut target = [0; 272];
            super::copy_in_order(&mut target[start..][..len], &source[..len]);
            assert_eq!(target[start..][..len], source[..len]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}
