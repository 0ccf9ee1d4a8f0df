//! What the socket crates do not offer: interfaces in the C library's order, and the health of a connection.

use std::ffi::CStr;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// One address of an interface that is up and has a carrier.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceAddress {
    pub name: String,
    /// With port zero; an IPv6 one keeps its scope.
    pub address: SocketAddr,
    pub prefix_len: u32,
}

/// Every such address, in the order that NCCL sees them.
pub fn running_interfaces() -> io::Result<Vec<InterfaceAddress>> {
    let mut list = std::ptr::null_mut();
    let mut found = Vec::new();
    // SAFETY: the list and all that it points to are valid until it is freed.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Err(io::Error::last_os_error());
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let running = entry.ifa_flags & libc::IFF_RUNNING.cast_unsigned() != 0;
            if let Some(address) = socket_address(entry.ifa_addr).filter(|_| running) {
                let prefix_len = socket_address(entry.ifa_netmask).map_or(0, |mask| match mask {
                    SocketAddr::V4(mask) => mask.ip().to_bits().count_ones(),
                    SocketAddr::V6(mask) => mask.ip().to_bits().count_ones(),
                });
                let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
                found.push(InterfaceAddress { name, address, prefix_len });
            }
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

/// # Safety
/// `raw` is null, or points at a whole address of its family.
unsafe fn socket_address(raw: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match raw.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let raw = raw.cast::<libc::sockaddr_in>().read_unaligned();
                Some((Ipv4Addr::from_bits(u32::from_be(raw.sin_addr.s_addr)), 0).into())
            }
            libc::AF_INET6 => {
                let raw = raw.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(SocketAddrV6::new(raw.sin6_addr.s6_addr.into(), 0, 0, raw.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

/// For how long the peer's kernel has left data or keep-alive probes unanswered.
///
/// A stopped process still answers, since its kernel does. `TCP_USER_TIMEOUT` would take it for dead.
pub fn unanswered_for(socket: impl AsFd) -> Duration {
    // SAFETY: any bits are a valid `tcp_info`, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&info).try_into().unwrap_or(0);
        let fd = socket.as_fd().as_raw_fd();
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        info
    };
    // One probe may simply be on its way.
    let unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    let since_heard = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    Duration::from_millis(if unanswered { since_heard.into() } else { 0 })
}

/// What the kernel has counted on a connection, in bytes.
pub struct Traffic {
    pub acknowledged: u64,
    pub received: u64,
    /// Written and not yet acknowledged.
    pub waiting: u64,
    /// Linux before 4.19 leaves it 0.
    pub resent: u64,
    /// Written and not yet sent.
    pub unsent: u64,
    /// For how long it had bytes to deliver, and the peer had room for them. Linux before 4.10 leaves it 0.
    pub held_by_path: Duration,
}

pub fn traffic(socket: impl AsFd) -> Traffic {
    // The kernel's `tcp_info`, of which the C library declares only the start.
    let (mut info, mut len, mut waiting) = ([0_u64; 27], 8 * 27, 0_u32);
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `len` bytes of the one, and four of the other.
    unsafe {
        libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len);
        libc::ioctl(fd, libc::TIOCOUTQ, &raw mut waiting);
    }
    Traffic {
        acknowledged: info[15],
        received: info[16],
        waiting: waiting.into(),
        resent: info[26],
        unsent: info[18] & u64::from(u32::MAX),
        held_by_path: Duration::from_micros(info[21].saturating_sub(info[22])),
    }
}

/// Keeps retransmissions at most 2 s apart, so that a connection wakes soon after its path returns. Linux before
/// 6.15 cannot, and doubles the wait each time. Either way the kernel no longer gives up by itself.
pub fn retransmit_often(socket: impl AsFd) {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    for (option, millis) in [(libc::TCP_USER_TIMEOUT, 86_400_000_u32), (TCP_RTO_MAX_MS, 2_000)] {
        // SAFETY: each option takes four bytes.
        unsafe {
            libc::setsockopt(
                socket.as_fd().as_raw_fd(),
                libc::IPPROTO_TCP,
                option,
                (&raw const millis).cast(),
                4,
            )
        };
    }
}
