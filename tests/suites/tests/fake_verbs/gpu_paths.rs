//! How device memory is reached once a link has left its own NIC, also under stock NCCL on the CUDA double.

use std::thread;

use braid_fake_verbs::{Call, Fabric, Report};
use braid_rig::nccl::{self, Outcome};

use crate::endings::GIVE_UP;
use crate::job::{Job, assert_names, changed};
use crate::rank::{Kind, Order, Table};
use crate::run::{AUTO, RAILS, RETRY_EXCEEDED, Refuge, Run, flushing, until};
use crate::stream::Load;

#[test]
fn a_standby_registers_old_and_new_memory_by_the_route_that_it_came() {
    for kind in [Kind::PeerMemory, Kind::DmaBuf] {
        let dma_buf = kind == Kind::DmaBuf;
        let hosts = changed(flushing(2), |host| {
            (host.peer_memory, host.dma_buf) = (host.peer_memory.filter(|_| !dma_buf), dma_buf);
        });
        let mut run = Refuge::Standby.start(hosts, Load::mixed(kind));
        let on_standbys = |run: &Run| {
            ["a/mlx5_1", "b/mlx5_1"].map(|standby| {
                let regions = run.fabric.report(standby).regions.into_iter().filter(|it| it.device_memory);
                regions.map(|it| (it.alive, it.dma_buf)).collect::<Vec<_>>()
            })
        };
        run.fabric.device_fatal(RAILS[0]);
        run.settles_on(&RAILS[1..2]);
        assert_eq!(on_standbys(&run), [[(true, dma_buf)]; 2]);
        run.drain();
        run.start();
        run.settles_on(&RAILS[1..2]);
        assert_eq!(on_standbys(&run), [[(false, dma_buf), (true, dma_buf)]; 2]);
        assert!(run.fabric.report(RAILS[1]).requests.reads > 0);
        run.finish_without_tcp();
    }
}

#[test]
fn a_standby_registers_in_strict_order_and_is_dropped_if_it_cannot_reach_the_memory() {
    const LOCAL_PROTECTION: u32 = 4;
    let mut run = Run::new(Job::new(flushing(3), &[]), &[0], Load::mixed(Kind::PeerMemory));
    run.fabric.cut(RAILS[2]);
    run.fabric.set_up(RAILS[0], false);
    run.settles_on(&RAILS[1..2]);
    let relaxed =
        |rail| run.fabric.report(rail).regions.iter().any(|it| it.device_memory && it.relaxed_ordering);
    assert_eq!([RAILS[0], RAILS[1]].map(relaxed), [true, false]);
    run.fabric.restore(RAILS[2]);
    run.fabric.fail_completion("a/mlx5_1", LOCAL_PROTECTION, 0);
    run.settles_on(&RAILS[2..]);
    assert_names(&run.a.logs("lost path mlx5_1"), &["status 4"]);
    run.finish();
}

#[test]
fn a_standby_that_refuses_new_memory_does_not_fail_its_registration() {
    let mut run = Refuge::Standby.start(flushing(2), Load::mixed(Kind::PeerMemory));
    run.fabric.set_up(RAILS[0], false);
    run.settles_on(&RAILS[1..2]);
    run.fabric.set_up(RAILS[0], true);
    run.settles_on(&RAILS[..1]);
    run.drain();
    run.fabric.fail(RAILS[1], Call::RegMr, libc::EFAULT, u32::MAX);
    run.start();
    run.settles_on(&RAILS[..1]);
    run.finish_without_tcp();
}

#[test]
fn what_one_standby_brought_is_flushed_after_another_has_taken_over() {
    let load = Load::of(&[200_000], Kind::PeerMemory);
    let mut run = Run::new(Job::new(flushing(3), &[]), &[0], load);
    run.fabric.cut(RAILS[2]);
    run.fabric.set_up(RAILS[0], false);
    run.settles_on(&RAILS[1..2]);
    run.drain();
    run.b.obey(Order::Idle(true));
    run.start();
    until(|| (run.a.ask(Order::Progress) == Ok([8])).then_some(()).ok_or("sends are not done".into()));
    run.fabric.cut(RAILS[1]);
    run.fabric.restore(RAILS[2]);
    run.b.logs("on over mlx5_2");
    run.b.obey(Order::Idle(false));
    run.settles_on(&RAILS[2..]);
    run.finish();
}

#[test]
fn a_write_that_a_fence_cut_off_from_its_mark_is_flushed_before_its_buffer_is_reused() {
    // Under adaptive routing the data and its mark are two requests, and the second is made to fail.
    let mut job = Job::new(flushing(2), &[("NCCL_IB_ADAPTIVE_ROUTING", "1")]);
    job.link(0, 0);
    job.fabric.fail("a/mlx5_0", Call::CreateQp, libc::EIO, u32::MAX);
    job.fabric.fail_completion("a/mlx5_0", RETRY_EXCEEDED, 1);
    let mut run = Run::linked(job, Load::of(&[60_000], Kind::PeerMemory));
    run.start();
    run.settles_on(&RAILS[1..2]);
    assert_eq!(run.fabric.report(RAILS[0]).unflushed_writes, 0);
    run.finish();
}

