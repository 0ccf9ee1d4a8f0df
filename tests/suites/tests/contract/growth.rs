//! TCP connections that add sockets, on a loopback that caps each flow.

use std::time::{Duration, Instant};

use braid_host::{PATIENCE, RecvComm, SendComm, log};
use braid_suites::cases::{assert_names, braid};
use braid_suites::traffic::{self, Plan};
use braid_suites::{Process, shaping};

use crate::{sockets, tcp};

/// So slow that even a starved sender keeps ahead of it.
const FLOW_MBPS: u32 = 100;

fn capped() -> Process {
    tcp().unshare(&["net"])
}

fn pair() -> (SendComm, RecvComm) {
    shaping::cap_flows(4 * FLOW_MBPS, FLOW_MBPS);
    braid().pair(0, 0).unwrap()
}

/// Sends checked messages of one, two and many stripes.
fn send_until((send, recv): &mut (SendComm, RecvComm), mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "it did not happen: {:?}", log::lines());
        traffic::exchange(send, recv, &Plan::new(&[600_001, 8, 128 << 10, 0, 70_000], 40)).unwrap();
    }
}

fn carriers() -> usize {
    sockets::connected().iter().filter(|socket| sockets::bytes_received(socket) >= 64 << 10).count()
}

fn logged(text: &str) -> Option<String> {
    log::lines().into_iter().map(|line| line.text).find(|line| line.contains(text))
}

#[test]
fn a_capped_connection_grows_in_mid_traffic_and_gives_every_socket_back() {
    capped().run((), |(), _| {
        let before = sockets::descriptors().len();
        let mut pair = pair();
        assert_eq!(sockets::connected().len(), 4, "each end starts with a set-up socket and one for data");
        send_until(&mut pair, || carriers() >= 4);
        assert!(logged("now uses 4 sockets").is_some());
        drop(pair);
        assert_eq!(sockets::descriptors().len(), before);
        assert_eq!(log::warnings(), [""; 0]);
    });
}

#[test]
fn a_number_of_sockets_that_the_user_chose_stays() {
    capped().env("NCCL_NSOCKS_PERTHREAD", "2").run((), |(), _| {
        let (mut pair, start) = (pair(), Instant::now());
        send_until(&mut pair, || start.elapsed() > Duration::from_secs(1));
        assert_eq!(sockets::connected().len(), 6);
        assert_eq!(carriers(), 2);
    });
}

#[test]
fn a_connection_that_gets_no_descriptors_says_so_and_carries_on() {
    // With none to spare the receiver cannot listen, and with two the sender cannot dial all its sockets.
    for spare in [0, 2] {
        capped().under(["sh", "-c", r#"ulimit -n 64 && exec "$@""#, "sh"]).run(spare, |spare: usize, _| {
            let mut pair = pair();
            let mut hogs: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
            hogs.truncate(hogs.len() - spare);
            send_until(&mut pair, || logged("gets no more sockets").is_some());
            assert_names(&logged("gets no more sockets").unwrap(), &["Too many open files"]);
            drop(hogs);
            traffic::exchange(&mut pair.0, &mut pair.1, &Plan::new(&[600_001], 8)).unwrap();
            assert_eq!(logged("now uses"), None);
        });
    }
}
