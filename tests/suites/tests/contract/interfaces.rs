//! Which interfaces and addresses TCP uses, in network namespaces that the tests make.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use braid_host::{Builtin, Context, Net, Version, log, wait};
use braid_rig::lab::network::ip;
use braid_rig::wheel;
use braid_suites::Process;
use braid_suites::cases::peers::PROMPT;
use braid_suites::cases::{assert_names, braid, failure, load};
use braid_suites::traffic::{self, Plan};

use crate::{sockets, tcp};

/// Gives `name` an address and brings it up. It is the end of a virtual wire, unless it is `lo`.
pub fn add_interface(name: &str, address: &str) {
    if name != "lo" {
        ip(&format!("link add name {name} type veth peer name x{name}")).unwrap();
        for end in [name, &format!("x{name}")] {
            ip(&format!("link set {end} addrgenmode none")).unwrap();
        }
        ip(&format!("link set x{name} up")).unwrap();
    }
    bring_up(name, address);
}

/// Gives `name` an address, and waits until it runs.
pub fn bring_up(name: &str, address: &str) {
    ip(&format!("addr add {address} dev {name} {}", if address.contains(':') { "nodad" } else { "" }))
        .unwrap();
    ip(&format!("link set {name} up")).unwrap();
    wait("the interface", || Ok(is_running(name).then_some(()))).unwrap();
}

fn is_running(name: &str) -> bool {
    let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    // SAFETY: zeroes are a valid request, the name is shorter than its field, and the call sets the flags.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        name.as_ptr().copy_to(request.ifr_name.as_mut_ptr().cast(), name.len().min(libc::IFNAMSIZ - 1));
        libc::ioctl(std::os::fd::AsRawFd::as_raw_fd(&socket), libc::SIOCGIFFLAGS, &mut request);
        i32::from(request.ifr_ifru.ifru_flags) & libc::IFF_RUNNING != 0
    }
}

fn add_the_field_cases_interfaces() {
    add_interface("lo", "127.0.0.1/8");
    add_interface("docker0", "203.0.113.1/24");
    add_interface("bond0", "192.0.2.10/24");
    add_interface("bond0.100", "198.51.100.10/24");
}

fn names(context: &Context) -> Vec<String> {
    context.all_properties().unwrap().into_iter().map(|device| device.name).collect()
}

fn carry(context: &Context, device: usize) -> Vec<IpAddr> {
    let (mut send, mut recv) = context.pair(device, device).unwrap();
    traffic::exchange(&mut send, &mut recv, &Plan::new(&[0, 8, 200_000], 12)).unwrap();
    sockets::connected().iter().map(|socket| socket.peer_addr().unwrap().as_socket().unwrap().ip()).collect()
}

#[test]
fn f06_the_interfaces_are_those_that_nccl_picks() {
    wheel::libnccl(wheel::NCCL_VERSION).unwrap();
    tcp().without("NCCL_SOCKET_IFNAME").unshare(&["net"]).run((), |(), _| {
        let expect = |process: Process, wanted: &str| {
            process.run(wanted.to_owned(), |wanted, _| {
                let nccl =
                    Net::builtin(wheel::libnccl(wheel::NCCL_VERSION).unwrap(), Builtin::Socket).unwrap();
                assert_eq!(names(&nccl.init().unwrap()).join(" "), wanted, "NCCL's own choice");
                let context = braid();
                assert_eq!(names(&context).join(" "), wanted);
                carry(&context, context.devices().unwrap() - 1);
            });
        };
        add_the_field_cases_interfaces();
        expect(Process::new(), "bond0 bond0.100");
        expect(Process::new().env("NCCL_COMM_ID", "198.51.100.77:1234"), "bond0.100");
        for (value, wanted) in [
            ("^docker0", "lo bond0 bond0.100"),
            ("bond0", "bond0 bond0.100"),
            ("=bond0", "bond0"),
            ("^=bond0,lo", "docker0 bond0.100"),
            ("bond0.100,docker", "docker0 bond0.100"),
        ] {
            expect(Process::new().env("NCCL_SOCKET_IFNAME", value), wanted);
        }
        add_interface("ib0", "10.0.0.1/24");
        expect(Process::new(), "ib0");
        for (gone, wanted) in
            [("ib0", "bond0 bond0.100"), ("bond0", "bond0.100"), ("bond0.100", "docker0"), ("docker0", "lo")]
        {
            ip(&format!("link set {gone} down")).unwrap();
            expect(Process::new(), wanted);
        }
    });
}

#[test]
fn f06_a_value_that_matches_nothing_is_an_error_that_lists_the_interfaces() {
    tcp().env("NCCL_SOCKET_IFNAME", "eth9").unshare(&["net"]).run((), |(), _| {
        add_the_field_cases_interfaces();
        let (message, _) = failure(PROMPT, || load(Version::V12).init().map(Some));
        assert_names(&message, &["NCCL_SOCKET_IFNAME", "eth9", "lo", "docker0", "bond0.100"]);
    });
}

#[test]
fn f06_a_loopback_handle_from_another_host_fails_at_once() {
    tcp().unshare(&["net"]).run((), |(), _| {
        add_interface("lo", "127.0.0.1/8");
        let boot_id = tempfile::NamedTempFile::new().unwrap();
        fs::write(&boot_id, "0b5e55ed-0000-4000-8000-000000000001\n").unwrap();
        let other_boot =
            ["sh", "-c", r#"mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@""#].map(Path::new);
        let other_host = Process::new()
            .on_host("other-node")
            .unshare(&["mount"])
            .under(other_boot)
            .under([boot_id.path()]);
        let mut peer = other_host.spawn((), |(), parent| {
            let (_listener, handle) = braid().listen(0).unwrap();
            parent.send(&handle);
            parent.sync();
        });
        let (context, mut handle) = (braid(), peer.recv());
        let (message, _) = failure(PROMPT, || context.try_connect(0, &mut handle));
        assert_names(&message, &["NCCL_SOCKET_IFNAME", "loopback"]);
        peer.sync();
        peer.join();
    });
}

#[test]
fn tcp_runs_on_the_family_that_is_asked_for_or_the_only_one_there() {
    let (v4, v6, link_local) = ("192.0.2.10/24", "2001:db8::10/64", "fe80::10/64");
    for (addresses, family, wanted) in [
        (vec![v4, v6], None, v4),
        (vec![v4, v6], Some("AF_INET"), v4),
        (vec![v4, v6], Some("AF_INET6"), v6),
        (vec![v6], None, v6),
        (vec![link_local], None, link_local),
    ] {
        let process = tcp()
            .env("NCCL_SOCKET_IFNAME", "=eth0")
            .envs(family.map(|family| ("NCCL_SOCKET_FAMILY", family)));
        process.unshare(&["net"]).run((addresses.join(" "), wanted.to_owned()), |(addresses, wanted), _| {
            add_interface("lo", "127.0.0.1/8");
            let mut addresses = addresses.split(' ');
            add_interface("eth0", addresses.next().unwrap());
            addresses.for_each(|address| bring_up("eth0", address));
            let wanted: IpAddr = wanted.split('/').next().unwrap().parse().unwrap();
            let used = carry(&braid(), 0);
            assert!(used.iter().all(|&address| address == wanted), "{used:?} is not {wanted}");
            assert_eq!(log::warnings(), [""; 0]);
        });
    }
}
