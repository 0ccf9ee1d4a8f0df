//! Peers that die, freeze, idle or leave.

use std::thread;
use std::time::{Duration, Instant};

use braid_host::traffic::{self, Flow, Plan, Receiver, Sender};
use braid_host::{Buffer, Context, RecvComm, SendComm, log, wait, wait_for};

use super::{Route, assert_names, braid, failure, stays_pending};
use crate::{Channel, Process};

/// How soon a killed peer must be an error.
const NOTICE: Duration = Duration::from_secs(2);
/// A close that waited for a frozen peer would run into one of the plugin's time limits, which are longer.
pub const PROMPT: Duration = Duration::from_secs(2);

/// Makes a connection each way with the process that calls [`meet`].
#[track_caller]
pub fn invite(peer: &mut Channel, context: &Context, device: usize) -> (SendComm, RecvComm) {
    let recv = peer.accept(context, device).unwrap();
    (peer.connect(context, device).unwrap(), recv)
}

/// The other half of [`invite`].
#[track_caller]
pub fn meet(peer: &mut Channel, context: &Context, device: usize) -> (SendComm, RecvComm) {
    (peer.connect(context, device).unwrap(), peer.accept(context, device).unwrap())
}

fn small() -> Plan {
    Plan::new(&[8, 20_000], 8)
}

pub fn f20_a_killed_peer_is_a_lasting_error_for_a_side_that_only_waits(route: Route) {
    let context = braid();
    let mut other = route.pair(&context);
    let mut peer = Process::new().on_host("doomed-node").spawn(route, |route: Route, parent| {
        let mut send = parent.connect(&braid(), route.far).unwrap();
        traffic::send(&mut send, &small()).unwrap();
        parent.sync();
        parent.recv::<()>();
    });
    let mut recv = peer.accept(&context, route.near).unwrap();
    traffic::receive(&mut recv, &small()).unwrap();
    peer.sync();
    let region = recv.register(&Buffer::host(64).unwrap()).unwrap();
    let mut request = recv.post(&[(region.all(), 0)]).unwrap();
    // Long enough for all that the receive sent to be acknowledged, so that nothing is left to fail.
    stays_pending(Duration::from_millis(300), || recv.test(&mut request));

    peer.kill();
    let (message, _) = failure(NOTICE, || recv.test(&mut request));
    assert_names(&message, &["doomed-node"]);
    let warnings = log::warnings().len();
    for _ in 0..100 {
        assert!(recv.test(&mut request).is_err(), "the error went away");
    }
    assert_eq!(log::warnings().len(), warnings, "one failure was reported again");
    region.deregister().unwrap();
    recv.close().unwrap();
    traffic::exchange(&mut other.0, &mut other.1, &small()).unwrap();
}

pub fn f20_a_peer_killed_in_mid_traffic_is_an_error_both_ways(route: Route) {
    fn endless() -> Plan {
        Plan::new(&[100_000, 8], usize::MAX)
    }
    let mut peer = Process::new().spawn(route, |route: Route, parent| {
        let ((mut send, mut recv), plan) = (meet(parent, &braid(), route.far), endless());
        let mut sender = Sender::new(&mut send, &plan).unwrap();
        traffic::run(&mut [&mut Receiver::new(&mut recv, &plan).unwrap(), &mut sender]).unwrap();
    });
    let ((mut send, mut recv), plan) = (invite(&mut peer, &braid(), route.near), endless());
    let (mut sender, mut receiver) =
        (Sender::new(&mut send, &plan).unwrap(), Receiver::new(&mut recv, &plan).unwrap());
    while sender.done().min(receiver.done()) < 20 {
        traffic::advance(&mut [&mut receiver, &mut sender]).unwrap();
    }
    peer.kill();
    let (_, time) = failure(NOTICE, || sender.step().map(|_| None::<()>));
    failure(NOTICE.saturating_sub(time), || receiver.step().map(|_| None::<()>));
}

