//! Stock NCCL's ring all-reduce between two ranks, over Braid and over its own transport.

use anyhow::Result;
use braid_rig::nccl::Job;
use braid_suites::{Process, gin, shaping};

use super::spread::{in_turns, print_beside};
use super::tcp::LINK_MBPS;

pub const ROWS: [&str; 3] = ["tcp", "capped", "verbs"];
const SIZES: [usize; 3] = [1 << 10, 256 << 10, 16 << 20];

/// Microseconds, for each size.
type Times = [f64; SIZES.len()];

pub fn run(rows: &[&str]) -> Result<()> {
    rows.iter().try_for_each(|&row| match row {
        "tcp" => compare("loopback TCP", "Socket", 5, |is_braid| time(tcp_job(is_braid, "20"))),
        "capped" => compare("loopback TCP, each flow capped at a quarter of the link", "Socket", 3, capped),
        _ => compare("the fake verbs library", "IB", 3, verbs),
    })
}

fn compare(rig: &str, peer: &str, rounds: usize, measure: fn(bool) -> Result<Times>) -> Result<()> {
    println!("Microseconds for one all-reduce on {rig}");
    let [ours, theirs] = in_turns(rounds, measure).map(|all| all.into_iter().collect::<Result<Vec<_>>>());
    let results = [ours?, theirs?];
    for (index, bytes) in SIZES.into_iter().enumerate() {
        let samples = results.each_ref().map(|all| all.iter().map(|times| times[index]).collect());
        print_beside(&format!("{} KiB", bytes >> 10), peer, &samples);
    }
    Ok(())
}

/// A job fails unless it uses the network that it names.
fn job(is_braid: bool, transport: &str, peer: &str) -> Job {
    match is_braid {
        true => Job::on_braid(2, 1).env("BRAID_TRANSPORT", transport),
        false => Job::on_builtin(peer, 2, 1),
    }
}

fn tcp_job(is_braid: bool, length: &str) -> Job {
    job(is_braid, "tcp", "Socket").env("SIM_ITERS", length)
}

fn capped(is_braid: bool) -> Result<Times> {
    // A child cannot build.
    tcp_job(is_braid, "1").command()?;
    let mut child = Process::new().unshare(&["net"]).spawn(is_braid, |is_braid, parent| {
        // Loopback carries both directions.
        shaping::cap_flows(2 * LINK_MBPS, LINK_MBPS / 4);
        parent.send(&time(tcp_job(is_braid, "4")).unwrap());
    });
    let times = child.recv();
    child.join();
    Ok(times)
}

fn verbs(is_braid: bool) -> Result<Times> {
    let fabric = gin::fabric_of(2, gin::plain, |_| ());
    time(gin::on(&fabric, 2, job(is_braid, "rdma", "IB")))
}

fn time(job: Job) -> Result<Times> {
    let outcome = job.steps("init time-allreduce destroy").run()?;
    Ok(SIZES.map(|bytes| outcome.figures(&format!("all-reduce of {bytes}:"), "us")[0]))
}
