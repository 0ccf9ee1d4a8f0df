//! When the plugin calls CUDA, and how, on the double that enforces the driver's rules.

use braid_host::one_sided::Caller;
use braid_host::rma::{ONE_CONTEXT, Transfer};
use braid_host::wait;
use braid_rig::cuda::Double;
use braid_suites::Channel;
use braid_suites::rma::{COPY_ENGINES, Kind, Member, RDMA, Rank, TCP};

use crate::operations::{PAYLOAD, SIZES, exercise_in};
use crate::rig::{Rig, assert_refused, hosts};

fn with_cuda(rig: Rig) -> Rig {
    braid_rig::nccl::doubles().unwrap();
    rig.env("SIM_FORBID_SYNC", "2")
}

fn one_host(rig: Rig) -> Rig {
    with_cuda(rig).env("NCCL_HOSTID", "node")
}

fn join(parent: &mut Channel) -> (Rank<'_>, Double) {
    let double = Double::load().unwrap();
    (Rank::join(parent), double)
}

fn host_api_member(rank: &mut Rank, len: usize) -> Member {
    Member::new(&rank.connect(0, Caller::HostApi).unwrap(), ONE_CONTEXT, len, [Kind::Cuda; 2]).unwrap()
}

/// Every operation, while another thread captures a graph. Gives the bytes that CUDA copied.
fn during_capture(caller: Caller, kinds: [Kind; 2], parent: &mut Channel) -> usize {
    let (mut rank, double) = join(parent);
    let work = || {
        let team = rank.connect(0, caller).unwrap();
        exercise_in(&team, &mut rank, ONE_CONTEXT, kinds, &SIZES);
    };
    double.during_capture(work).unwrap();
    assert_eq!([double.count("violations"), double.count("device_syncs")], [0, 0]);
    double.count("copied_bytes")
}

#[test]
fn over_tcp_device_memory_is_reached_by_copies_with_one_warning() {
    let rig = with_cuda(Rig::tcp(2));
    let logs = rig
        .run((), |(), parent| assert!(during_capture(Caller::Gin, [Kind::Cuda; 2], parent) >= 2 * PAYLOAD));
    assert!(logs.carried(0, TCP) >= PAYLOAD as u64);
    assert_eq!(logs.lines_with(0, "CUDA copies").count(), 1, "{:#?}", logs.warnings());
}

#[test]
fn the_host_api_puts_to_its_own_host_by_copy_engine() {
    for rig in [Rig::tcp(3), Rig::fake(hosts(3, 1))] {
        let logs = one_host(rig).run((), |(), parent| {
            assert!(during_capture(Caller::HostApi, [Kind::Cuda; 2], parent) >= PAYLOAD)
        });
        assert!((0..3).all(|rank| logs.carried(rank, COPY_ENGINES) >= PAYLOAD as u64));
    }
}

#[test]
fn gin_never_gets_a_copy_engine_and_neither_does_another_host() {
    for (rig, caller) in [
        (one_host(Rig::fake(hosts(2, 1))), Caller::Gin),
        (with_cuda(Rig::fake(hosts(2, 1))), Caller::HostApi),
    ] {
        let logs = rig.run(caller, |caller, parent| {
            let copied = during_capture(caller, [Kind::Cuda; 2], parent);
            assert!(caller == Caller::HostApi || copied == 0);
        });
        assert!(logs.carried(0, RDMA) >= PAYLOAD as u64 && logs.warnings().is_empty(), "{logs:#?}");
    }
}

#[test]
fn host_numa_windows_that_the_cpu_may_not_touch_work_by_every_transport() {
    let fake = || Rig::fake(hosts(2, 1));
    for (rig, transport) in
        [(with_cuda(fake()), RDMA), (with_cuda(Rig::tcp(2)), TCP), (one_host(fake()), COPY_ENGINES)]
    {
        let logs = rig.run((), |(), parent| _ = during_capture(Caller::HostApi, [Kind::HostNuma; 2], parent));
        assert!(logs.carried(0, transport) >= PAYLOAD as u64, "{transport}");
    }
}

#[test]
fn plain_host_windows_use_the_network_on_one_host_and_that_is_said_once() {
    let logs = one_host(Rig::fake(hosts(2, 1)))
        .run((), |(), parent| assert_eq!(during_capture(Caller::HostApi, [Kind::Host; 2], parent), 0));
    assert!(logs.carried(0, RDMA) >= PAYLOAD as u64);
    assert_eq!(logs.lines_with(0, "use the network").count(), 1, "{:#?}", logs.warnings());
}

#[test]
fn the_puts_of_a_pass_share_a_batch_unless_they_overlap() {
    const PUTS: usize = 24;
    one_host(Rig::fake(hosts(2, 1))).run((), |(), parent| {
        let (mut rank, double) = join(parent);
        let mut member = host_api_member(&mut rank, PUTS * 128);
        (0..PUTS).for_each(|put| member.source.buffer().fill(128 * put, 64, put as u64));
        let mut pass = |word: usize, target_step: usize| {
            let before = ["batches", "batched_copies", "single_copies"].map(|name| double.count(name));
            let put = |put: usize| {
                let bytes =
                    Transfer { to: member.target.at(target_step * put), ..member.bytes(128 * put, 64) };
                member.context.put_signal(rank.next(), bytes, member.tick(word)).unwrap()
            };
            let requests = Vec::from_iter((0..PUTS).map(put));
            member.complete(requests);
            member.await_signal(word, PUTS as u64);
            member.target.buffer().check(target_step * (PUTS - 1), 64, PUTS as u64 - 1).unwrap();
            rank.meet();
            [
                double.count("batches") - before[0],
                double.count("batched_copies") - before[1],
                double.count("single_copies") - before[2],
            ]
        };
        // The keeper cuts a pass short if this thread loses the CPU in it.
        let passes = Vec::from_iter((0..20).map(|word| pass(word, 128)));
        assert!(passes.contains(&[1, PUTS, 0]), "{passes:?}");
        pass(20, 0);
        assert_eq!(double.count("violations"), 0);
    });
}

#[test]
fn blocked_copies_end_in_an_error_and_closing_does_not_wait_for_them() {
    let rigs = [one_host(Rig::fake(hosts(2, 1))), with_cuda(Rig::tcp(2))]
        .map(|rig| rig.env("BRAID_GIVE_UP_MS", "700"));
    let case = |rig: &Rig, calls: bool| {
        rig.run(calls, |calls, parent| {
            let (mut rank, double) = join(parent);
            let mut member = host_api_member(&mut rank, 4096);
            rank.meet();
            if rank.index == 1 {
                double.block(calls, !calls);
                let mut request =
                    member.context.put_signal(0, member.bytes(0, 4096), member.tick(0)).unwrap();
                let outcome = wait("the put", || Ok(member.context.test(&mut request)?.then_some(())));
                assert_refused(outcome, &["CUDA", "BRAID_GIVE_UP_MS"]);
                assert!(member.context.has_failed().unwrap());
            }
            rank.meet();
            assert_eq!(member.count(0), 0, "a signal came without its data");
        });
    };
    rigs.iter().for_each(|rig| [true, false].into_iter().for_each(|calls| case(rig, calls)));
}
