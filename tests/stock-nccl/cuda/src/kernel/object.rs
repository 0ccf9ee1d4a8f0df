//! NCCL's internal structures, read by the offsets in the loaded library's debug information.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use braid_dwarf::{Layouts, Member, Structure};

use crate::memory::host;

static LAYOUTS: LazyLock<Layouts> = LazyLock::new(|| {
    let path = std::env::var("SIM_LAYOUT").expect("SIM_LAYOUT names the file of NCCL's layouts");
    let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("SIM_LAYOUT={path}: {error}"));
    text.parse().unwrap_or_else(|error| panic!("SIM_LAYOUT={path}: {error}"))
});

fn layout(name: &str) -> &'static Structure {
    LAYOUTS.get(name).unwrap_or_else(|error| panic!("{error}"))
}

pub fn size_of(name: &str) -> usize {
    layout(name).bytes
}

/// An address that comes from a running kernel's arguments, so that NCCL keeps what it points to.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Pointer(usize);

impl Pointer {
    /// `arguments` must be a kernel's, and no pointer that comes from them may be used after it ends.
    pub unsafe fn to_arguments(arguments: &[u8]) -> Self {
        Self(arguments.as_ptr() as usize)
    }

    pub fn address(self) -> usize {
        self.0
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes)
    }

    pub fn host<T>(self) -> *mut T {
        host(self.0)
    }

    /// Element `index` of the array here. Another thread may be changing it.
    pub fn read<T: Copy>(self, index: usize) -> T {
        // SAFETY: NCCL keeps the array while the kernel runs.
        unsafe { self.host::<T>().add(index).read_volatile() }
    }

    /// The word here, which a proxy thread or another rank shares.
    pub fn word(&self) -> &AtomicU64 {
        // SAFETY: NCCL keeps the word while the kernel runs, and aligns it.
        unsafe { AtomicU64::from_ptr(self.host()) }
    }

    pub fn copy_from(self, from: Self, bytes: usize) {
        if bytes > 0 && self != from {
            // SAFETY: NCCL keeps both buffers while the kernel runs, and it is this thread's turn at them.
            unsafe { std::ptr::copy(from.host::<u8>(), self.host(), bytes) }
        }
    }

    /// Element `index` of the array of `name` here.
    pub fn object(self, name: &'static str, index: usize) -> Object {
        let layout = layout(name);
        Object { name, layout, start: self.plus(index * layout.bytes) }
    }
}

#[derive(Clone, Copy)]
pub struct Object {
    name: &'static str,
    layout: &'static Structure,
    pub start: Pointer,
}

impl Object {
    fn member(&self, path: &str) -> Member {
        *self.layout.members.get(path).unwrap_or_else(|| panic!("this NCCL's {} has no {path}", self.name))
    }

    pub fn has(&self, path: &str) -> bool {
        self.layout.members.contains_key(path)
    }

    /// Where a member is.
    pub fn at(&self, path: &str) -> Pointer {
        self.start.plus(self.member(path).bit_offset / 8)
    }

    /// The value of an integer member or a bit field.
    pub fn get(&self, path: &str) -> usize {
        let Member { bit_offset, bits } = self.member(path);
        let (first, shift) = (bit_offset / 8, bit_offset % 8);
        let bytes =
            (first..first + (shift + bits).div_ceil(8)).rev().map(|index| self.start.read::<u8>(index));
        let raw = bytes.fold(0_u128, |raw, byte| raw << 8 | u128::from(byte));
        (raw >> shift & ((1 << bits) - 1)) as usize
    }

    pub fn is_set(&self, path: &str) -> bool {
        self.get(path) != 0
    }

    /// The value of a pointer member.
    pub fn pointer(&self, path: &str) -> Pointer {
        self.at(path).read(0)
    }
}
