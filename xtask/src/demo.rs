//! `cargo xtask demo`.

use std::process::Command;

use anyhow::{Result, ensure};
use braid_rig::lab::{self, Guest, network};
use braid_rig::nccl::{BRAID_SETTINGS, Job};
use braid_rig::{build, wheel};

fn job(nodes: usize, transport: &str) -> Job {
    Job::on_braid(nodes, 1).steps("init allreduce destroy").env("BRAID_TRANSPORT", transport)
}

pub fn over_tcp() -> Result<()> {
    let job = job(3, "tcp");
    prepare(&job)?;
    println!("Running on 3 simulated nodes, over TCP on loopback.\n");
    run(&job)?;
    conclude("NCCL's binary, Braid and TCP are real. The GPUs are played by the CPU.")
}

/// Starts this same command in the lab guest, where it makes the network and runs the job.
pub fn over_soft_roce() -> Result<()> {
    // The kernel cannot register memory that the CPU may not touch.
    let job = job(2, "rdma").env("SIM_DEVICE_READABLE", "1");
    if lab::is_inside() {
        return in_guest(job);
    }
    prepare(&job)?;
    println!("Running on 2 simulated nodes, over Soft-RoCE in an emulated QEMU guest.\n");
    Guest::new().live().output(Command::new(std::env::current_exe()?).args(["demo", "--rdma"]))?;
    conclude(
        "NCCL's binary, Braid, libibverbs and the kernel's RDMA stack are real. The NICs are software,\n\
         and the GPUs are played by the CPU.",
    )
}

fn in_guest(job: Job) -> Result<()> {
    let rail = network::rails(1)?.remove(0);
    run(&job.over(&rail))?;
    for device in &rail.devices {
        let packets = device.sent_packets()?;
        ensure!(packets > 0, "{} sent no RDMA packet", device.name);
        println!("{} sent {packets} RDMA packets.", device.name);
    }
    Ok(())
}

fn prepare(job: &Job) -> Result<()> {
    println!("Building Braid and the rig.");
    job.command().map(drop)
}

fn run(job: &Job) -> Result<()> {
    let outcome = job.run()?;
    for (rank, log) in outcome.logs.iter().enumerate() {
        let messages = log.lines().filter_map(|line| Some(line.split_once("NCCL INFO ")?.1));
        for message in
            messages.filter(|text| text.starts_with("Braid: ") || text.starts_with("Using network"))
        {
            println!("  rank {rank}: {message}");
        }
    }
    let (version, ranks) = (wheel::NCCL_VERSION, outcome.logs.len());
    println!(
        "\nStock NCCL {version} ran all-reduces of 0 bytes to 12 MiB on {ranks} ranks. Every byte is right."
    );
    Ok(())
}

fn conclude(rig: &str) -> Result<()> {
    println!("{rig}\n");
    println!("On a cluster, put {} on LD_LIBRARY_PATH and set:\n", build::staged_plugins()?.display());
    println!("  {}", BRAID_SETTINGS.map(|(name, value)| format!("{name}={value}")).join(" "));
    Ok(())
}
