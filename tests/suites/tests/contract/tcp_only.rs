//! What only TCP does, and NCCL's variables for sockets.

use std::time::Duration;

use braid_host::sys::net::PTR_HOST;
use braid_host::{Buffer, Memory, PATIENCE, Version, log, wait};
use braid_suites::cases::{assert_names, braid, failure, load};
use braid_suites::traffic::{self, Plan};

use crate::interfaces::add_interface;
use crate::{sockets, tcp};

#[test]
fn tcp_offers_and_takes_host_memory_only() {
    tcp().run((), |(), _| {
        for version in Version::ALL {
            let context = load(version).init().unwrap();
            assert_eq!(context.properties(0).unwrap().ptr_support, PTR_HOST);
            let (mut send, mut recv) = context.pair(0, 0).unwrap();
            let buffer = Buffer::device(4096).unwrap();
            for memory in [Memory::Device, Memory::DmaBuf { fd: buffer.fd().unwrap(), offset: 0 }] {
                let (message, _) =
                    failure(PATIENCE, || recv.registrar().register_as(&buffer, 0..4096, memory).map(Some));
                assert_names(&message, &["TCP", "host memory"]);
            }
            traffic::exchange(&mut send, &mut recv, &Plan::new(&[4096], 8)).unwrap();
        }
    });
}

#[test]
fn socket_buffer_sizes_reach_both_ends() {
    tcp().env("NCCL_SOCKET_RCVBUF", "0x18000").env("NCCL_SOCKET_SNDBUF", "70000").run((), |(), _| {
        let (mut send, mut recv) = braid().pair(0, 0).unwrap();
        traffic::exchange(&mut send, &mut recv, &Plan::new(&[1 << 20], 8)).unwrap();
        for socket in sockets::connected() {
            // Linux doubles what it is asked for.
            let sizes = (socket.recv_buffer_size().unwrap(), socket.send_buffer_size().unwrap());
            assert_eq!(sizes, (2 * 0x18000, 2 * 70_000));
        }
        assert_eq!(log::warnings(), [""; 0]);
    });
}

#[test]
fn a_message_is_striped_over_the_sockets_asked_for_in_pieces_no_smaller_than_asked() {
    const SIZE: usize = 1 << 20;
    let striped = tcp().env("NCCL_SOCKET_NTHREADS", "2").env("NCCL_NSOCKS_PERTHREAD", "2");
    let whole = striped.clone().env("NCCL_SOCKET_MIN_TASKSIZE", SIZE.to_string());
    for (process, carriers) in [(tcp(), 1), (striped, 4), (whole, 1)] {
        process.run(carriers, |carriers, _| {
            let (mut send, mut recv) = braid().pair(0, 0).unwrap();
            traffic::exchange(&mut send, &mut recv, &Plan::new(&[SIZE], 1)).unwrap();
            let received: Vec<_> = sockets::connected().iter().map(sockets::bytes_received).collect();
            assert_eq!(received.iter().filter(|&&bytes| bytes >= 64 << 10).count(), carriers, "{received:?}");
            traffic::exchange(&mut send, &mut recv, &Plan::new(&[0, SIZE + 1, 8, 200_000], 40)).unwrap();
            assert_eq!(log::warnings(), [""; 0]);
        });
    }
}

#[test]
fn an_awaited_small_message_is_reported_before_the_read_that_acknowledges_it() {
    tcp().run((), |(), _| {
        let (mut send, mut recv) = braid().pair(0, 0).unwrap();
        let (source, target) = (Buffer::host(8).unwrap(), Buffer::host(8).unwrap());
        let (from, to) = (send.register(&source).unwrap(), recv.register(&target).unwrap());
        let unread = || sockets::connected().iter().map(sockets::unread).sum::<usize>();
        for seed in 0..3 {
            let mut request = recv.post(&[(to.all(), 0)]).unwrap();
            (0..100).for_each(|_| assert!(recv.test(&mut request).unwrap().is_none()));
            assert_eq!(unread(), 0, "a receiver that waits acknowledges");
            source.fill(0, 8, seed);
            let sent = send.post(from.all(), 0).unwrap();
            send.wait(sent).unwrap();
            wait("its arrival", || Ok((unread() > 0).then_some(()))).unwrap();
            recv.wait(request).unwrap();
            target.check(0, 8, seed).unwrap();
            assert_eq!(unread(), 16 + 8, "a header and the message");
        }
        // One at a time, so that peeks pile up, and end inside headers and inside messages.
        let (source, target) = (Buffer::host(2048).unwrap(), Buffer::host(2048).unwrap());
        let (from, to) = (send.register(&source).unwrap(), recv.register(&target).unwrap());
        for (seed, size) in (0..).zip((480..1030).flat_map(|size| [8, 0, size])) {
            let mut request = recv.post(&[(to.all(), 0)]).unwrap();
            assert!(recv.test(&mut request).unwrap().is_none());
            source.fill(0, size, seed);
            let sent = send.post(from.slice(0, size), 0).unwrap();
            send.wait(sent).unwrap();
            assert_eq!(usize::try_from(recv.wait(request).unwrap()[0]), Ok(size));
            target.check(0, size, seed).unwrap();
        }
        traffic::exchange(&mut send, &mut recv, &Plan::new(&[0, 985, 8, 1000, 1, 1009, 240, 5000], 400))
            .unwrap();
    });
}

#[test]
fn a_refused_connection_is_retried_as_often_and_as_slowly_as_asked() {
    // NCCL's defaults would take a minute.
    for (count, sleep_ms) in [(0, 60_000), (3, 300)] {
        let process = tcp().env("NCCL_SOCKET_RETRY_CNT", count.to_string());
        let process = process.env("NCCL_SOCKET_RETRY_SLEEP_MSEC", sleep_ms.to_string());
        process.unshare(&["net"]).run(Duration::from_millis(count * sleep_ms), |least, _| {
            add_interface("lo", "127.0.0.1/8");
            let context = braid();
            let (listener, mut handle) = context.listen(0).unwrap();
            listener.close().unwrap();
            let (message, time) = failure(Duration::from_secs(8), || context.try_connect(0, &mut handle));
            assert!(time >= least, "it gave up after {time:?}");
            assert_names(&message, &["127.0.0.1", "refused"]);
        });
    }
}

#[test]
fn each_socket_variable_that_cannot_apply_is_named_once() {
    const UNUSED: [&str; 2] = ["NCCL_SOCKET_INLINE", "NCCL_SOCKET_POLL_TIMEOUT_MSEC"];
    tcp().envs(UNUSED.map(|name| (name, "4"))).run((), |(), _| {
        for context in [braid(), braid()] {
            let (mut send, mut recv) = context.pair(0, 0).unwrap();
            traffic::exchange(&mut send, &mut recv, &Plan::new(&[1 << 20], 8)).unwrap();
        }
        let warnings = log::warnings().join("\n");
        for name in UNUSED {
            assert_eq!(warnings.matches(name).count(), 1, "{name} in: {warnings}");
        }
    });
}
