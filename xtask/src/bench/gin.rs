//! GIN's message rate beside NCCL's proxy, what napping costs, and what many contexts take.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use braid_host::gin::Config;
use braid_suites::gin::{self, Descriptor, Route, SMALL};

pub const ROWS: [&str; 6] = ["tcp-4", "tcp-129", "verbs-4", "verbs-129", "idle", "many"];

const ROUNDS: usize = 3;
const PUTS: u32 = 100_000;
const TARGET: f64 = 2.0;

pub fn run(rows: &[&str]) -> Result<()> {
    rows.iter().try_for_each(|&row| match row.split_once('-') {
        Some((transport, contexts)) => rate(transport, contexts),
        None if row == "idle" => idle(),
        None => many(),
    })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// One job's puts a second. On verbs, also the work requests of both NICs for each put.
fn measure(route: Route, transport: &str, contexts: &str) -> Result<(f64, String)> {
    let fabric = (transport == "verbs").then(|| gin::fabric_of(2, gin::plain, |_| ()));
    let job = fabric.as_ref().map_or_else(|| route.job(2, "tcp"), |it| gin::on(it, 2, route.job(2, "rdma")));
    let job =
        job.steps("init gin-rate destroy").envs([("SIM_CONTEXTS", contexts), ("SIM_COPY_LATE_US", "0")]);
    let outcome = job.env("SIM_PUTS", PUTS.to_string()).run()?;
    route.assert_taken(&outcome);
    let requests = fabric.map_or(String::new(), |fabric| {
        let all = fabric.report("*");
        let requests = all.requests.writes + all.requests.writes_with_immediate + all.requests.reads;
        // The job's warm-up adds a twentieth.
        let [requests, doorbells] = [requests, all.doorbells].map(|it| it as f64 / (1.05 * f64::from(PUTS)));
        format!(" ({requests:.2} work requests and {doorbells:.3} doorbells each)")
    });
    Ok((outcome.figures("gin-rate:", "per_second")[0], requests))
}

/// The routes take turns.
fn rate(transport: &str, contexts: &str) -> Result<()> {
    let rig = if transport == "verbs" { "the fake verbs library" } else { "loopback TCP" };
    println!("8-byte puts with a weak signal in a second, from {contexts} contexts over {rig}");
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let (proxy, its_work) = measure(Route::Proxy, transport, contexts)?;
        let (ours, our_work) = measure(Route::Queues, transport, contexts)?;
        println!(
            "  NCCL's proxy {proxy:.0}{its_work}, Braid's queues {ours:.0}{our_work}: {:.2}",
            ours / proxy
        );
        ratios.push(ours / proxy);
    }
    let ratio = median(ratios);
    let verdict = if ratio >= TARGET { "met" } else { "MISSED" };
    println!("  median ratio {ratio:.2}: the target of {TARGET} is {verdict}\n");
    Ok(())
}

const PAUSES_MS: [u64; 4] = [1, 5, 20, 200];

fn idle() -> Result<()> {
    println!("From a put to its signal after a pause, on loopback TCP with 129 contexts: the median in us");
    println!("  BRAID_GIN_SPIN_US  after {PAUSES_MS:?} ms, and one idle thread's share of a CPU");
    for spin in ["0", "2000", "4000000000"] {
        let mut child = gin::process("tcp")
            .envs([("BRAID_GIN_SPIN_US", spin), ("NCCL_DEBUG", "WARN")])
            .spawn((), |(), parent| {
                parent.send(&wake_ups());
            });
        let (delays, share): (Vec<f64>, f64) = child.recv();
        child.join();
        println!("  {spin:>17}  {delays:5.0?}  {:.1}%", 100.0 * share);
    }
    println!();
    Ok(())
}

fn wake_ups() -> (Vec<f64>, f64) {
    let loaded = gin::load();
    let ranks = loaded.ranks(2);
    let mut kernels = loaded.kernels(&ranks, Config { n_contexts: 129, ..SMALL });
    let mut delay = |pause: u64, round: u32| {
        // An uneven pause, so that it does not keep step with the naps.
        thread::sleep(Duration::from_millis(pause) + Duration::from_micros(pause.min(20) * 2) * round);
        let (before, start) = (kernels[1].signal(128, 0), Instant::now());
        kernels[0].post(128, 1, Descriptor::put(&ranks[0].window, 0, 0, 8).signal(0));
        while kernels[1].signal(128, 0) == before {
            assert!(start.elapsed() < braid_host::PATIENCE, "a signal did not come");
            thread::yield_now();
        }
        start.elapsed().as_secs_f64() * 1e6
    };
    let delays = PAUSES_MS.map(|pause| median((0..25).map(|round| delay(pause, round)).collect()));
    thread::sleep(Duration::from_millis(200));
    let (thread, start) = (gin::progress_threads()[0], Instant::now());
    let before = gin::time_run(thread);
    thread::sleep(Duration::from_secs(2));
    (delays.into(), (gin::time_run(thread) - before).div_duration_f64(start.elapsed()))
}

/// On the fake verbs library, which counts queue pairs.
fn many() -> Result<()> {
    const RANKS: usize = 8;
    println!("129 contexts of depth 1,024 on {RANKS} ranks of the fake verbs library, for each rank");
    for (route, threads) in [(Route::Proxy, "1"), (Route::Queues, "1"), (Route::Queues, "4")] {
        let fabric = gin::fabric_of(RANKS, gin::plain, |_| ());
        let job = route.job(RANKS, "rdma").steps("init gin-many destroy").env("BRAID_GIN_THREADS", threads);
        let outcome = gin::on(&fabric, RANKS, job).run()?;
        route.assert_taken(&outcome);
        let [time, resident] = ["setup_ms", "resident_kib"].map(|name| median(outcome.figures("gin:", name)));
        let pairs = fabric.report("h0").queue_pairs;
        println!(
            "  {route:?}, BRAID_GIN_THREADS={threads}: ncclDevCommCreate took {time:.0} ms and {:.0} MiB. The job made {} \
             queue pairs, {} of them loopbacks",
            resident / 1024.0,
            pairs.len(),
            pairs.iter().filter(|pair| pair.loopback).count(),
        );
        outcome.logs[0]
            .lines()
            .filter_map(|line| line.split_once("GIN queues on"))
            .for_each(|it| println!("   {}", it.1));
    }
    Ok(())
}
