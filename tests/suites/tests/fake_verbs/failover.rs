//! A link outlives its paths. Unless a test says otherwise, its data is in device memory that needs the flush.

use std::time::Duration;

use braid_fake_verbs::{Call, Flow};

use crate::job::{Job, assert_names, changed, hosts, rails};
use crate::rank::{Kind, Order, Settings, Table};
use crate::run::{AUTO, RAILS, RETRY_EXCEEDED, Refuge, Run, TCP, flushing, until};
use crate::stream::Load;

/// Traffic must move to each kind of refuge after `fault` has ended `mlx5_0`'s path.
#[track_caller]
fn survives(fault: impl Fn(&Job)) {
    for refuge in Refuge::ALL {
        eprintln!("to {refuge:?}");
        let mut run = refuge.start(flushing(2), Load::mixed(Kind::PeerMemory));
        fault(&run);
        run.settles_on(refuge.place());
        let mut job = if refuge == Refuge::Tcp { run.finish() } else { run.finish_without_tcp() };
        assert!(job.a.counted("mlx5_0", "losses") >= 1.0);
        assert_eq!([job.a.lines_with("CUDA"), job.b.lines_with("CUDA")].concat(), [""; 0]);
    }
}

/// A broken queue pair would otherwise be replaced at once.
fn forbid_mending(job: &Job) {
    job.fabric.fail("a/mlx5_0", Call::CreateQp, libc::EIO, u32::MAX);
}

#[test]
fn a_completion_error_is_survived() {
    survives(|job| {
        forbid_mending(job);
        job.fabric.fail_completion("a/mlx5_0", RETRY_EXCEEDED, 3);
    });
}

#[test]
fn a_fatal_queue_pair_is_survived_at_either_end() {
    for place in ["a/mlx5_0", "b/mlx5_0"] {
        survives(|job| {
            forbid_mending(job);
            job.fabric.queue_pair_fatal(place, job.strands(place)[0].number);
        });
    }
}

#[test]
fn a_port_that_goes_down_is_survived_at_either_end() {
    survives(|job| job.fabric.set_up("a/mlx5_0", false));
    survives(|job| job.fabric.set_up("b/mlx5_0", false));
}

#[test]
fn a_fatal_device_is_survived_at_either_end() {
    survives(|job| job.fabric.device_fatal("a/mlx5_0"));
    survives(|job| job.fabric.device_fatal("b/mlx5_0"));
}

#[test]
fn silent_loss_is_survived_each_way_and_both() {
    survives(|job| job.fabric.flow("a/mlx5_0", "b", Flow::Drop));
    survives(|job| job.fabric.flow("b/mlx5_0", "a", Flow::Drop));
    survives(|job| job.fabric.cut("a/mlx5_0"));
}

#[test]
fn traffic_takes_a_sibling_then_a_standby_then_tcp_and_comes_back_the_same_way() {
    let mut run = Run::new(Job::new(flushing(3), &[AUTO]), &[0, 1], Load::mixed(Kind::DmaBuf));
    run.settles_on(&RAILS[..2]);
    assert!(run.fabric.report(RAILS[2]).queue_pairs.is_empty(), "a standby was connected with no need");
    for (lost, next) in [(RAILS[0], RAILS[1]), (RAILS[1], RAILS[2]), (RAILS[2], TCP)] {
        assert!(run.carried(TCP) < 64 << 10, "TCP carried more than control messages");
        run.fabric.cut(lost);
        run.settles_on(&[next]);
    }
    for (back, carriers) in [(2, 2..3), (1, 1..2), (0, 0..2)] {
        run.fabric.restore(RAILS[back]);
        run.settles_on(&RAILS[carriers]);
    }
    run.finish();
}

#[test]
fn rdma_at_either_end_forbids_tcp() {
    for settings in [[&[AUTO] as Settings, &[]], [&[], &[AUTO]]] {
        let mut run = Run::new(Job::of(Table::Braid, flushing(1), settings), &[0], Load::mixed(Kind::Host));
        run.settles_on(&RAILS[..1]);
        run.fabric.set_up("a", false);
        run.a.logs("No other path has taken over yet");
        assert!(run.carried(TCP) < 64 << 10);
        run.fabric.set_up("a", true);
        run.settles_on(&RAILS[..1]);
        run.finish_without_tcp();
    }
}

#[test]
fn faults_may_come_again_and_again() {
    for members in [&[0, 1][..], &[0]] {
        let mut run = Run::new(Job::new(flushing(2), &[]), members, Load::mixed(Kind::PeerMemory));
        for round in 0..8 {
            let (lost, other) = (RAILS[round % 2], RAILS[1 - round % 2]);
            if round % 4 < 2 {
                run.fabric.set_up(lost, false)
            } else {
                run.fabric.cut(lost)
            }
            run.settles_on(&[other]);
            run.fabric.set_up(lost, true);
            run.fabric.restore(lost);
        }
        run.finish();
    }
}

