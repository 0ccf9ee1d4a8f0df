//! Braid's net plugin on Soft-RoCE.

use std::time::Instant;
use std::{fs, io};

use braid_rig::lab::{Guest, network};
use braid_rig::{build, packages};
use braid_suites::cases::{Route, braid, data, flags, peers};
use braid_suites::traffic::{Flow, Plan, Receiver, Sender};
use braid_suites::{Body, Process};

macro_rules! named {
    ($($case:path),* $(,)?) => { [$((stringify!($case), (|route, _| $case(route)) as Body<Route>)),*] };
}

#[test]
fn the_data_path_and_the_loss_of_a_peer_behave_as_on_the_other_rigs() {
    build::staged_net_plugin().unwrap();
    packages::ensure_programs(&[("strace", "strace")]).unwrap();
    Process::new().env("BRAID_TRANSPORT", "rdma").run_in(&Guest::new(), (), |(), _| {
        let rail = network::rails(1).unwrap().remove(0);
        let cases = named![
            data::every_table_version_has_the_same_devices_and_carries_traffic,
            data::short_and_empty_sends_report_their_size_and_touch_nothing_else,
            data::a_message_may_start_anywhere_and_fill_its_buffer_exactly,
            data::grouped_receives_take_sends_by_tag_in_any_order,
            data::a_comm_holds_32_receives_and_every_send_that_they_take,
            data::a_send_longer_than_its_buffer_is_an_error_that_names_both_ends,
            data::memory_is_registered_on_another_thread_during_traffic,
            flags::an_optional_completion_is_reported_only_on_arrival,
            peers::f20_a_killed_peer_is_a_lasting_error_for_a_side_that_only_waits,
            peers::f20_a_peer_killed_in_mid_traffic_is_an_error_both_ways,
            peers::a_peer_that_closes_after_its_last_send_loses_none_of_it,
            a_message_makes_no_system_call_but_the_providers,
        ];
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
fn a_message_makes_no_system_call_but_the_providers(route: Route) {
    const WARM_UP: usize = 32;
    const MESSAGES: usize = 300;
    const MARK: &str = "/steady-state";
    let trace = tempfile::NamedTempFile::new().unwrap();
    Process::new().under(["strace", "--decode-fds", "--output"]).under([trace.path()]).run(
        route,
        |route, _| {
            let ((mut send, mut recv), plan) =
                (route.pair(&braid()), Plan::new(&[8, 4096], WARM_UP + MESSAGES));
            let (mut sender, mut receiver) =
                (Sender::new(&mut send, &plan).unwrap(), Receiver::new(&mut recv, &plan).unwrap());
            for until in [WARM_UP, plan.count] {
                while receiver.done().min(sender.done()) < until {
                    receiver.step().and(sender.step()).unwrap();
                }
                assert_eq!(fs::metadata(MARK).unwrap_err().kind(), io::ErrorKind::NotFound);
            }
        },
    );
    let trace = fs::read_to_string(trace).unwrap();
    let marks: Vec<_> =
        (0..).zip(trace.lines()).filter(|(_, call)| call.contains(MARK)).map(|(line, _)| line).collect();
    let steady = trace.lines().take(marks[marks.len() - 1]).skip(marks[0] + 1);
    let (doorbells, ours): (Vec<_>, Vec<_>) = steady
        .filter(|call| !call.starts_with("clock_gettime(") && !call.contains(MARK))
        .partition(|call| call.starts_with("write(") && call.contains("/dev/infiniband/uverbs"));
    assert!(doorbells.len() >= MESSAGES / 8, "the trace shows only {} doorbells", doorbells.len());
    assert!(
        ours.is_empty(),
        "{} system calls in {MESSAGES} messages: {:#?}",
        ours.len(),
        &ours[..ours.len().min(9)]
    );
}
