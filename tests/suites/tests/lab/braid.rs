//! Braid's net plugin on Soft-RoCE.

use std::time::Instant;
use std::{fs, io};

use braid_rig::lab::{Guest, network};
use braid_rig::{build, packages};
use braid_suites::cases::{Route, braid, data, flags, peers};
use braid_suites::traffic::{Flow, Plan, Receiver, Sender};
use braid_suites::{Body, Process, with_shared_cases};

macro_rules! named {
    ($($case:path),* $(,)?) => { [$((stringify!($case), (|route, _| $case(route)) as Body<Route>)),*] };
}

#[test]
fn the_data_path_and_the_loss_of_a_peer_behave_as_on_the_other_rigs() {
    build::staged_net_plugin().unwrap();
    packages::ensure_programs(&[("strace", "strace")]).unwrap();
    Process::new().env("BRAID_TRANSPORT", "rdma").run_in(&Guest::new(), (), |(), _| {
        let rail = network::rails(1).unwrap().remove(0);
        let cases = with_shared_cases![named, a_message_makes_no_system_call_but_the_providers];
        let passes = |&(name, case): &(&str, Body<Route>)| {
            let (start, packets) = (Instant::now(), rail.devices[1].received_packets().unwrap());
            let status = Process::new().spawn(Route { near: 0, far: 1 }, case).wait();
            let packets = rail.devices[1].received_packets().unwrap() - packets;
            println!("{name}: {status}, {packets} RDMA packets, {:.1?}", start.elapsed());
            status.success() && packets > 0
        };
        let failed: Vec<_> = cases.iter().filter(|case| !passes(case)).map(|(name, _)| name).collect();
        assert!(failed.is_empty(), "these failed: {failed:#?}");
    });
}

/// Soft-RoCE's doorbell is a system call on the verbs device, and an emulated clock may need one too.
///
/// A link also reads its socket while it doubts a strand, which a busy machine can bring about at any time. So the
/// traffic is traced in many stretches: a call that comes with the messages would show in every one of them.
fn a_message_makes_no_system_call_but_the_providers(route: Route) {
    const STRETCHES: usize = 10;
    const MESSAGES: usize = 100;
    const MARK: &str = "/next-stretch";
    let trace = tempfile::NamedTempFile::new().unwrap();
    Process::new().under(["strace", "--decode-fds", "--output"]).under([trace.path()]).run(
        route,
        |route, _| {
            let ((mut send, mut recv), plan) = (route.pair(&braid()), Plan::new(&[8, 4096], usize::MAX));
            let (mut sender, mut receiver) =
                (Sender::new(&mut send, &plan).unwrap(), Receiver::new(&mut recv, &plan).unwrap());
            // The first stretch is a warm-up, with no mark before it.
            for _ in 0..=STRETCHES {
                let until = receiver.done().max(sender.done()) + MESSAGES;
                sender.end_after(until);
                receiver.end_after(until);
                while !(receiver.is_done() && sender.is_done()) {
                    receiver.step().and(sender.step()).unwrap();
                }
                assert_eq!(fs::read_link(MARK).unwrap_err().kind(), io::ErrorKind::NotFound);
            }
        },
    );
    let trace = fs::read_to_string(trace).unwrap();
    let calls: Vec<_> = trace.lines().filter(|call| !call.starts_with("clock_gettime(")).collect();
    let parts: Vec<_> = calls.split(|call| call.contains(MARK)).collect();
    assert_eq!(parts.len(), STRETCHES + 2, "the trace lacks marks");
    let is_doorbell = |call: &&str| call.starts_with("write(") && call.contains("/dev/infiniband/uverbs");
    let ours = parts[1..=STRETCHES].iter().map(|stretch| {
        let (doorbells, ours): (Vec<_>, Vec<_>) = stretch.iter().copied().partition(is_doorbell);
        assert!(doorbells.len() >= MESSAGES / 8, "a stretch shows only {} doorbells", doorbells.len());
        ours
    });
    let fewest = ours.min_by_key(Vec::len).unwrap();
    assert!(fewest.is_empty(), "every {MESSAGES} messages made system calls, at the fewest: {fewest:#?}");
}
