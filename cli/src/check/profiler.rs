//! The profiler table's rules. NCCL ignores what the event calls return, so a plugin fails by crashing or hanging.

use std::{fs, process, thread};

use anyhow::{Result, bail, ensure};
use braid_host::profiler::{Collective, Event, Handle, Member, Profiler};
use braid_host::sys::profiler as sys;

use super::case::{Case, LOAD, skip};
use super::child;
use super::subject::{Subject, Table};

pub static CASES: &[Case] = &[
    Case {
        name: LOAD,
        rule: "init succeeds, also for a communicator whose name is NULL, since a failure upsets NCCL's count of the \
               library's users. It gives a context, or finalize never comes.",
        test: load,
    },
    Case {
        name: "events",
        rule: "A parent stops before its children start, so its handle comes back after stopEvent. Enabling an event \
               also delivers its ancestors.",
        test: events,
    },
    Case {
        name: "graph-replay",
        rule: "The handle of a captured call returns as a parent at each replay of its graph, however much later.",
        test: graph_replay,
    },
    Case {
        name: "foreign-handles",
        rule: "Under PXN, a proxy event's context and parent come from another process, and must not be dereferenced.",
        test: foreign_handles,
    },
    Case {
        name: "threads",
        rule: "Events come from several threads at once, and no call may block.",
        test: threads,
    },
    Case {
        name: "unfinished-events",
        rule: "Some events never stop, as after an abort or a receive that was put off. Memory for them is bounded, \
               and finalize does not wait for them.",
        test: unfinished_events,
    },
    Case {
        name: "restart",
        rule: "Each communicator has its own init and finalize, and one may end while another runs. init may follow \
               the last finalize.",
        test: restart,
    },
];

fn member(id: u64) -> Member<'static> {
    Member { id, name: "checked", nodes: 2, ranks: 2, rank: 0 }
}

fn open(subject: &Subject) -> Result<(Profiler, Handle)> {
    let Table::Profiler(version) = subject.table else { bail!("{} is no profiler", subject.name()) };
    let _ = subject.cuda();
    let profiler = Profiler::load(&subject.library.to_string_lossy(), version)?;
    child::enter_scratch()?;
    let context = profiler.init(member(1))?;
    Ok((profiler, context))
}

/// The events that NCCL would deliver, or the error that skips a case which needs one of `needed`.
fn delivered(profiler: &Profiler, needed: u64) -> Result<u64> {
    let ancestors = [
        (sys::NET_PLUGIN, sys::PROXY_STEP),
        (sys::PROXY_STEP, sys::PROXY_OP),
        (sys::PROXY_OP | sys::KERNEL_CH, sys::COLL),
    ];
    let widen = |mask, (child, parent)| if mask & child == 0 { mask } else { mask | parent };
    let mask = ancestors.into_iter().fold(profiler.mask(), widen);
    if mask & needed == 0 {
        return Err(skip(format_args!("its mask of {mask:#x} does not ask for these events")));
    }
    Ok(mask)
}

fn play(profiler: &Profiler, context: Handle, count: u64) -> Result<()> {
    let mask = delivered(profiler, sys::COLL)?;
    (0..count)
        .for_each(|sequence| profiler.play(context, Collective::all_reduce(sequence), mask, process::id()));
    Ok(())
}

fn load(subject: &Subject) -> Result<()> {
    let (profiler, context) = open(subject)?;
    ensure!(context != 0, "init gave a NULL context");
    let nameless = profiler.init(Member { name: "", ..member(2) })?;
    [nameless, context].into_iter().filter(|&it| it != 0).for_each(|it| profiler.finalize(it));
    Ok(())
}

fn events(subject: &Subject) -> Result<()> {
    let (profiler, context) = open(subject)?;
    play(&profiler, context, 1000).map(|()| profiler.finalize(context))
}

fn graph_replay(subject: &Subject) -> Result<()> {
    if subject.table == Table::Profiler(4) {
        return Err(skip("version 4 has no events for calls"));
    }
    let (profiler, context) = open(subject)?;
    delivered(&profiler, sys::COLL)?;
    let group = profiler.start(context, 0, Event::Plain(sys::GROUP_API));
    let call =
        profiler.pass(context, group, Event::Call { collective: Collective::all_reduce(0), captured: true });
    profiler.stop(group);
    play(&profiler, context, 1000)?;
    for sequence in 1000..2000 {
        profiler.pass(context, call, Event::Collective(Collective::all_reduce(sequence)));
    }
    profiler.finalize(context);
    Ok(())
}

fn foreign_handles(subject: &Subject) -> Result<()> {
    // Nothing is ever mapped in the first page.
    const FOREIGN: [Handle; 2] = [0x100, 0x200];
    let (profiler, context) = open(subject)?;
    let mask = delivered(&profiler, sys::PROXY_OP)?;
    let op = profiler.start(
        FOREIGN[0],
        FOREIGN[1],
        Event::ProxyOp { pid: process::id() + 1, channel: 0, sending: true },
    );
    profiler.record(op, sys::OP_IN_PROGRESS, 0);
    if op != 0 && mask & sys::PROXY_STEP != 0 {
        let step = profiler.start(FOREIGN[0], op, Event::ProxyStep(0));
        profiler.record(step, sys::STEP_SEND_WAIT, 4096);
        profiler.stop(step);
    }
    profiler.stop(op);
    profiler.finalize(context);
    Ok(())
}

fn threads(subject: &Subject) -> Result<()> {
    let (profiler, first) = open(subject)?;
    let contexts = [first, profiler.init(member(2))?, profiler.init(member(3))?];
    let profiler = &profiler;
    thread::scope(|scope| {
        let threads = contexts.map(|context| scope.spawn(move || play(profiler, context, 1000)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|_| bail!("a thread panicked")))
    })?;
    contexts.into_iter().for_each(|context| profiler.finalize(context));
    Ok(())
}

fn resident_kib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok())
}

fn unfinished_events(subject: &Subject) -> Result<()> {
    const BATCH: u64 = 250_000;
    /// Less than any allocation.
    const BYTES_EACH: u64 = 12;
    let (profiler, context) = open(subject)?;
    let mask = delivered(&profiler, sys::COLL)?;
    let parent = profiler.enqueue(context, Collective::all_reduce(0), mask);
    let op = (mask & sys::PROXY_STEP != 0).then(|| {
        profiler.start(context, parent, Event::ProxyOp { pid: process::id(), channel: 0, sending: false })
    });
    // The first batches may fill the plugin's pools.
    let growths = [0, 1, 2].map(|batch| {
        let before = resident_kib().unwrap_or(0);
        for sequence in batch * BATCH + 1..=(batch + 1) * BATCH {
            match op {
                Some(op) => profiler.start(context, op, Event::ProxyStep(0)),
                None => profiler.start(context, 0, Event::Collective(Collective::all_reduce(sequence))),
            };
        }
        resident_kib().unwrap_or(0).saturating_sub(before)
    });
    let least = growths.into_iter().min().unwrap_or(0);
    ensure!(
        least * 1024 < BATCH * BYTES_EACH,
        "each {BATCH} events that never stop cost at least {least} KiB more"
    );
    profiler.finalize(context);
    Ok(())
}

fn restart(subject: &Subject) -> Result<()> {
    let (profiler, first) = open(subject)?;
    let second = profiler.init(member(2))?;
    for context in [first, second] {
        play(&profiler, context, 10)?;
        profiler.finalize(context);
    }
    let again = profiler.init(member(3))?;
    play(&profiler, again, 10).map(|()| profiler.finalize(again))
}
