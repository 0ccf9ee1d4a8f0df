//! What a message asks of the NICs at both ends, counted by the fake verbs library.

use std::path::PathBuf;

use anyhow::Result;
use braid_fake_verbs::{Control, Device, Fabric, Host, Report, Requests};
use braid_host::{Builtin, Context, Net};
use braid_rig::{build, wheel};

use super::work::{Bench, SIZE};
use crate::Process;

pub const COUNTS: [&str; 3] = ["doorbells", "work requests", "completions"];

/// Braid's library, then NCCL's.
pub fn libraries() -> Result<[PathBuf; 2]> {
    Ok([build::staged_net_plugin()?, wheel::libnccl(wheel::NCCL_VERSION)?])
}

/// Opens one of [`libraries`].
pub fn open(table: usize) -> Result<Context> {
    let [braid, nccl] = libraries()?;
    Ok(if table == 0 { Net::load(braid) } else { Net::builtin(nccl, Builtin::Ib) }?.init()?)
}

/// A fabric with one host, whose process plays both ends on so many NICs each.
pub fn one_host(strands: usize) -> Result<(Fabric, Process)> {
    libraries()?;
    let nic = |index| {
        Device::roce(&format!("mlx5_{index}"), &format!("10.0.{}.{}", index % strands, 1 + index / strands))
    };
    let fabric = Fabric::new([Host::new("node", (0..2 * strands).map(nic))]);
    let process = Process::new().envs(fabric.env("node")).env("BRAID_TRANSPORT", "rdma");
    Ok((fabric, process))
}

/// Waits until the fake NICs have stopped counting.
pub fn settle(fabric: &Control) -> Result<()> {
    let mut last = None;
    loop {
        let Report { bytes_received, completions, .. } = fabric.report("*");
        if last.replace((bytes_received, completions)) == Some((bytes_received, completions)) {
            return Ok(());
        }
    }
}

/// The [`COUNTS`] for each 4 KiB message, through one of [`libraries`], on a device of so many NICs.
pub fn per_message(table: usize, strands: usize, in_flight: usize) -> Result<[f64; 3]> {
    let (fabric, process) = one_host(strands)?;
    let mut child = process.spawn((table, strands, in_flight), |(table, strands, in_flight), parent| {
        braid_host::log::echo(false);
        let (context, fabric, mut marks) = (open(table).unwrap(), Control::attach(), Vec::new());
        let device = |first| {
            if strands == 1 { first } else { context.fuse(&Vec::from_iter(first..first + strands)).unwrap() }
        };
        let bench =
            Bench { context: &context, devices: [0, strands].map(device), settle: &|| settle(&fabric) };
        let mut mark = || {
            let Report { doorbells, requests, completions, .. } = fabric.report("*");
            let Requests { writes, writes_with_immediate, sends, reads, atomics, receives, .. } = requests;
            marks.push([
                doorbells,
                writes + writes_with_immediate + sends + reads + atomics + receives,
                completions,
            ]);
        };
        bench.messages(in_flight, SIZE, &mut mark).unwrap();
        parent.send(&marks);
    });
    let [before, after] = child.recv::<[[u64; 3]; 2]>();
    child.join();
    fabric.assert_no_violations();
    Ok([0, 1, 2].map(|count| (after[count] - before[count]) as f64 / Bench::repeats(in_flight) as f64))
}
