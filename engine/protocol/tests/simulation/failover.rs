//! What a link does about a lost path, and how soon.

use braid_protocol::link::Failure;
use braid_protocol::{MICROSECOND, MILLISECOND, Nanos, Note, SECOND};

use crate::application::Workload;
use crate::network::{Flow, Rail};
use crate::run::{CUT, Layout, Run, Stop, WHOLE};

const ENDLESS: u64 = u64::MAX;
const SILENT_LOSSES: [[Flow; 2]; 3] = [CUT, [Flow::Lose(1.0), Flow::Pass], [Flow::Pass, Flow::Lose(1.0)]];

/// A slow link, on which seconds of traffic are cheap to simulate.
fn slow_run(rails: usize, layout: &Layout) -> Run {
    let mut run = Run::with_link(1, vec![Rail::gbit(1); rails], layout, Workload::of(ENDLESS, 256 << 10));
    run.wait(200 * MILLISECOND).unwrap();
    run
}

fn losses(run: &Run) -> usize {
    run.notes().iter().filter(|(_, note)| matches!(note, Note::Lost { .. })).count()
}

fn returns(run: &Run) -> Vec<Nanos> {
    run.notes()
        .iter()
        .filter_map(|(_, note)| if let Note::Back { absence, .. } = note { Some(*absence) } else { None })
        .collect()
}

#[test]
fn at_400_gbit_a_silent_loss_pauses_traffic_for_under_5_ms() {
    let mut longest = 0;
    for (seed, size) in (0..).zip([4 << 10, 16 << 10, 512 << 10, 4 << 20]) {
        for (rail, loss) in [0, 1].into_iter().flat_map(|rail| SILENT_LOSSES.map(|loss| (rail, loss))) {
            // The socket dies with the rail, so the fence must travel by the other.
            let layout = Layout { socket_rail: Some(rail), ..Layout::on(2) };
            let mut run = Run::with_link(
                seed,
                [Rail::gbit(400), Rail::gbit(400)],
                &layout,
                Workload::of(ENDLESS, size),
            );
            run.wait(20 * MILLISECOND).unwrap();
            run.links[0].longest_pause = 0;
            run.network().set_flow(rail, loss);
            run.wait(15 * MILLISECOND).unwrap();
            let link = &run.links[0];
            let pause = link.longest_pause.max(run.now() - link.last_delivery);
            assert!(pause < 5 * MILLISECOND, "{size} bytes, rail {rail}, {loss:?}: paused for {pause} ns");
            assert_eq!(run.network().sockets[0].payload, 0);
            longest = longest.max(pause);
        }
    }
    println!("the longest pause was {} us", longest / MICROSECOND);
}

#[test]
fn a_pause_of_all_paths_costs_little_more_than_itself() {
    for rails in [1, 2, 4] {
        let time = |pause: Nanos| {
            let mut run = Run::with_link(
                1,
                vec![Rail::gbit(400); rails],
                &Layout::on(rails),
                Workload::of(4_000, 512 << 10),
            );
            let start = run.now();
            run.wait(5 * MILLISECOND).unwrap();
            let until = run.now() + pause;
            run.network().rails.iter_mut().for_each(|rail| rail.pause_until(until));
            run.finish().unwrap();
            assert_eq!((run.network().sockets[0].payload, losses(&run)), (0, 0));
            run.now() - start - pause
        };
        let cost = time(50 * MILLISECOND) as f64 / time(0) as f64;
        println!("{rails} rails: {cost:.3} times as long, the pause aside");
        assert!(cost < 1.05);
    }
}

