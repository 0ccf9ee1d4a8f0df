//! Random fabrics, traffic and faults. Every message must arrive once and in order, and nothing may be written
//! to a buffer after it was reported full.

use std::sync::atomic::{AtomicU64, Ordering};

use braid_protocol::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use fastrand::Rng;

use crate::application::Workload;
use crate::network::{Flow, Rail};
use crate::run::{Layout, Run, Stop, WHOLE};

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn span(random: &mut Rng) -> Nanos {
    let scale = pick(
        random,
        &[50 * MICROSECOND, MILLISECOND, 20 * MILLISECOND, 300 * MILLISECOND, 1500 * MILLISECOND],
    );
    random.u64(1..scale)
}

fn random_run(seed: u64, fences: bool) -> Run {
    let random = &mut Rng::with_seed(seed);
    let members = random.usize(1..=3);
    let rails: Vec<_> = (0..members + random.usize(..=2))
        .map(|_| {
            let latency = pick(random, &[1, 5, 200]) * MICROSECOND;
            let mut rail =
                Rail::bond(pick(random, &[1, 1, 1, 2, 4]), pick(random, &[100, 10_000, 400_000]), latency);
            rail.affinity = random.bool();
            rail
        })
        .collect();
    let mut layout = Layout::on(members);
    layout.socket_carries = random.u8(..4) > 0;
    layout.socket_rail = random.bool().then(|| random.usize(..rails.len()));
    layout.first_number = pick(random, &[1, (1 << 31) - 40, (1 << 32) - 40, (1 << 63) - 40]);
    layout.longest_tail = random.bool().then_some(8192);
    layout.knows_speed = random.bool();
    layout.manner.chore_time = pick(random, &[20 * MICROSECOND, MILLISECOND, 30 * MILLISECOND]);
    layout.manner.refusal_chance = pick(random, &[0.0, 0.0, 0.1]);
    layout.manner.queue_depth = pick(random, &[12, 128]);
    layout.manner.fences = fences;

    let mut run = Run::new(seed, rails);
    run.network().retransmit_after = pick(random, &[MILLISECOND, 60 * MILLISECOND, 4 * SECOND]);
    run.network().jitter = pick(random, &[0, MICROSECOND, 300 * MICROSECOND]);
    for _ in 0..pick(random, &[1, 1, 2]) {
        let sizes = [0, 1, 8, 4096, 16 << 10, 100_003, 512 << 10, (3 << 20) + 5];
        let sizes = (0..3).map(|_| pick(random, &sizes)).collect();
        let (widest_group, depth) = (pick(random, &[1, 1, 3, 8]), pick(random, &[1, 8, 32]));
        run.add_link(&layout, Workload { groups: 0, widest_group, sizes, depth });
    }
    run
}