#[test]
fn a_cuda_call_that_blocks_ends_in_an_error() {
    for (index, host) in ["a", "b"].into_iter().enumerate() {
        let fabric = Fabric::new(flushing(1));
        let (_, fakes) = fabric.env(host).into_iter().find(|(name, _)| name == "LD_LIBRARY_PATH").unwrap();
        let libraries = format!("{}:{fakes}", nccl::doubles().unwrap().display());
        let stalled =
            [AUTO, GIVE_UP, ("LD_LIBRARY_PATH", &libraries), ("SIM_STALL", "cuPointerGetAttribute")];
        let [a, b] =
            ["a", "b"].map(|it| Table::Braid.start(&fabric, it, if it == host { &stalled } else { &[AUTO] }));
        let mut run = Run::new(Job { a, b, fabric }, &[0], Load::mixed(Kind::PeerMemory));
        run.settles_on(&RAILS[..1]);
        run.fabric.set_up(host, false);
        let Job { a, b, .. } = &mut *run;
        let mut ranks = [a, b];
        for rank in &mut ranks {
            assert_names(&rank.fails(), &["a CUDA copy did not end", "BRAID_GIVE_UP_MS"]);
        }
        ranks[index].logs("so CUDA copies do");
        ranks.into_iter().for_each(|rank| rank.finishes_promptly());
    }
}

/// Runs stock NCCL's all-reduces, which check every float, on GPUs that it flushes for. `faults` runs beside them.
#[track_caller]
fn all_reduce_under(fabric: &Fabric, iterations: u32, faults: impl FnOnce()) -> Outcome {
    let job = nccl::Job::on_braid(2, 1).steps("init loop-allreduce destroy");
    let job = job.envs([("NCCL_NET_GDR_LEVEL", "SYS"), ("SIM_CC", "80"), ("SIM_LATE_MS", "10")]);
    let job = job.env("SIM_ITERS", iterations.to_string());
    let job = job.node_envs(0, &fabric.env("a")).node_envs(1, &fabric.env("b"));
    job.command().unwrap();
    let running = thread::spawn(move || job.run());
    let faults = std::panic::catch_unwind(std::panic::AssertUnwindSafe(faults));
    let outcome = running.join().unwrap().unwrap();
    assert!(faults.is_ok(), "{outcome}");
    fabric.assert_no_violations();
    outcome.assert_all_logged("/GDRDMA");
    outcome
}

/// Waits until a count of the fake's has grown by several all-reduces' worth.
#[track_caller]
fn grows(fabric: &Fabric, place: &str, count: impl Fn(Report) -> u64) {
    let start = count(fabric.report(place));
    until(|| {
        (count(fabric.report(place)) >= start + (1 << 20)).then_some(()).ok_or(format!("{place} is idle"))
    });
}

#[test]
fn stock_nccl_all_reduces_while_rails_are_cut_and_restored() {
    let fabric = Fabric::new(flushing(2));
    let carries = |place| grows(&fabric, place, |report| report.bytes_received);
    let ferried =
        |report: Report| report.queue_pairs.iter().filter(|it| it.loopback).map(|it| it.bytes_posted).sum();
    let outcome = all_reduce_under(&fabric, 400, || {
        carries("b");
        fabric.set_up(RAILS[0], false);
        carries(RAILS[1]);
        fabric.cut(RAILS[1]);
        grows(&fabric, "b", ferried);
        fabric.set_up(RAILS[0], true);
        carries(RAILS[0]);
        fabric.restore(RAILS[1]);
        fabric.cut(RAILS[0]);
        carries(RAILS[1]);
        fabric.restore(RAILS[0]);
        carries(RAILS[0]);
    });
    outcome.assert_all_logged("on over TCP").assert_all_logged(" back, after ");
    assert_eq!(outcome.assert_none_logged("CUDA copies").cuda_counts("single_copies"), [0, 0]);
}

#[test]
fn stock_nccl_all_reduces_by_cuda_copies_once_no_nic_is_left() {
    // The fake cannot see CUDA's read, which would flush.
    let fabric = Fabric::new(changed(flushing(1), |host| host.needs_flush = false));
    let outcome = all_reduce_under(&fabric, 100, || {
        grows(&fabric, "b", |report| report.bytes_received);
        fabric.device_fatal("*");
    });
    outcome
        .assert_all_logged("on over TCP")
        .assert_all_logged("no NIC can reach GPU memory, so CUDA copies do");
    assert!(outcome.cuda_counts("single_copies").iter().all(|&copies| copies > 0));
}
