//! GIN's message rate beside NCCL's proxy, what napping costs, and what many contexts take.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use braid_fake_verbs::{Device, Fabric, Host};
use braid_host::gin::Config;
use braid_rig::nccl::Job;
use braid_suites::gin::{self, Descriptor, Route, SMALL};

pub const ROWS: [&str; 4] = ["rate-4", "rate-129", "idle", "many"];

const ROUNDS: usize = 5;
const PUTS: usize = 2_000_000;
const TARGET: f64 = 2.0;

pub fn run(rows: &[&str]) -> Result<()> {
    rows.iter().try_for_each(|&row| match row.strip_prefix("rate-") {
        Some(contexts) => rate(contexts),
        None if row == "idle" => idle(),
        None => many(),
    })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The routes take turns, on loopback TCP.
fn rate(contexts: &str) -> Result<()> {
    let measure = |route: Route| -> Result<f64> {
        let job = route.job(2, "tcp").steps("init gin-rate destroy").env("SIM_CONTEXTS", contexts);
        let outcome = job.env("SIM_PUTS", PUTS.to_string()).run()?;
        route.assert_taken(&outcome);
        Ok(outcome.figures("gin-rate:", "per_second")[0] / 1e6)
    };
    println!("8-byte puts with a weak signal, over {contexts} contexts, in millions a second");
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let (proxy, ours) = (measure(Route::Proxy)?, measure(Route::Queues)?);
        println!("  NCCL's proxy {proxy:6.3}, Braid's queues {ours:6.3}, ratio {:.2}", ours / proxy);
        ratios.push(ours / proxy);
    }
    let ratio = median(ratios);
    println!(
        "  median ratio {ratio:.2}: the target of {TARGET} is {}\n",
        if ratio >= TARGET { "met" } else { "MISSED" }
    );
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
        let host =
            |node| Host::new(&format!("h{node}"), [Device::roce("mlx5_0", &format!("10.0.0.{}", node + 1))]);
        let fabric = Fabric::new((0..RANKS).map(host));
        let job = route.job(RANKS, "rdma").steps("init gin-many destroy").env("BRAID_GIN_THREADS", threads);
        let on_host = |job: Job, node| job.node_envs(node, &fabric.env(&format!("h{node}")));
        let outcome = (0..RANKS).fold(job, on_host).run()?;
        route.assert_taken(&outcome);
        let [time, resident] = ["setup_ms", "resident_kib"].map(|name| median(outcome.figures("gin:", name)));
        let pairs = fabric.report("h0").queue_pairs;
        println!(
            "  {route:?} with {threads} threads: ncclDevCommCreate took {time:.0} ms and {:.0} MiB. The job made {} \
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
