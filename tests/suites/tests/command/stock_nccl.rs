//! The command on real events: stock NCCL on the CPU, with Braid's profiler.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use braid_fake_verbs::{Device, Fabric, Host};
use braid_rig::lab::Guest;
use braid_rig::nccl::{Job, Running};
use braid_suites::{Process, drill};
use serde_json::{Value, json};

use crate::{Records, assert_has, assert_near, sample, trace};

const PATIENCE: Duration = Duration::from_secs(120);
const MIB: f64 = 1_048_576.0;

fn looping(job: Job, rounds: u32) -> Job {
    // NCCL clears its buffers as it connects, which would be most of such a short job.
    let job = job.env("NCCL_BUFFSIZE", "131072").env("NCCL_MAX_NCHANNELS", "2");
    job.steps("init loop-allreduce destroy").env("SIM_COUNT", "4096").env("SIM_ITERS", rounds.to_string())
}

/// On four nodes, over NCCL's own sockets.
pub fn all_reduces(rounds: u32) -> Job {
    looping(Job::on_builtin("Socket", 4, 1), rounds)
}

fn on_braid(rounds: u32) -> Job {
    looping(Job::on_braid(4, 1), rounds).env("BRAID_TRANSPORT", "tcp")
}

impl Records {
    fn profiling(&self, job: Job) -> Job {
        job.env("NCCL_PROFILER_PLUGIN", "braid").env("BRAID_DIR", self.path().to_string_lossy())
    }

    fn of_run(job: Job) -> Self {
        let records = Self::new();
        records.profiling(job).run().unwrap();
        records
    }

    fn of_running(job: Job) -> (Self, Running) {
        let records = Self::new();
        let running = records.profiling(job).start().unwrap();
        (records, running)
    }

    /// Asks a running job's records until `is_it` holds of the answer.
    #[track_caller]
    fn await_answer(&self, words: &str, is_it: impl Fn(&Value) -> bool) -> Value {
        let start = Instant::now();
        loop {
            let output = self.command(words).arg("--json").output().unwrap();
            let answer = serde_json::from_slice(&output.stdout).unwrap_or_default();
            if is_it(&answer) {
                return answer;
            }
            assert!(start.elapsed() < PATIENCE, "{answer:#}\n{}", String::from_utf8_lossy(&output.stderr));
            thread::sleep(Duration::from_millis(200));
        }
    }

    /// On a busy machine, a rank that is slow to start may be named before the planted fault has come about.
    #[track_caller]
    fn await_verdict(&self, verdict: &str, ranks: &[u32], summary: &str) -> Value {
        let why = self.await_answer("why", |why| {
            why["ranks"][0].is_number() && why["summary"].to_string().contains(summary)
        });
        assert!(why["verdict"] == verdict && why["ranks"] == json!(ranks), "{why:#}");
        why
    }
}

#[test]
fn a_healthy_run_is_healthy_and_every_output_holds_all_of_it() {
    let records = Records::of_run(on_braid(30).env("BRAID_LEVEL", "all"));
    records.assert_verdict("healthy", &[]);
    let report = records.json("report");
    assert_eq!(
        [&report["collectives"], &report["dropped"], &report["operations"][0]["timed"]],
        [120, 0, 120]
    );
    // Each rank of a ring sends one and a half times the message.
    let carried: u64 =
        report["strands"].as_array().unwrap().iter().map(|it| it["bytes"].as_u64().unwrap()).sum();
    assert_near(&json!(carried), 120.0 * 1.5 * 16384.0, 0.05);
    assert_eq!(sample(&records.metrics(), "braid_operations_total", &["rank=\"2\""]), 30.0);
    let kernels = "select json_quote(count(*)) from slice where name = 'AllReduce' and dur > 0";
    let [kernels, names] = records.ask_perfetto([kernels, trace::NAMES]);
    assert_eq!(kernels, [120]);
    assert_has(&json!(names).to_string(), &["proxy step to", "kernel launch", "Clocks are aligned"]);
}

#[test]
fn a_late_rank_is_the_straggler() {
    let records = Records::of_run(all_reduces(20).rank_env(2, "SIM_LATE_MS", "100"));
    records.assert_verdict("straggler", &[2]);
}

