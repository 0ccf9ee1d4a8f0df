//! Another process's memory, reached as a NIC would reach it.

use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use braid_ffi::generated::verbs::{
    ibv_ece, ibv_qp_attr, ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr, ibv_sge,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Process(pub libc::pid_t);

/// `ESRCH` if the process is gone, and `EFAULT` for a bad address.
type Access<T = ()> = Result<T, i32>;

fn whole(moved: isize, length: usize) -> Access {
    match usize::try_from(moved) {
        Ok(moved) if moved == length => Ok(()),
        Ok(_) => Err(libc::EFAULT),
        Err(_) => Err(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)),
    }
}

fn span(address: u64, length: usize) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: length }
}

/// A writable mapping of the same byte of a file as some other address.
#[derive(Clone, Copy)]
pub struct Mirror {
    pub address: u64,
    pub inode: u64,
    pub offset: u64,
}

/// A line of `/proc/PID/maps`.
struct Mapping {
    start: u64,
    length: u64,
    writable: bool,
    offset: u64,
    inode: u64,
}

impl Mapping {
    fn parse_shared(line: &str) -> Option<Self> {
        let [range, mode, offset, _, inode] = *line.split(' ').collect::<Vec<_>>().first_chunk()?;
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = range.split_once('-').filter(|_| mode.ends_with('s'))?;
        let (start, writable) = (hex(start)?, mode.starts_with("rw"));
        Some(Self {
            start,
            length: hex(end)? - start,
            writable,
            offset: hex(offset)?,
            inode: inode.parse().ok()?,
        })
    }
}

impl Process {
    pub fn mirror(self, address: u64) -> Option<Mirror> {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.0)).ok()?;
        let maps: Vec<Mapping> = maps.lines().filter_map(Mapping::parse_shared).collect();
        let trap = maps.iter().find(|map| address.wrapping_sub(map.start) < map.length)?;
        let (inode, offset) = (trap.inode, trap.offset + (address - trap.start));
        let view = maps
            .iter()
            .find(|map| map.writable && map.inode == inode && offset.wrapping_sub(map.offset) < map.length)?;
        Some(Mirror { address: view.start + (offset - view.offset), inode, offset })
    }

    /// Where in its memfd a "dma-buf" starts.
    pub fn file_position(self, descriptor: impl std::fmt::Display) -> u64 {
        let facts =
            std::fs::read_to_string(format!("/proc/{}/fdinfo/{descriptor}", self.0)).unwrap_or_default();
        facts.lines().find_map(|line| line.strip_prefix("pos:")?.trim().parse().ok()).unwrap_or(0)
    }

    pub fn behind(stream: &UnixStream) -> Self {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut size = size_of_val(&peer) as libc::socklen_t;
        let (fd, out) = (stream.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `out` has room for `size` bytes.
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut size) };
        Self(peer.pid)
    }

    fn fetch(self, address: u64, into: *mut u8, length: usize) -> Access {
        // SAFETY: both callers own `length` bytes at `into`, and the kernel checks the other side.
        whole(
            unsafe {
                libc::process_vm_readv(self.0, &span(into as u64, length), 1, &span(address, length), 1, 0)
            },
            length,
        )
    }

    fn store(self, address: u64, from: *const u8, length: usize) -> Access {
        // SAFETY: the kernel checks both sides, and the other process gave us the address to write to.
        whole(
            unsafe {
                libc::process_vm_writev(self.0, &span(from as u64, length), 1, &span(address, length), 1, 0)
            },
            length,
        )
    }

    pub fn read_bytes(self, address: u64, length: usize) -> Access<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.fetch(address, bytes.as_mut_ptr(), length).map(|()| bytes)
    }

    pub fn write_bytes(self, address: u64, bytes: &[u8]) -> Access {
        self.store(address, bytes.as_ptr(), bytes.len())
    }

    pub fn read<T: Plain>(self, address: u64) -> Access<T> {
        let mut value = MaybeUninit::<T>::uninit();
        self.fetch(address, value.as_mut_ptr().cast(), size_of::<T>())?;
        // SAFETY: every byte was written, and any bytes make a `Plain` value.
        Ok(unsafe { value.assume_init() })
    }

    pub fn write<T: Copy>(self, address: u64, value: &T) -> Access {
        self.write_start(address, value, size_of::<T>())
    }

    /// For a caller whose structure may be older, and so shorter.
    pub fn write_start<T: Copy>(self, address: u64, value: &T, length: usize) -> Access {
        self.store(address, std::ptr::from_ref(value).cast(), length.min(size_of::<T>()))
    }
}

/// A C structure of integers and raw pointers, for which any bytes are a value.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: it holds only integers and raw pointers.
        unsafe impl Plain for $type {}
    )*};
}

plain!(
    u8,
    u64,
    ibv_ece,
    ibv_qp_attr,
    ibv_qp_init_attr,
    ibv_recv_wr,
    ibv_send_wr,
    ibv_sge,
    crate::call::Registration
);
