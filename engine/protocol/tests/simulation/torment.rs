//! Random fabrics and faults, for any programs.

use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering};

use braid_protocol::{MICROSECOND, MILLISECOND, Nanos, SECOND};
use fastrand::Rng;

use crate::network::{Flow, Rail};
use crate::run::{Layout, Programs, Run, Stop, WHOLE};

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn span(random: &mut Rng) -> Nanos {
    let scale = pick(
        random,
        &[50 * MICROSECOND, MILLISECOND, 20 * MILLISECOND, 300 * MILLISECOND, 1500 * MILLISECOND],
    );
    random.u64(1..scale)
}

/// A run with no links yet, and how to make them.
pub fn random_fabric<P: Programs>(seed: u64, random: &mut Rng) -> (Run<P>, Layout) {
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
    layout.manner.takes_copies = !seed.is_multiple_of(4);
    layout.manner.queue_depth = pick(random, &[12, 128]);

    let run = Run::on(seed, rails);
    run.network().retransmit_after = pick(random, &[MILLISECOND, 60 * MILLISECOND, 4 * SECOND]);
    run.network().jitter = pick(random, &[0, MICROSECOND, 300 * MICROSECOND]);
    (run, layout)
}

/// Each fault strikes with traffic in flight, and often before the last has been dealt with.
pub fn torment<P: Programs>(
    seed: u64,
    mut run: Run<P>,
    add_work: impl Fn(&mut P, u64),
) -> Result<Run<P>, Stop> {
    run.open()?;
    let random = &mut Rng::with_seed(!seed);
    let rails = run.network().rails.len();
    for _ in 0..random.usize(1..=12) {
        for link in &mut run.links {
            add_work(link, random.u64(..40));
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
        run.links.iter_mut().for_each(|link| add_work(link, 1));
        run.wait(span(random).min(span(random)))?;
    }
    run.finish()?;
    // TCP must be left once RDMA is back.
    let socket = run.links[0].end(0).1.socket_id();
    let is_on_rdma = |live: &[_]| live.contains(&0) && !live.contains(&socket);
    run.until(|run| run.links.iter().all(|link| is_on_rdma(link.link(0).live())))?;
    Ok(run)
}

/// Plays so many seeds, or those that the environment names, and checks that the faults reached what they are for.
pub fn play_seeds<P: Programs>(
    usually: u64,
    play: impl Fn(u64) -> Result<Run<P>, Stop> + Sync + RefUnwindSafe,
) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect("a number"));
    let Range { start, end } = setting("SIMULATION_SEED")
        .map_or(0..setting("SIMULATION_SEEDS").unwrap_or(usually), |seed| seed..seed + 1);
    let next = AtomicU64::new(start);
    let [resent, on_socket, redraws] = [(); 3].map(|()| AtomicU64::new(0));
    let work = || {
        for seed in
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|seed| *seed < end)
        {
            let outcome = std::panic::catch_unwind(|| play(seed));
            let run = outcome.unwrap_or_else(|_| panic!("seed {seed} panicked"));
            let mut run = run.unwrap_or_else(|stop| panic!("seed {seed}: {stop:?}"));
            on_socket.fetch_add((run.network().sockets[0].payload > 0).into(), Ordering::Relaxed);
            let (link, wire) = run.links[0].end(0);
            let counters = || (0..wire.socket_id()).map(|strand| link.counters(strand));
            resent.fetch_add(counters().any(|it| it.resent_bytes > 0).into(), Ordering::Relaxed);
            redraws.fetch_add(counters().any(|it| it.redraws > 0).into(), Ordering::Relaxed);
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work));
    });
    let (count, [resent, on_socket, redraws]) =
        (end - start, [resent, on_socket, redraws].map(AtomicU64::into_inner));
    println!(
        "{count} seeds: {resent} resent data after a fence, {on_socket} used TCP, {redraws} redrew a strand"
    );
    assert!(count < usually || (resent > count / 4 && on_socket > count / 20 && redraws > count / 100));
}
