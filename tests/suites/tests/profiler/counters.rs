//! Link counters, on the NVML double's GPUs and this machine's own interfaces.

use braid_record::{Metric, Plugin};
use braid_rig::build;
use braid_rig::nccl::{self, Job};
use braid_suites::all;
use braid_suites::records::Log;

use crate::{Rank, child, profiled};

fn sampled(variables: &[(&str, &str)]) -> Log {
    let folders = std::env::join_paths([nccl::doubles().unwrap(), build::plugin_folder()]).unwrap();
    let (process, directory) = child();
    process.env("LD_LIBRARY_PATH", folders).envs(variables.iter().copied()).run((), |(), _| {
        let rank = Rank::new();
        if std::env::var_os("BRAID_SAMPLE_MS").is_some_and(|period| period != "0") {
            rank.when(|log| all!(log, Throughput).filter(|it| it.metric != Metric::NicPort).count() >= 4);
        }
        rank.finish();
    });
    Log::only(directory)
}

/// Checks the MiB a second that were sent and received.
#[track_caller]
fn assert_rates(log: &Log, metric: Metric, expected: [f64; 2]) {
    let samples = || all!(log, Throughput).filter(|it| it.metric == metric);
    let seconds = samples().map(|it| it.stop - it.start).sum::<u64>() as f64 / 1e9;
    let bytes = [samples().map(|it| it.sent_bytes).sum::<u64>(), samples().map(|it| it.received_bytes).sum()];
    let rates = bytes.map(|bytes| bytes as f64 / seconds / f64::from(1 << 20));
    assert!((0..2).all(|way| (rates[way] / expected[way] - 1.0).abs() < 0.15), "{rates:?}: {log:#?}");
    assert_eq!(log.absence(metric), "");
}

#[test]
fn a_gh200_gives_c2c_throughput_even_in_the_shortest_job_and_says_why_it_has_no_nvlink() {
    let log = sampled(&[("SIM_NVML", "gh200")]);
    assert_rates(&log, Metric::C2c, [5000.0, 7000.0]);
    assert_eq!(log.absence(Metric::NvLink), "this GPU has no NVLink; its link is C2C");
    assert!(
        all!(log, Throughput).any(|it| it.metric == Metric::NicPort)
            || !log.absence(Metric::NicPort).is_empty()
    );
}

#[test]
fn an_nvlink_node_gives_nvlink_throughput() {
    let log = sampled(&[("SIM_NVML", "nvlink"), ("BRAID_SAMPLE_MS", "150")]);
    assert_rates(&log, Metric::NvLink, [3000.0, 2000.0]);
    assert_eq!(log.absence(Metric::C2c), "this GPU has no C2C link");
}

#[test]
fn whatever_is_not_sampled_has_its_reason() {
    for (variable, metric, reason) in [
        (("SIM_NVML", "no-gpm"), Metric::C2c, "needs NVML's GPM interface, which this driver lacks"),
        (("SIM_NDEV", "1"), Metric::NvLink, "no NVLink that is up"),
        (("SIM_NDEV", "0"), Metric::NvLink, "NVML names no GPU"),
        (("BRAID_SAMPLE_MS", "0"), Metric::NicPort, "BRAID_SAMPLE_MS=0"),
    ] {
        let log = sampled(&[variable]);
        assert!(log.absence(metric).contains(reason), "{log:#?}");
        assert!(all!(log, Throughput).all(|it| it.metric != metric));
    }
}

#[test]
fn under_nccl_each_rank_samples_its_own_gpu_and_a_shared_one_has_one_name() {
    for (shared, expected) in [(None, ["GPU-node0-0", "GPU-node0-1"]), (Some("GPU-one"), ["GPU-one"; 2])] {
        let job = Job::on_builtin("Socket", 1, 2).steps("init destroy").env("SIM_NVML", "gh200");
        let (job, directory) = profiled(job.envs(shared.map(|uuid| ("SIM_GPU_UUID", uuid))));
        job.run().unwrap();
        let logs = Log::read(&directory, Plugin::Profiler);
        assert_eq!(logs.len(), 2);
        for log in logs {
            let member = all!(log, Communicator).next().unwrap();
            assert_eq!(member.gpu, expected[member.rank as usize]);
            assert!(all!(log, Throughput).all(|it| it.metric != Metric::C2c || it.device == member.gpu));
            assert_rates(&log, Metric::C2c, [5000.0, 7000.0]);
        }
    }
}
