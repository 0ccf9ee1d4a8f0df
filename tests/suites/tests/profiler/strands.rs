//! What the net, RMA and GIN plugins record of their strands.

use std::collections::BTreeMap;

use braid_fake_verbs::{Device, Fabric, Host};
use braid_record::{Change, Plugin, SpanKind, Strand, StrandSample, StrandState, Transport};
use braid_rig::nccl::Job;
use braid_suites::all;
use braid_suites::gin::Route;
use braid_suites::records::Log;

use crate::profiled;

/// Each strand to another process, with its latest sample.
fn strands(log: &Log) -> Vec<(&Strand, StrandSample)> {
    let samples: BTreeMap<_, _> = all!(log, StrandSample).map(|it| (it.strand, *it)).collect();
    let outward = all!(log, Strand).filter(|it| it.peer_process != log.source.process);
    outward.filter_map(|it| Some((it, *samples.get(&it.key)?))).collect()
}

fn bytes(log: &Log, sending: bool) -> u64 {
    strands(log).iter().filter(|it| it.0.sending == sending).map(|it| it.1.bytes).sum()
}

/// The two series of a plugin name each other, and agree on at least so many bytes each way.
#[track_caller]
fn assert_pair(logs: &[Log], least: u64) {
    assert_eq!(logs.len(), 2);
    for (ours, theirs) in [(&logs[0], &logs[1]), (&logs[1], &logs[0])] {
        let (sent, received, peer) = (bytes(ours, true), bytes(theirs, false), &theirs.source);
        assert!(sent >= least && sent.abs_diff(received) < least / 100, "{sent} sent, {received} received");
        for (strand, last) in strands(ours) {
            assert_eq!(
                (&strand.peer_host, strand.peer_pid, strand.peer_process),
                (&peer.host, peer.pid, peer.process)
            );
            assert_eq!(last.state, StrandState::Closed);
        }
        assert_eq!(
            (&ours.flaws[..], ours.losses(), all!(ours, End).count()),
            (&[][..], Default::default(), 1)
        );
    }
}

/// Two nodes with two rails, on fake verbs.
fn on_rails(job: Job) -> (Fabric, Job) {
    let host = |node| {
        Host::new(
            &format!("h{node}"),
            [0, 1].map(|it| Device::roce(&format!("mlx5_{it}"), &format!("10.0.{it}.1{node}"))),
        )
    };
    let fabric = Fabric::new([0, 1].map(host));
    let job = job.env("BRAID_TRANSPORT", "rdma").env("NCCL_NET_FORCE_MERGE", "mlx5_0,mlx5_1");
    let job = (0..2).fold(job, |job, node| job.node_envs(node, &fabric.env(&format!("h{node}"))));
    (fabric, job)
}

#[test]
fn the_net_plugin_writes_beside_the_profiler_and_nothing_without_it() {
    let job = Job::on_braid(2, 1).env("BRAID_TRANSPORT", "tcp").steps("init sendrecv destroy");
    let directory = tempfile::tempdir().unwrap();
    let run = |job: &Job| {
        let output = job.command().unwrap().current_dir(&directory).output().unwrap();
        job.outcome(output.status.success(), &String::from_utf8_lossy(&output.stdout)).passed().unwrap();
    };
    run(&job);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);

    run(&job.env("NCCL_PROFILER_PLUGIN", "braid"));
    let jobs: Vec<_> = directory.path().join("braid-records").read_dir().unwrap().flatten().collect();
    assert_eq!(jobs.len(), 1);
    let [nets, profilers] = [Plugin::Net, Plugin::Profiler].map(|plugin| Log::read(jobs[0].path(), plugin));
    assert_pair(&nets, 12 << 20);
    assert!(
        all!(nets[0], Strand)
            .all(|it| (it.transport, &*it.nic, &*it.peer_nic) == (Transport::Tcp, "lo", "lo"))
    );
    assert_eq!(
        (&nets[1].source.host, nets[1].source.process),
        (&profilers[1].source.host, profilers[1].source.process)
    );
}