#[test]
fn a_rank_that_skips_a_collective_is_named_while_the_job_hangs_and_after_it_is_killed() {
    let (records, running) = Records::of_running(all_reduces(10).rank_env(1, "SIM_SKIP_AT", "5"));
    let why = records.await_verdict("hang", &[1], "never entered AllReduce #5");
    assert_has(&why.to_string(), &["Rank 1 is alive"]);
    assert_has(&records.text("top"), &["running AllReduce #5, running for"]);
    drop(running);
    assert_eq!(records.assert_verdict("hang", &[1])["state"], "cut short");
}

#[test]
fn a_rank_with_another_count_is_a_mismatch() {
    let (records, _running) = Records::of_running(all_reduces(10).rank_env(3, "SIM_COUNT", "8192"));
    assert_has(
        &records.await_verdict("mismatch", &[3], "AllReduce #0 with").to_string(),
        &["Rank 3 entered it with 32,768 bytes"],
    );
}

#[test]
fn a_killed_rank_is_named_on_either_transport() {
    for job in [all_reduces(u32::MAX), on_braid(u32::MAX)] {
        let (records, mut running) =
            Records::of_running(job.env("SIM_GRACE_MS", "4000").env("SIM_LATE_MS", "5"));
        let report = records
            .await_answer("report", |it| it["ranks"][3].is_object() && it["collectives"].as_u64() > Some(40));
        let pid = report["ranks"][2]["pid"].as_i64().unwrap().try_into().unwrap();
        // SAFETY: it is a rank of our own job, which runs until it is killed.
        unsafe { libc::kill(pid, libc::SIGKILL) };
        assert!(running.finish().unwrap().failure.is_some());
        assert_has(&records.assert_verdict("hang", &[2]).to_string(), &["died"]);
    }
}

#[test]
fn twenty_healthy_runs_on_a_loaded_machine_accuse_nobody() {
    let (runs, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let run_some = || {
        while let run @ ..20 = runs.fetch_add(1, Relaxed) {
            Records::of_run(if run % 2 == 0 { all_reduces(60) } else { on_braid(60) })
                .assert_verdict("healthy", &[]);
        }
    };
    on_braid(1).command().unwrap();
    // The load is two jobs for each core, and a thread that never yields.
    let jobs = (2 * thread::available_parallelism().unwrap().get()).min(20);
    let passed = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                std::hint::spin_loop();
            }
        });
        let runners: Vec<_> = (0..jobs).map(|_| scope.spawn(run_some)).collect();
        let passed = runners.into_iter().filter_map(|runner| runner.join().ok()).count();
        is_over.store(true, Relaxed);
        passed
    });
    assert_eq!(passed, jobs);
}

#[test]
fn a_rail_that_is_cut_under_a_job_is_named_while_it_is_down_and_its_failover_is_reported() {
    let hosts = ["a", "b"];
    let fabric = Fabric::new(hosts.into_iter().zip(1..).map(|(name, number)| {
        Host::new(
            name,
            (0..2).map(|nic| Device::roce(&format!("mlx5_{nic}"), &format!("10.0.{nic}.{number}"))),
        )
    }));
    let job =
        looping(Job::on_braid(2, 1), u32::MAX).envs([("BRAID_TRANSPORT", "rdma"), ("SIM_LATE_MS", "20")]);
    let job = job.envs([
        ("NCCL_NET_FORCE_MERGE", "mlx5_0,mlx5_1"),
        ("SIM_COUNT", "262144"),
        ("NCCL_BUFFSIZE", "4194304"),
    ]);
    let (records, _running) =
        Records::of_running(job.node_envs(0, &fabric.env("a")).node_envs(1, &fabric.env("b")));
    records.await_answer("report", |report| report["strands"][3]["bytes"].as_u64() > Some(0));
    fabric.cut("b/mlx5_1");
    let why = records.await_verdict("link", &[0, 1], "is down");
    assert_eq!([0, 1].map(|end| &why["links"][0][end]["nic"]), ["mlx5_1:1"; 2], "{why:#}");
    fabric.restore("b/mlx5_1");
    records.await_answer("why", |why| why["verdict"] != "link");
    assert_has(&records.text("report"), &["Failovers", "mlx5_1:1 lost", "mlx5_1:1 back"]);
    assert!(
        records
            .metrics()
            .lines()
            .any(|it| it.starts_with("braid_strand_losses_total") && !it.ends_with(" 0"))
    );
}

