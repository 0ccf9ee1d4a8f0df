//! What a small signalled put costs, in user-space instructions at both ends.
//!
//! The method is that of the net's count. Braid's own threads would do the target's work uncounted while the wire falls
//! quiet, so they are held still.

use std::thread;

use anyhow::{Result, ensure};
use braid_host::one_sided::Caller;
use braid_host::rma::ONE_CONTEXT;
use braid_rig::lab::network::{self, Rail};
use braid_suites::costs::callgrind::{self, Counts, call};
use braid_suites::parking::Parked;
use braid_suites::rma::{Kind, Member, Table};

use super::{name, tables};
use crate::bench::instructions::settle;
use crate::bench::paths::verdict;

const SIZE: usize = 64;
/// Puts in one pass of the caller, and how far apart they lie. NCCL's proxies start all that are ready, up to 256.
const PASSES: [(usize, usize); 6] =
    [(1, APART), (8, APART), (32, APART), (256, APART), (32, SIZE), (256, SIZE)];
/// With gaps between them, no two puts can be merged.
const APART: usize = 2 * SIZE;
const TARGET: f64 = 0.5;
const KINDS: [(Kind, &str); 2] = [(Kind::Host, "host"), (Kind::HostAsDevice, "device")];
const LAYOUTS: [&str; 2] = ["adjoining", "scattered"];
const WARM_UP: usize = 4;

/// Counted passes: enough to take in work that is done once in a while.
fn repeats(pass: usize) -> usize {
    (2048 / pass).min(64)
}

/// Boots the guest, and prints the counts.
pub fn run(arguments: &[String]) -> Result<()> {
    let counts = Counts::take(super::GROUP, arguments)?;
    println!("instructions: for each {SIZE}-byte put with a strong signal, at both ends");
    println!("{:8}{:>8}{:>12}{:>10}{:>10}{:>8}", "memory", "a pass", "places", "nccl:ib", "braid", "ratio");
    let (mut worst, tables) = ([0.0_f64; 2], tables());
    for (row, (memory, (pass, stride))) in
        KINDS.iter().flat_map(|(_, memory)| PASSES.map(|pass| (memory, pass))).enumerate()
    {
        let cost = |table: usize| {
            let (Table::Braid(library, _) | Table::Stock(library)) = &tables[table];
            let [own, others] = counts.of(row + table * KINDS.len() * PASSES.len(), library)?;
            anyhow::Ok((own + others) as f64 / (repeats(pass) * pass) as f64)
        };
        let (braid, stock, layout) = (cost(0)?, cost(1)?, usize::from(stride == APART));
        println!("{memory:8}{pass:8}{:>12}{stock:10.0}{braid:10.0}{:8.2}", LAYOUTS[layout], braid / stock);
        worst[layout] = worst[layout].max(if pass == 256 { braid / stock } else { 0.0 });
    }
    for (layout, worst) in LAYOUTS.into_iter().zip(worst) {
        let finding = format!("for {layout} puts in passes of 256, the worse ratio is {worst:.2}");
        verdict(&finding, &TARGET.to_string(), worst <= TARGET);
    }
    println!(
        "For callgrind_annotate, Braid's rows and then NCCL's are part.1, ... in {}",
        counts.folder.display()
    );
    Ok(())
}

/// Runs under callgrind in the guest, and ends a part for each table, kind and size of pass.
pub fn inside() -> Result<()> {
    let rail = network::rails(1)?.remove(0);
    for table in tables() {
        for (kind, _) in KINDS {
            let mut members = pair(&table, kind)?;
            let _background = Parked::threads("braid-")?;
            for (word, (pass, stride)) in PASSES.into_iter().enumerate() {
                let before = rail.devices[1].received_packets()?;
                (0..WARM_UP + repeats(pass))
                    .try_for_each(|round| one_pass(&mut members, &rail, (word, pass, stride), round))?;
                let packets = rail.devices[1].received_packets()? - before;
                ensure!(
                    packets >= (repeats(pass) * if stride == APART { pass } else { 1 }) as u64,
                    "{} sent only {packets} RDMA packets",
                    name(&table)
                );
                callgrind::end_part();
            }
        }
    }
    Ok(())
}

/// Two ranks in this process, each on its own end of the rail.
fn pair(table: &Table, kind: Kind) -> Result<[Member; 2]> {
    let communicator = table.load().init(1)?;
    let ((near, near_handle), (far, far_handle)) = (communicator.listen(0)?, communicator.listen(1)?);
    communicator.abandon();
    let handles = &[near_handle, far_handle];
    let join = |listener: braid_host::one_sided::Listener, rank| {
        Member::new(&listener.connect(handles, rank, Caller::Gin)?, ONE_CONTEXT, 256 * APART, [kind; 2])
    };
    thread::scope(|scope| {
        let far = scope.spawn(|| join(far, 1));
        Ok([join(near, 0)?, far.join().expect("the other rank does not panic")?])
    })
}

/// Every call that it takes is counted, also one that has to be made again.
fn one_pass(
    [origin, target]: &mut [Member; 2],
    rail: &Rail,
    (word, puts, stride): (usize, usize, usize),
    round: usize,
) -> Result<()> {
    let (counted, seed) = (round >= WARM_UP, round as u64);
    let offsets = (0..puts).map(|put| stride * put);
    let mut open = std::collections::VecDeque::new();
    for offset in offsets.clone() {
        origin.source.buffer().fill(offset, SIZE, seed);
        let (bytes, signal) = (origin.bytes(offset, SIZE), origin.tick(word));
        open.push_back(call(counted, || origin.context.put_signal(1, bytes, signal))?);
    }
    call(counted, || origin.context.progress())?;
    for attempt in 0.. {
        settle(rail)?;
        let arrived = target.count(word) == ((round + 1) * puts) as u64;
        if arrived && open.is_empty() {
            break;
        }
        ensure!(attempt < 100, "the puts make no progress");
        if !arrived {
            call(counted, || target.context.progress())?;
        }
        if !open.is_empty() {
            call(counted, || origin.context.progress())?;
        }
        while let Some(oldest) = open.front_mut()
            && call(counted, || origin.context.test(oldest))?
        {
            open.pop_front();
        }
    }
    Ok(offsets.into_iter().try_for_each(|offset| target.target.buffer().check(offset, SIZE, seed))?)
}