#[test]
fn a_standby_may_be_lost_at_any_point_of_taking_over() {
    type Stage = fn(&braid_fake_verbs::Report) -> bool;
    let stages: [Stage; 3] = [
        |standby| !standby.queue_pairs.is_empty(),
        |standby| standby.regions.iter().any(|region| region.device_memory),
        |standby| standby.bytes_received > 100_000,
    ];
    for (stage, silently) in stages.into_iter().flat_map(|stage| [(stage, false), (stage, true)]) {
        let mut run = Run::new(Job::new(flushing(3), &[]), &[0], Load::mixed(Kind::DmaBuf));
        run.settles_on(&RAILS[..1]);
        // Latency draws each stage out. The last rail is held back so that the other wins.
        run.fabric.latency(Duration::from_millis(10));
        run.fabric.cut(RAILS[2]);
        run.fabric.set_up("a/mlx5_0", false);
        until(|| stage(&run.fabric.report(RAILS[1])).then_some(()).ok_or("the standby is not so far".into()));
        if silently {
            run.fabric.cut(RAILS[1])
        } else {
            run.fabric.set_up(RAILS[1], false)
        }
        run.fabric.latency(Duration::ZERO);
        run.fabric.restore(RAILS[2]);
        run.settles_on(&RAILS[2..]);
        run.finish();
    }
}

#[test]
fn packets_that_come_after_the_fence_touch_no_buffer() {
    for refuge in Refuge::ALL {
        let mut run = refuge.start(flushing(2), Load::of(&[200_000], Kind::Host));
        // Offers still pass, so there is data to hold.
        run.fabric.flow("a/mlx5_0", "b", Flow::Hold);
        run.settles_on(refuge.place());
        forbid_mending(&run);
        let before = run.carried(RAILS[0]);
        run.fabric.flow("a/mlx5_0", "b", Flow::Pass);
        assert!(run.carried(RAILS[0]) - before >= 32 << 10, "no data was held");
        run.shares(&[], 4 << 20);
        run.finish();
    }
}

#[test]
fn a_sender_that_loses_acknowledgements_needs_no_call_by_the_receiver() {
    for members in [&[0, 1][..], &[0]] {
        let load = Load::of(&[200_000], Kind::PeerMemory);
        let mut run = Run::new(Job::new(flushing(2), &[]), members, load.clone());
        run.drain();
        run.b.obey(Order::Idle(true));
        run.b.obey(Order::Start(load.clone()));
        run.fabric.flow("b/mlx5_0", "a", Flow::Drop);
        run.start();
        until(|| match run.a.ask::<[usize; 1]>(Order::Progress).unwrap() {
            [done] if done == load.window => Ok(()),
            [done] => Err(format!("only {done} sends are done")),
        });
        run.b.obey(Order::Idle(false));
        run.settles_on(&RAILS[1..2]);
        run.finish();
    }
}

#[test]
fn grouped_receives_go_through_each_failover() {
    for refuge in Refuge::ALL {
        let sizes = &[0, 1, 4099, 70_000, 300, 16_384, 0];
        let mut run =
            refuge.start(flushing(2), Load { group: 8, window: 4, ..Load::of(sizes, Kind::DmaBuf) });
        run.fabric.cut(RAILS[0]);
        run.settles_on(refuge.place());
        run.fabric.restore(RAILS[0]);
        run.settles_on(refuge.home());
        run.finish();
    }
}

#[test]
fn a_consumer_that_polls_flags_goes_through_each_failover() {
    for (refuge, kind) in Refuge::ALL.into_iter().flat_map(|it| [(it, Kind::Host), (it, Kind::PeerMemory)]) {
        let hosts = changed(flushing(2), |host| host.needs_flush = false);
        let mut run = refuge.start(hosts, Load { polled: true, ..Load::of(&[128, 4096, 256 << 10], kind) });
        run.fabric.flow("a/mlx5_0", "b", Flow::Hold);
        run.settles_on(refuge.place());
        run.fabric.restore("a/mlx5_0");
        run.settles_on(refuge.home());
        run.finish();
    }
}

#[test]
fn a_receiver_that_is_stopped_for_five_seconds_puts_no_byte_on_tcp() {
    let job = Job::new(hosts(rails(1, 10), rails(1, 11)), &[AUTO]);
    let mut run = Run::new(job, &[0], Load::mixed(Kind::Host));
    run.settles_on(&RAILS[..1]);
    run.b.0.stop();
    std::thread::sleep(Duration::from_secs(5));
    run.b.0.resume();
    run.settles_on(&RAILS[..1]);
    let mut job = run.finish_without_tcp();
    assert_eq!([job.a.warnings(), job.b.warnings()].concat(), [""; 0]);
}

#[test]
fn a_post_that_fails_once_leaves_no_hole_in_a_message() {
    let mut run = Run::new(Job::new(flushing(1), &[]), &[0], Load::of(&[4096, 1 << 20, 100], Kind::Host));
    for _ in 0..4 {
        let returns = run.a.lines_with(" back, after ").len();
        run.settles_on(&RAILS[..1]);
        run.fabric.fail("a", braid_fake_verbs::Call::PostSend, libc::ENOMEM, 1);
        until(|| (run.a.lines_with(" back, after ").len() > returns).then_some(()).ok_or("no return".into()));
    }
    assert_names(&run.a.logs("lost path"), &["ibv_post_send failed"]);
    run.finish();
}
