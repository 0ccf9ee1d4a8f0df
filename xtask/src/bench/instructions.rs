//! What a message costs the thread that calls the table, in user-space instructions at both ends.
//!
//! Only the table's data calls are counted, with what they call in the provider and libc: set-up, a warm-up
//! and this program's own code are left out. The wire is left to fall quiet between steps, so no call is
//! a poll that came too early, and the count does not depend on timing.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use braid_host::{Buffer, Builtin, Comm, Context, Net, Request};
use braid_rig::lab::network;
use braid_rig::{build, wheel};

use super::callgrind::{self, Counts, count};

pub const GROUP: &str = "instructions";
pub const ROWS: [&str; 3] = ["message", "idle-test", "idle-isend"];

const SIZE: usize = 4 << 10;
const IN_FLIGHT: usize = 8;
/// Messages or idle calls in a count: enough to take in work that is done once in a while.
const REPEATS: usize = 1024;
const WARM_UP: usize = 64;

/// Braid's library, then NCCL's.
fn libraries() -> Result<[PathBuf; 2]> {
    Ok([build::staged_net_plugin()?, wheel::libnccl(wheel::NCCL_VERSION)?])
}

/// Boots the guest, and prints the counts.
pub fn run(rows: &[&str]) -> Result<()> {
    let libraries = libraries()?;
    let counts = Counts::take(GROUP, &super::inside_arguments(GROUP, rows))?;
    println!(
        "{:12}{:10}{:>8}{:>14}{:>20}{:>14}",
        "row", "table", "total", "its library", "provider and libc", "IB over this"
    );
    for (index, row) in rows.iter().enumerate() {
        let cost = |table: usize| -> Result<[f64; 2]> {
            let instructions = counts.of(2 * index + table, &libraries[table])?;
            Ok(instructions.map(|instructions| instructions as f64 / REPEATS as f64))
        };
        let (braid, stock) = (cost(0)?, cost(1)?);
        for (table, [own, others]) in [("braid", braid), ("nccl:ib", stock)] {
            let (total, ratio) = (own + others, (stock[0] + stock[1]) / (own + others));
            println!("{row:12}{table:10}{total:8.0}{own:14.0}{others:20.0}{ratio:14.2}");
        }
    }
    println!("\nFor callgrind_annotate, these lines are part.1, part.2, ... in {}", counts.folder.display());
    Ok(())
}

/// Runs under callgrind in the guest, and ends a part for each row and table.
pub fn inside(rows: &[&str]) -> Result<()> {
    let rail = network::rails(1)?.remove(0);
    let [braid, nccl] = libraries()?;
    let contexts = [Net::load(braid)?.init()?, Net::builtin(nccl, Builtin::Ib)?.init()?];
    for &row in rows {
        for context in &contexts {
            match row {
                "message" => messages(context, &rail)?,
                "idle-test" => idle_test(context, &rail)?,
                _ => idle_isend(context, &rail)?,
            }
            callgrind::end_part();
        }
    }
    Ok(())
}

/// Waits until no packet has crossed for a while.
pub fn settle(rail: &network::Rail) -> Result<()> {
    let mut last = None;
    loop {
        let now = Some(rail.wire.ends[0].counters()?);
        if std::mem::replace(&mut last, now) == now {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn call<T>(counted: bool, mut call: impl FnMut() -> T) -> T {
    if counted { count(call) } else { call() }
}

/// One end's progress through a batch of [`IN_FLIGHT`] messages.
#[derive(Default)]
struct Batch {
    posted: usize,
    in_flight: VecDeque<Request>,
    /// Calls that were refused, or found nothing done.
    in_vain: usize,
}

impl Batch {
    fn post(
        &mut self,
        counted: bool,
        mut post: impl FnMut(usize) -> braid_host::Result<Option<Request>>,
    ) -> Result<()> {
        while self.posted < IN_FLIGHT {
            let Some(request) = call(counted, || post(self.posted * SIZE))? else {
                self.in_vain += 1;
                break;
            };
            self.in_flight.push_back(request);
            self.posted += 1;
        }
        Ok(())
    }

    fn test<End>(&mut self, counted: bool, comm: &mut Comm<End>) -> Result<()> {
        while let Some(request) = self.in_flight.front_mut() {
            if call(counted, || comm.test(request))?.is_none() {
                self.in_vain += 1;
                break;
            }
            self.in_flight.pop_front();
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.posted == IN_FLIGHT && self.in_flight.is_empty()
    }
}

fn messages(context: &Context, rail: &network::Rail) -> Result<()> {
    let (mut send, mut recv) = context.pair(0, 1)?;
    let (source, target) = (Buffer::host(IN_FLIGHT * SIZE)?, Buffer::host(IN_FLIGHT * SIZE)?);
    let (from, to) = (send.register(&source)?, recv.register(&target)?);
    let (packets_before, mut in_vain) = (rail.devices[1].received_packets()?, 0);
    for first in (0..WARM_UP + REPEATS).step_by(IN_FLIGHT) {
        let counted = first >= WARM_UP;
        source.fill(0, source.len(), first as u64);
        let (mut sends, mut receives) = (Batch::default(), Batch::default());
        // One pass is enough, unless the table leaves part of a step to a later call.
        while !(sends.is_done() && receives.is_done()) {
            ensure!(sends.in_vain + receives.in_vain < 1000, "{} makes no progress", context.net().name());
            receives.post(counted, |offset| recv.irecv(&[(to.slice(offset, SIZE), 0)]))?;
            settle(rail)?;
            sends.post(counted, |offset| send.isend(from.slice(offset, SIZE), 0))?;
            settle(rail)?;
            // A table may hold sends back until one is tested, to ring one doorbell for them.
            sends.test(counted, &mut send)?;
            settle(rail)?;
            receives.test(counted, &mut recv)?;
        }
        target.check(0, target.len(), first as u64)?;
        in_vain += if counted { sends.in_vain + receives.in_vain } else { 0 };
    }
    let (name, packets) = (context.net().name(), rail.devices[1].received_packets()? - packets_before);
    ensure!(packets >= REPEATS as u64, "{name} sent {REPEATS} messages in {packets} RDMA packets");
    if in_vain > 0 {
        println!("The {REPEATS} messages of {name} include {in_vain} calls that had to be made again.\n");
    }
    Ok(())
}

/// `test` on a receive that nothing is sent to.
fn idle_test(context: &Context, rail: &network::Rail) -> Result<()> {
    let (_send, mut recv) = context.pair(0, 1)?;
    let region = recv.register(&Buffer::host(SIZE)?)?;
    let mut request = recv.post(&[(region.all(), 0)])?;
    idle(rail, || Ok(recv.test(&mut request)?.is_none()))
}

/// `isend` with no receive posted.
fn idle_isend(context: &Context, rail: &network::Rail) -> Result<()> {
    let (mut send, _recv) = context.pair(0, 1)?;
    let region = send.register(&Buffer::host(SIZE)?)?;
    // A table may queue some sends before it refuses.
    while send.isend(region.all(), 0)?.is_some() {}
    idle(rail, || Ok(send.isend(region.all(), 0)?.is_none()))
}

fn idle(rail: &network::Rail, mut is_idle: impl FnMut() -> braid_host::Result<bool>) -> Result<()> {
    for repeat in 0..WARM_UP + REPEATS {
        if repeat < WARM_UP {
            settle(rail)?;
        }
        ensure!(call(repeat >= WARM_UP, &mut is_idle)?, "a call that should be idle was not");
    }
    Ok(())
}