#[test]
fn a_slow_rail_a_failover_a_stall_and_a_return_are_all_recorded_while_the_job_runs() {
    let job = Job::on_braid(2, 1)
        .steps("init loop-allreduce")
        .env("SIM_ITERS", "1000000")
        .env("BRAID_LEVEL", "steps");
    let (job, directory) = profiled(job.env("SIM_COUNT", "262144"));
    let (fabric, job) = on_rails(job);
    fabric.limit_rate("h0/mlx5_1", Some(8_000_000));
    let _running = job.start().unwrap();
    let when = |ready: &dyn Fn(&Log) -> bool| {
        Log::when(&directory, Plugin::Net, |log| log.source.host.ends_with("node0") && ready(log))
    };
    let speed = |log: &Log, nic: &str| {
        let on_nic = strands(log).into_iter().filter(|it| it.0.nic == nic && it.0.peer_nic == nic);
        let (bytes, busy) = on_nic.fold((0, 0), |sum, it| (sum.0 + it.1.timed_bytes, sum.1 + it.1.busy));
        (bytes > 0).then(|| bytes as f64 * 1e9 / busy as f64)
    };
    when(&|log| {
        speed(log, "mlx5_1:1").is_some_and(|slow| slow < 1.5e6 && speed(log, "mlx5_0:1") > Some(3.0 * slow))
    });
    fabric.limit_rate("h0/mlx5_1", None);

    let has = |log: &Log, change| {
        let key = |it: &Strand| (it.nic == "mlx5_0:1" && it.sending).then_some(it.key);
        all!(log, Strand)
            .filter_map(key)
            .any(|key| all!(log, Failover).any(|it| (it.strand, it.change) == (key, change)))
    };
    fabric.set_up("h0/mlx5_0", false);
    let log = when(&|log| has(log, Change::Lost));
    assert!(all!(log, Failover).any(|it| it.cause.contains("port went down")), "{:#?}", log.records);
    fabric.cut("h0/mlx5_1");
    when(&|log| strands(log).iter().any(|it| it.1.waiting_bytes > 0 && it.1.silence > 500_000_000));
    fabric.set_up("h0/mlx5_0", true);
    when(&|log| has(log, Change::Back) || has(log, Change::Resumed));

    let events = Log::read(&directory, Plugin::Profiler).swap_remove(0);
    let numbers: Vec<_> = fabric.report("h0").queue_pairs.iter().map(|it| u64::from(it.number)).collect();
    assert!(all!(events, Span).any(|it| it.kind == SpanKind::NetTransfer && numbers.contains(&it.number)));
}

#[test]
fn a_failure_is_on_disk_before_it_aborts_the_process() {
    let job = Job::on_braid(2, 1).steps("init loop-allreduce").env("SIM_ITERS", "1000000");
    let (job, directory) = profiled(job.env("BRAID_GIVE_UP_MS", "300").env("BRAID_ABORT_ON_ERROR", "1"));
    let (fabric, job) = on_rails(job);
    let mut running = job.start().unwrap();
    Log::when(&directory, Plugin::Net, |log| bytes(log, true) > 1 << 20);
    fabric.set_up("h0", false);
    assert!(running.finish().unwrap().lines_with("aborting").count() > 0);
    let logs = Log::read(&directory, Plugin::Net);
    let mut failovers = logs.iter().flat_map(|log| all!(log, Failover));
    assert!(failovers.any(|it| it.change == Change::Failed && it.cause.contains("every path was gone")));
}

#[test]
fn the_one_sided_plugins_record_their_strands_with_no_profiler() {
    for (plugin, route, steps) in [
        (Plugin::Rma, Route::Proxy, "init window put unwindow destroy"),
        (Plugin::Gin, Route::Queues, "init gin-loop destroy"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let (_fabric, job) = on_rails(route.job(2, "rdma").steps(steps));
        job.env("SIM_ITERS", "20").env("BRAID_DIR", directory.path().to_str().unwrap()).run().unwrap();
        let logs = Log::read(&directory, plugin);
        assert_pair(&logs, 1 << 19);
        assert!(strands(&logs[0]).iter().all(|it| it.0.transport == Transport::Rdma || it.1.bytes == 0));
    }
}