#[test]
fn incast_is_not_taken_for_a_fault() {
    const SIZE: u32 = 4 << 20;
    let mut run = Run::new(1, [Rail::gbit(400), Rail::gbit(400)]);
    (0..32).for_each(|_| run.add_link(&Layout::on(2), Workload::of(0, SIZE)));
    run.open().unwrap();
    // Each link first learns the round trip of an empty fabric, and then all send at once.
    for link in 0..32 {
        run.links[link].workload.groups = 100;
        run.finish().unwrap();
    }
    let start = run.now();
    run.links.iter_mut().for_each(|link| link.workload.groups += 50);
    run.finish().unwrap();
    let cost = (run.now() - start) as f64 / (32.0 * 50.0 * f64::from(SIZE) / 100.0);
    println!("incast took {cost:.3} times the wire's own time");
    assert!(cost < 1.05);
    assert!(run.network().sockets.iter().all(|socket| socket.payload == 0));
}

#[test]
fn a_stopped_peer_is_not_a_fault() {
    for side in [0, 1] {
        let mut run = slow_run(1, &Layout::on(1));
        run.links[0].stopped_until[side] = run.now() + 120 * SECOND;
        run.wait(121 * SECOND).unwrap();
        assert!(run.rate(SECOND) > 950.0);
        assert_eq!((run.network().sockets[0].payload, losses(&run)), (0, 0));
    }
}

#[test]
fn another_nic_stands_in_before_tcp_does() {
    for loss in SILENT_LOSSES {
        let mut run = slow_run(3, &Layout::on(1));
        assert_eq!(run.network().pairs.len(), 2, "a standby was connected before it was needed");
        run.network().set_flow(0, loss);
        run.network().set_flow(1, CUT);
        run.wait(SECOND).unwrap();
        assert!(run.links[0].longest_pause < 250 * MILLISECOND, "{}", run.links[0].longest_pause);
        assert!(run.rate(SECOND) > 950.0);

        run.network().set_flow(0, WHOLE);
        run.wait(10 * SECOND).unwrap();
        assert_eq!(run.links[0].sending.end.link.live(), [0]);
        assert_eq!(run.network().sockets[0].payload, 0);
    }
}

#[test]
fn a_socket_that_dies_with_the_device_does_not_stop_a_standby() {
    let mut run = slow_run(3, &Layout { socket_rail: Some(0), ..Layout::on(1) });
    run.wait(10 * SECOND).unwrap();
    assert_eq!(run.network().rails[1].sent, [0], "the kept standby carried data while the member was well");
    run.network().set_flow(0, CUT);
    run.wait(SECOND).unwrap();
    assert!(run.links[0].longest_pause < 250 * MILLISECOND && run.rate(SECOND) > 950.0);
    run.network().set_flow(0, WHOLE);
    run.wait(4 * SECOND).unwrap();
    assert_eq!(run.links[0].sending.end.link.live(), [0, 1]);
}

#[test]
fn a_reset_socket_ends_the_link_soon_only_if_the_peer_falls_silent_too() {
    for (outlives, ends) in [(0, true), (10 * SECOND, false)] {
        let mut run = slow_run(1, &Layout { socket_carries: false, ..Layout::on(1) });
        run.links[0].sending.end.link.socket_was_reset();
        run.wait(outlives).unwrap();
        run.network().set_flow(0, CUT);
        assert_eq!(
            run.wait(1500 * MILLISECOND),
            if ends { Err(Stop::Failed(0, Failure::PeerEnded)) } else { Ok(()) }
        );
    }
}

#[test]
fn a_crowd_that_was_announced_raises_no_false_alarm() {
    let losses = |crowd| {
        let (mut run, mut layout) = (Run::new(1, [Rail::gbit(400), Rail::gbit(400)]), Layout::on(2));
        layout.manner.crowd = crowd;
        run.add_link(&layout, Workload::of(u64::MAX, 4096));
        run.open().unwrap();
        run.wait(10 * MILLISECOND).unwrap();
        // The turns of 255 other flows, on one port.
        let until = run.now() + 5 * MILLISECOND;
        run.network().rails[0].pause_until(until);
        run.wait(20 * MILLISECOND).unwrap();
        losses(&run)
    };
    assert_eq!([0, 256].map(losses), [1, 0]);
}