#[test]
fn a_throttled_rail_in_the_guest_is_named_with_both_nics() {
    let records = Records::new();
    records.profiling(drill::job()).command().unwrap();
    let guest = Guest::new().share(records.path());
    Process::new().run_in(&guest, records.path(), |directory, _| {
        let mut rails = braid_rig::lab::network::rails(2).unwrap();
        for (name, mbits) in [("even", [16, 16]), ("throttled", [16, 2])] {
            rails.iter_mut().zip(mbits).for_each(|(rail, mbit)| rail.wire.set_rate(Some(mbit)).unwrap());
            let (job, _topology) = drill::fused(&rails).unwrap();
            let job = job
                .env("NCCL_PROFILER_PLUGIN", "braid")
                .env("BRAID_DIR", directory.join(name).to_string_lossy());
            job.env("SIM_ITERS", "8").env("SIM_COUNT", "262144").run().unwrap();
        }
    });
    assert_eq!(records.json("why --job 1")["verdict"], "healthy", "{}", records.text("report --job 1"));
    let why = records.assert_verdict("link", &[0, 1]);
    let nics: Vec<_> =
        why["links"].as_array().unwrap().iter().map(|link| [&link[0]["nic"], &link[1]["nic"]]).collect();
    assert_eq!(nics, [["rxe2:1", "rxe3:1"]], "{why:#}");
}

/// Two ranks.
fn with_nvml(model: &str, nodes: usize) -> Job {
    looping(Job::on_builtin("Socket", nodes, 2 / nodes), 10).envs([
        ("SIM_NVML", model),
        ("SIM_LATE_MS", "50"),
        ("BRAID_SAMPLE_MS", "200"),
    ])
}

/// Requires these MiB a second, sent and received, of each of `gpus` in the report, the export and the trace.
#[track_caller]
fn assert_throughput(records: &Records, link: &str, gpus: usize, mib: [f64; 2]) {
    let (report, metrics) = (records.json("report"), records.metrics());
    let rows: Vec<_> =
        report["hardware"].as_array().unwrap().iter().filter(|row| row["link"] == link).collect();
    assert_eq!(rows.len(), gpus, "{report:#}");
    let query = format!(
        "select json_array(name, max(value)) from counter join counter_track on counter_track.id = track_id
         where name like '{link} %' group by track_id order by substr(name, instr(name, ':')), name desc"
    );
    let [counters] = records.ask_perfetto([&query]);
    assert_eq!(counters.len(), 2 * gpus);
    for (row, counters) in rows.iter().zip(counters.chunks(2)) {
        let device = row["device"].as_str().unwrap();
        for ((way, mib), counter) in ["sent", "received"].into_iter().zip(mib).zip(counters) {
            let labels = [format!("link=\"{link}\""), format!("\"{device}\""), format!("\"{way}\"")];
            assert_near(&row[format!("{way}_bytes_per_second")], mib * MIB, 0.2);
            assert_near(
                &sample(&metrics, "braid_link_bytes_per_second", &labels.each_ref().map(String::as_str)),
                mib * MIB,
                0.2,
            );
            assert_has(counter[0].as_str().unwrap(), &[way, device]);
            assert!(counter[1].as_f64() > Some(0.8 * mib * MIB), "{counter}");
        }
        // Counted twice, the bytes would need more time than the job took.
        let seconds = row["sent_bytes"].as_f64().unwrap() / (mib[0] * MIB);
        assert!(seconds < 1.3 * report["seconds"].as_f64().unwrap(), "{report:#}");
    }
    assert_has(&records.text("report"), &[&format!("{link} {}", rows[0]["host"].as_str().unwrap())]);
}

#[test]
fn a_gh200_shows_c2c_throughput_and_why_it_has_no_nvlink() {
    let records = Records::of_run(with_nvml("gh200", 2));
    assert_throughput(&records, "C2C", 2, [5000.0, 7000.0]);
    records.assert_shown_everywhere(&["this GPU has no NVLink; its link is C2C"]);
}

#[test]
fn an_nvlink_node_shows_its_throughput_and_two_ranks_on_one_gpu_count_it_once() {
    assert_throughput(
        &Records::of_run(with_nvml("nvlink", 1).env("SIM_GPU_UUID", "GPU-shared")),
        "NVLink",
        1,
        [3000.0, 2000.0],
    );
}

#[test]
fn a_driver_without_gpm_shows_the_reason_and_no_figure() {
    let records = Records::of_run(with_nvml("no-gpm", 2));
    records.assert_shown_everywhere(&["C2C throughput needs NVML"]);
    assert!(!records.metrics().contains("link=\"C2C\""));
    let [names] = records.ask_perfetto([trace::NAMES]);
    assert_has(&json!(names).to_string(), &["NVML's GPM interface"]);
}
