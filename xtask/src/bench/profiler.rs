//! What the profiler costs NCCL's threads and the disk, at each level, beside a plugin that does nothing.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_host::profiler::{Collective, Member, Profiler};
use braid_rig::build;
use braid_suites::records::Log;
use braid_suites::{Channel, Process, all};

pub const ROWS: [&str; 5] = ["no-kernel-events", "operations", "proxy", "steps", "all"];

/// A batch each millisecond makes 100,000 collectives a second.
const BATCH: u32 = 100;
const BATCHES: u32 = 3000;
const MOST_NANOS: f64 = 250.0;
const MOST_BYTES: f64 = 64.0;

pub fn run(rows: &[&str]) -> Result<()> {
    let plugins = [build::staged_plugin("profiler")?, build::release_cdylib("braid-empty-profiler")?];
    let plugins = plugins.map(|path| path.display().to_string());
    println!(
        "| Level | Braid, ns | Its mean | Empty plugin, ns | Bytes on disk | Records dropped | Collectives a second |"
    );
    println!("|---|---|---|---|---|---|---|");
    let mut is_within_target = true;
    for &row in rows {
        let directory = tempfile::tempdir()?;
        let setting = if row == ROWS[0] { ("BRAID_KERNEL_EVENTS", "0") } else { ("BRAID_LEVEL", row) };
        let process =
            Process::new().env("BRAID_DIR", directory.path()).envs([setting, ("BRAID_RECORD_MIB", "4096")]);
        // The deeper levels write twenty times as many records, and are for short looks.
        let batches = if ROWS[..2].contains(&row) { BATCHES } else { BATCHES / 6 };
        let mut child = process.spawn((plugins.clone(), batches), measure);
        let ([[median, mean], [empty, _]], seconds): ([[f64; 2]; 2], f64) = child.recv();
        child.join();
        let (log, played) = (Log::only(&directory), f64::from(batches * BATCH));
        let (losses, bytes) = (log.losses(), log.bytes as f64 / played);
        ensure!(
            all!(log, Operation).count() as f64 + losses.operations as f64 == played,
            "records are missing"
        );
        let (dropped, rate) = (losses.operations + losses.others, played / seconds);
        println!("| {row} | {median:.0} | {mean:.0} | {empty:.0} | {bytes:.1} | {dropped} | {rate:.0} |");
        is_within_target &=
            row != "operations" || (median <= MOST_NANOS && bytes <= MOST_BYTES && dropped == 0);
    }
    ensure!(
        is_within_target,
        "`operations` is over {MOST_NANOS} ns or {MOST_BYTES} bytes, or dropped records"
    );
    Ok(())
}

/// The two plugins take turns, with the same events. It reports each one's median and mean, and the time taken.
fn measure((plugins, batches): ([String; 2], u32), parent: &mut Channel) {
    braid_host::log::echo(false);
    let plugins = plugins.map(|path| Profiler::load(&path, 6).expect("the plugin loads"));
    let member = Member { id: 1, name: "bench", nodes: 2, ranks: 2, rank: 0 };
    let contexts = plugins.each_ref().map(|plugin| plugin.init(member).expect("init succeeds"));
    let (mask, pid, began) = (plugins[0].mask(), std::process::id(), Instant::now());
    let mut nanos = [Vec::new(), Vec::new()];
    for batch in 0..batches {
        for ((plugin, context), nanos) in plugins.iter().zip(contexts).zip(&mut nanos) {
            let start = Instant::now();
            for sequence in batch * BATCH..(batch + 1) * BATCH {
                plugin.play(context, Collective::all_reduce(sequence.into()), mask, pid);
            }
            nanos.push(start.elapsed().as_secs_f64() * 1e9 / f64::from(BATCH));
        }
        // NCCL's threads do not sleep, and a processor that did would be slow to start.
        while began.elapsed() < Duration::from_millis(u64::from(batch) + 1) {
            std::hint::spin_loop();
        }
    }
    let seconds = began.elapsed().as_secs_f64();
    plugins[0].finalize(contexts[0]);
    let figures = nanos.map(|mut nanos| {
        nanos.sort_by(f64::total_cmp);
        [nanos[nanos.len() / 2], nanos.iter().sum::<f64>() / nanos.len() as f64]
    });
    parent.send(&(figures, seconds));
}