#[test]
fn tcp_takes_over_only_after_500_ms_of_silence_and_leaves_when_rdma_is_back() {
    for (rails, members, loss) in
        [(1, 1), (2, 2), (2, 1)].into_iter().flat_map(|(a, b)| SILENT_LOSSES.map(|loss| (a, b, loss)))
    {
        let mut run = slow_run(rails, &Layout::on(members));
        let cut = run.now();
        (0..rails).for_each(|rail| run.network().set_flow(rail, loss));
        run.wait(20 * SECOND).unwrap();
        let (first, _) = run.network().sockets[0].used.unwrap();
        assert!((495 * MILLISECOND..SECOND).contains(&(first - cut)), "TCP began after {} ns", first - cut);

        let restored = run.now();
        run.network().set_flow(0, WHOLE);
        run.wait(6 * SECOND).unwrap();
        let (_, last) = run.network().sockets[0].used.unwrap();
        assert!(last - restored < 4 * SECOND, "TCP went on for {} ns", last - restored);
        assert!(run.rate(SECOND) > 950.0);
    }
}

#[test]
fn a_port_event_needs_no_silence() {
    for side in [0, 1] {
        let mut run = slow_run(1, &Layout::on(1));
        run.set_port(0, side, false);
        run.wait(100 * MILLISECOND).unwrap();
        assert!(run.network().sockets[0].payload > 0);
        assert_eq!(losses(&run), 1);
    }
}

#[test]
fn a_flapping_path_is_held_back_for_longer_each_time() {
    let mut run = slow_run(2, &Layout::on(2));
    for flaps in 1..=10 {
        run.set_port(1, 0, false);
        run.wait(MILLISECOND).unwrap();
        run.set_port(1, 0, true);
        run.until(|run| returns(run).len() == flaps).unwrap();
    }
    let absences = returns(&run);
    assert!(
        absences.is_sorted() && absences[0] < 50 * MILLISECOND && absences[9] > 5 * SECOND,
        "{absences:?}"
    );
    assert_eq!(losses(&run), 10);
}

#[test]
fn f04_a_port_that_is_down_for_an_hour_is_used_again() {
    let mut run = Run::with_link(
        1,
        [Rail::gbit(1)],
        &Layout { socket_carries: false, ..Layout::on(1) },
        Workload::of(0, 4096),
    );
    run.set_port(0, 1, false);
    (0..60).for_each(|_| run.wait(60 * SECOND).unwrap());
    let attempts = run.network().pairs.len();
    assert!((1_000..2_000).contains(&attempts), "{attempts} attempts in an hour");
    run.set_port(0, 1, true);
    let restored = run.now();
    run.links[0].workload.groups = 16;
    run.finish().unwrap();
    assert!(run.now() - restored < 4 * SECOND);
}

#[test]
fn with_every_path_gone_a_waiting_caller_gets_an_error_at_the_stated_time() {
    let tcp_dies_too = Layout { socket_rail: Some(0), ..Layout::on(2) };
    for layout in [Layout { socket_carries: false, ..Layout::on(2) }, tcp_dies_too] {
        let mut run = slow_run(2, &layout);
        let cut = run.now();
        (0..2).for_each(|rail| run.network().set_flow(rail, CUT));
        assert!(matches!(run.finish(), Err(Stop::Failed(_, Failure::GaveUp(_)))));
        assert!((60 * SECOND..61 * SECOND).contains(&(run.now() - cut)));
    }
}

#[test]
fn a_device_that_never_reaches_its_peer_fails_set_up_though_other_paths_work() {
    let mut run = Run::new(1, [Rail::gbit(1), Rail::gbit(1)]);
    run.network().set_flow(0, CUT);
    run.add_link(&Layout::on(1), Workload::of(1, 8));
    assert_eq!(run.open(), Err(Stop::Failed(0, Failure::Unreachable)));
}