/// Each fault strikes with traffic in flight, and often before the last has been dealt with.
fn torment(seed: u64, fences: bool) -> Result<Run, Stop> {
    let mut run = random_run(seed, fences);
    run.open()?;
    let random = &mut Rng::with_seed(!seed);
    let rails = run.network().rails.len();
    for _ in 0..random.usize(1..=12) {
        for link in &mut run.links {
            link.workload.groups += random.u64(..40) / link.workload.widest_group as u64 + 1;
        }
        run.wait(span(random).min(span(random)))?;
        let (rail, side) = (random.usize(..rails), random.usize(..2));
        let flow = pick(random, &[Flow::Lose(1.0), Flow::Lose(1.0), Flow::Lose(0.1), Flow::Hold, Flow::Hold]);
        let (now, until) = (run.now(), run.now() + span(random));
        match random.u8(..12) {
            0..=1 => run.network().set_flow(rail, [flow; 2]),
            2 => run.network().set_flow(rail, [flow, Flow::Pass]),
            3 => run.network().set_flow(rail, [Flow::Pass, flow]),
            4 => (0..rails).for_each(|rail| run.network().set_flow(rail, [flow; 2])),
            5..=7 => run.network().set_flow(rail, WHOLE),
            8 => run.set_port(rail, side, random.bool()),
            9 => run.network().rails.iter_mut().for_each(|rail| rail.pause_until(until)),
            10 => run.links[0].stopped_until[side] = until.max(now),
            _ => run.network().rails[rail].mbps = pick(random, &[100, 10_000, 400_000]),
        }
        run.wait(span(random))?;
    }
    for rail in 0..rails {
        run.network().set_flow(rail, WHOLE);
        (0..2).for_each(|side| run.set_port(rail, side, true));
        run.links.iter_mut().for_each(|link| link.workload.groups += 2);
        run.wait(span(random).min(span(random)))?;
    }
    run.finish()?;
    // TCP must be left once RDMA is back.
    let socket = |run: &Run, link: usize| run.links[link].sending.wire.socket_id();
    run.until(|run| {
        run.links.iter().enumerate().all(|(index, link)| {
            let live = link.sending.end.link.live();
            live.contains(&0) && !live.contains(&socket(run, index))
        })
    })?;
    Ok(run)
}

#[test]
fn every_message_arrives_once_whatever_the_faults() {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect("a number"));
    let seeds = setting("SIMULATION_SEED")
        .map_or(0..setting("SIMULATION_SEEDS").unwrap_or(1_000), |seed| seed..seed + 1);
    let next = AtomicU64::new(seeds.start);
    let [resent, on_socket, redraws] = [(); 3].map(|()| AtomicU64::new(0));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| *seed < seeds.end)
        {
            let outcome = std::panic::catch_unwind(|| torment(seed, true));
            let run = outcome.unwrap_or_else(|_| panic!("seed {seed} panicked"));
            let run = run.unwrap_or_else(|stop| panic!("seed {seed}: {stop:?}"));
            let sending = &run.links[0].sending;
            let counters = || (0..sending.wire.socket_id()).map(|strand| sending.end.link.counters(strand));
            resent.fetch_add(counters().any(|it| it.resent_bytes > 0).into(), Ordering::Relaxed);
            redraws.fetch_add(counters().any(|it| it.redraws > 0).into(), Ordering::Relaxed);
            on_socket.fetch_add((run.network().sockets[0].payload > 0).into(), Ordering::Relaxed);
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work));
    });
    let (count, [resent, on_socket, redraws]) =
        (seeds.end - seeds.start, [resent, on_socket, redraws].map(AtomicU64::into_inner));
    println!(
        "{count} seeds: {resent} resent data after a fence, {on_socket} used TCP, {redraws} redrew a strand"
    );
    // The faults must keep reaching the code that they are meant for.
    assert!(count < 1_000 || (resent > count / 4 && on_socket > count / 20 && redraws > count / 100));
}

#[test]
fn without_the_fence_a_late_write_is_caught() {
    let is_late = |seed: &u64| matches!(torment(*seed, false), Err(Stop::Violation(what)) if what.starts_with("a late write"));
    let seed = (0..200).find(is_late).expect("no seed shows a late write");
    assert!(torment(seed, true).is_ok());
}

#[test]
fn f23_numbers_cross_every_width_intact() {
    for first_number in [28, (1 << 16) - 4, (1 << 24) - 4, (1 << 31) - 4, (1 << 32) - 4, (1 << 63) - 4] {
        let layout = Layout { first_number, ..Layout::on(2) };
        let mut run =
            Run::with_link(1, [Rail::gbit(100), Rail::gbit(100)], &layout, Workload::of(16, 100_000));
        // The cut makes offers travel as control messages too.
        run.network().set_flow(0, crate::run::CUT);
        run.finish().unwrap();
        assert_eq!(run.links[0].receiving.bytes, 1_600_000);
        assert_eq!(run.links[0].receiving.end.first_unfinished(), first_number + 16);
    }
}
