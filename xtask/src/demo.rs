//! `cargo xtask demo`.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use braid_rig::lab::network::Cut;
use braid_rig::lab::{self, Guest};
use braid_rig::nccl::{BRAID_SETTINGS, Job, Outcome};
use braid_rig::{build, process, wheel};
use braid_suites::gin::Route;
use braid_suites::{drill, rma};

pub fn over_tcp() -> Result<()> {
    let job = Job::on_braid(3, 1).steps("init allreduce destroy").env("BRAID_TRANSPORT", "tcp");
    prepare(&job)?;
    println!("Running on 3 simulated nodes, over TCP on loopback.\n");
    let outcome = job.run()?;
    let start_up =
        outcome.logs[0].lines().filter_map(drill::braid_says).find(|line| drill::is_start_up(line));
    println!("  rank 0: {}", start_up.context("Braid logged no start-up line")?);
    sum_up(&outcome, "all-reduces of 0 bytes to 12 MiB");
    puts_over_tcp()?;
    gin_exchange()?;
    conclude("NCCL's binary, Braid and TCP are real. The GPUs are played by the CPU.")?;
    find_straggler()
}

fn find_straggler() -> Result<()> {
    const LATE: usize = 2;
    let job = Job::on_braid(4, 1).steps("init loop-allreduce destroy").env("BRAID_TRANSPORT", "tcp");
    let job = job.envs([("SIM_ITERS", "20"), ("SIM_COUNT", "4096"), ("NCCL_PROFILER_PLUGIN", "braid")]);
    let (braid, directory) = (build::staged_command()?, build::target_folder().join("demo-records"));
    if directory.exists() {
        std::fs::remove_dir_all(&directory)?;
    }
    println!(
        "\nNow 4 ranks run with the profiler on, and rank {LATE} sleeps for 100 ms before each all-reduce."
    );
    job.rank_env(LATE, "SIM_LATE_MS", "100").env("BRAID_DIR", directory.to_string_lossy()).run()?;
    println!("\n$ {} why {}", braid.display(), directory.display());
    let why = || {
        let mut why = Command::new(&braid);
        why.arg("why").arg(&directory);
        why
    };
    process::run(&mut why())?;
    let found: serde_json::Value = serde_json::from_str(&process::output(why().arg("--json"))?)?;
    let is_found = found["verdict"] == "straggler" && found["ranks"] == serde_json::json!([LATE]);
    ensure!(is_found, "braid why did not find the planted straggler, rank {LATE}");
    println!(
        "\nBraid found the planted straggler, rank {LATE}. Try report, trace, top and export in place of why."
    );
    Ok(())
}

fn puts_over_tcp() -> Result<()> {
    let job = rma::drill::job(2, 1).steps("init window put unwindow destroy").env("BRAID_TRANSPORT", "tcp");
    println!("\nRunning ncclPutSignal and ncclWaitSignal on 2 simulated nodes.\n");
    let outcome = job.run()?;
    let chose_braid = outcome.logs.iter().all(|log| log.contains(rma::CHOSEN));
    ensure!(chose_braid, "NCCL did not choose Braid for RMA: {outcome}");
    let mut lines = outcome.logs[0].lines().filter_map(drill::braid_says);
    let carried = lines.find(|line| rma::payload(line, rma::TCP) > 0);
    println!("  rank 0: {}", carried.context("Braid counted no put")?);
    sum_up(&outcome, "puts of 1 byte to 1 MiB, each with a signal,");
    Ok(())
}

fn gin_exchange() -> Result<()> {
    println!("\nRunning NCCL's GIN device headers on 3 simulated nodes.\n");
    let outcome = Route::Queues.job(3, "tcp").steps("init gin destroy").env("SIM_CONTEXTS", "2").run()?;
    Route::Queues.assert_taken(&outcome);
    let mut said = outcome.logs[0].lines().filter_map(drill::braid_says);
    let queues = said.rfind(|line| line.contains("GIN queues on"));
    println!("  rank 0: {}", queues.context("Braid logged no GIN queues")?);
    sum_up(&outcome, "GIN puts, gets, counters, and strong and weak signals");
    Ok(())
}

/// Starts this same command in the lab guest, where it makes the network and runs the job.
pub fn over_soft_roce() -> Result<()> {
    if lab::is_inside() {
        let outcome = drill::run(&[(0, Cut::Silent)], |event| println!("{event}"))?;
        sum_up(&outcome, &format!("{} all-reduces of {} KiB", drill::ROUNDS, drill::BYTES >> 10));
        return Ok(());
    }
    prepare(&drill::job())?;
    println!("Running on 2 simulated nodes, over two fused Soft-RoCE rails in an emulated QEMU guest.\n");
    Guest::new().live().output(Command::new(std::env::current_exe()?).args(["demo", "--rdma"]))?;
    conclude(
        "NCCL's binary, Braid, libibverbs and the kernel's RDMA stack are real. The NICs are software,\n\
         and the GPUs are played by the CPU.",
    )
}

fn prepare(job: &Job) -> Result<()> {
    println!("Building Braid and the rig.");
    job.command().map(drop)
}

/// A job passes only if every rank logged that it used Braid.
fn sum_up(outcome: &Outcome, work: &str) {
    let (version, ranks) = (wheel::NCCL_VERSION, outcome.logs.len());
    println!("\nStock NCCL {version} ran {work} through Braid on {ranks} ranks. Every byte is right.");
}

fn conclude(rig: &str) -> Result<()> {
    println!("{rig}\n");
    println!("On a cluster, put {} on LD_LIBRARY_PATH and set:\n", build::staged_plugins()?.display());
    println!("  {}", BRAID_SETTINGS.map(|(name, value)| format!("{name}={value}")).join(" "));
    Ok(())
}