pub fn f20_an_idle_or_frozen_peer_is_not_dead(route: Route) {
    const SILENCE: Duration = Duration::from_secs(3);
    /// More than a socket's buffers hold, so that TCP meets a closed window.
    fn large() -> Plan {
        Plan::new(&[2 << 20], 8)
    }
    Process::new().env("BRAID_GIVE_UP_MS", "1500").run(route, |route, _| {
        let mut peer = Process::new().spawn(route, |route: Route, parent| {
            let ((mut send, mut recv), plan) = (meet(parent, &braid(), route.far), large());
            let mut receiver = Receiver::new(&mut recv, &plan).unwrap();
            receiver.step().unwrap();
            parent.sync();
            parent.sync();
            traffic::run(&mut [&mut receiver, &mut Sender::new(&mut send, &small()).unwrap()]).unwrap();
        });
        let ((mut send, mut recv), out, back) = (invite(&mut peer, &braid(), route.near), large(), small());
        let (mut sender, mut receiver) =
            (Sender::new(&mut send, &out).unwrap(), Receiver::new(&mut recv, &back).unwrap());
        peer.sync();
        stays_pending(SILENCE, || receiver.step().map(|_| None::<()>));
        peer.stop();
        stays_pending(SILENCE, || sender.step().and(receiver.step()).map(|_| None::<()>));
        peer.resume();
        peer.sync();
        traffic::run(&mut [&mut receiver, &mut sender]).unwrap();
        peer.join();
    });
}

pub fn a_peer_that_closes_after_its_last_send_loses_none_of_it(route: Route) {
    let context = braid();
    for (size, linger) in [(1000, NOTICE), (300_000, Duration::ZERO), (2 << 20, Duration::ZERO)] {
        let plan = Plan::new(&[size], 8);
        let mut peer = Process::new().spawn((route, plan.clone()), |(route, plan): (Route, Plan), parent| {
            let context = braid();
            let mut send = parent.connect(&context, route.far).unwrap();
            parent.sync();
            traffic::send(&mut send, &plan).unwrap();
            send.close().unwrap();
            context.finalize().unwrap();
            parent.send(&());
        });
        let mut recv = peer.accept(&context, route.near).unwrap();
        let mut receiver = Receiver::new(&mut recv, &plan).unwrap();
        receiver.step().unwrap();
        peer.sync();
        // This side polls only as much as the sender needs, so that the close finds data on its way.
        wait("the sender", || {
            thread::sleep(Duration::from_millis(50));
            if peer.has_message() { Ok(Some(())) } else { receiver.step().map(|_| None) }
        })
        .unwrap();
        peer.join();
        thread::sleep(linger);
        traffic::run(&mut [&mut receiver]).unwrap();
    }
    assert_eq!(log::warnings(), [""; 0]);
}

pub fn f22_closing_waits_for_no_frozen_peer_and_frees_the_buffers(route: Route) {
    const SIZE: usize = 1 << 20;
    let mut peer = Process::new().spawn(route, |route: Route, parent| {
        let ((mut send, mut recv), plan) = (meet(parent, &braid(), route.far), Plan::new(&[SIZE / 2], 8));
        let region = recv.register(&Buffer::host(SIZE).unwrap()).unwrap();
        let _requests = [(); 8].map(|()| recv.post(&[(region.all(), 0)]).unwrap());
        parent.sync();
        parent.sync();
        // It sends to receives that were abandoned. How that ends for this side does not matter here.
        let mut sender = Sender::new(&mut send, &plan).unwrap();
        wait_for("nothing", Duration::from_millis(300), || sender.step().map(|_| None::<()>)).unwrap_err();
    });
    let context = braid();
    let (mut send, mut recv) = invite(&mut peer, &context, route.near);
    let (source, target) = (Buffer::host(SIZE).unwrap(), Buffer::host(SIZE).unwrap());
    let (from, to) = (send.register(&source).unwrap(), recv.register(&target).unwrap());
    let mut receives = [(); 8].map(|()| recv.post(&[(to.all(), 0)]).unwrap());
    stays_pending(Duration::from_millis(50), || recv.test(&mut receives[0]));
    peer.sync();
    peer.stop();
    let _sends = [(); 8].map(|()| send.post(from.all(), 0).unwrap());

    let start = Instant::now();
    from.deregister().unwrap();
    to.deregister().unwrap();
    send.close().unwrap();
    recv.close().unwrap();
    context.finalize().unwrap();
    assert!(start.elapsed() < PROMPT, "closing took {:?}", start.elapsed());

    target.fill(0, SIZE, 9);
    peer.resume();
    peer.sync();
    let (mut send, mut recv) = route.pair(&braid());
    traffic::exchange(&mut send, &mut recv, &small()).unwrap();
    peer.join();
    target.check(0, SIZE, 9).expect("a buffer is not touched after the close");
}
