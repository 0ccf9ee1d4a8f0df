//! `braid report`'s figures, and what every output says of gaps in the records.

use std::fs;

use braid_record::{Absence, Function, Losses, Metric, Record, Stage};
use braid_suites::synthetic::{Loop, MILLISECOND, START, transfer_time};
use serde_json::json;

use crate::{Records, assert_has, assert_near, each_operation, files, sample};

const MIB: u64 = 1 << 20;

fn rate(bytes: f64) -> f64 {
    bytes / transfer_time(MIB) as f64 * 1e9
}

#[test]
fn bus_bandwidth_is_counted_as_nccl_tests_counts_it() {
    let cases = [
        (Function::AllReduce, MIB, 1.5),
        (Function::AllGather, 4 * MIB, 0.75),
        (Function::Broadcast, MIB, 1.0),
    ];
    for (function, bytes, factor) in cases {
        let records = Records::edited(&Loop::default(), |_, records| {
            each_operation(records, |it| it.function = function)
        });
        let report = records.json("report");
        assert_eq!([&report["collectives"], &report["dropped"]], [4 * 641, 0]);
        let row = &report["operations"][0];
        assert_eq!([&row["function"], &row["max_bytes"]], [&json!(function.name()), &json!(bytes)]);
        assert_near(&row["bus_bytes_per_second"], rate(bytes as f64 * factor), 1e-9);
    }
}

#[test]
fn figures_are_split_by_size_and_by_rank() {
    let job = Loop {
        sizes: vec![1024, MIB],
        operations: 100,
        late: Some((3, 20 * MILLISECOND)),
        ..Loop::default()
    };
    let records = Records::of(&job);
    let report = records.json("report");
    assert_eq!([0, 1].map(|row| &report["operations"][row]["count"]), [200, 200]);
    assert_eq!([0, 3].map(|rank| &report["ranks"][rank]["mean_lateness_seconds"]), [0.0, 0.02]);
    assert_eq!([0, 3].map(|rank| &report["ranks"][rank]["mean_wait_seconds"]), [0.02, 0.0]);
    assert_near(
        &records.json("report --rank 3")["operations"][1]["bus_bytes_per_second"],
        rate(1.5 * MIB as f64),
        1e-9,
    );
    assert_has(&records.text("report --rank 3"), &["AllReduce 4 1 MiB 50 125 us 125 us 12.6 GB/s"]);
}

#[test]
fn f34_f35_work_for_other_processes_and_stale_handles_are_shown_and_charged_to_no_collective() {
    let losses = Losses { time: START, foreign_events: 7, stale_handles: 5, ..Losses::default() };
    let records = Records::edited(&Loop::default(), |rank, records| {
        records.extend((rank == 1).then(|| losses.clone().into()))
    });
    assert_has(&records.text("report"), &["7 proxy operations done for other processes", "5 events dropped"]);
    assert_eq!(
        records.json("report")["operations"],
        Records::of(&Loop::default()).json("report")["operations"]
    );
    assert_eq!(sample(&records.metrics(), "braid_recording_faults_total", &["stale_handles"]), 5.0);
}

#[test]
fn f36_drops_and_write_errors_are_in_every_output_and_totals_do_not_depend_on_records() {
    let records = Records::edited(&Loop { operations: 1008, ..Loop::default() }, |rank, records| {
        if rank == 2 {
            records.retain(|record| !matches!(record, Record::Operation(it) if (8..1000).contains(&it.sequence.unwrap())));
            let last_error = "No space left on device".into();
            records.push(
                Losses { time: START, operations: 992, write_errors: 3, last_error, ..Losses::default() }
                    .into(),
            );
        }
    });
    let report = records.json("report");
    assert_eq!(
        ["collectives", "dropped", "enqueued"].map(|name| &report[name]),
        [4 * 1008 - 992, 992, 4 * 1008]
    );
    records.assert_shown_everywhere(&["992", "dropped", "No space left on device"]);
    let metrics = records.metrics();
    assert_eq!(sample(&metrics, "braid_dropped_operations_total", &["node2"]), 992.0);
    assert_eq!(sample(&metrics, "braid_operations_total", &["node2"]), 1008.0);
    records.assert_verdict("healthy", &[]);
}

#[test]
fn f37_a_killed_job_shows_its_flushed_records_its_open_operation_and_the_cut() {
    let job = Loop { ranks: 2, operations: 100, stuck_without: Some(vec![]), ..Loop::default() };
    let records = Records::of(&job);
    // The kill came in the middle of a further block. Both hosts have the same pid.
    let path = &files(&records.path())[0];
    let bytes = fs::read(path).unwrap();
    let magic = bytes.windows(4).rposition(|it| it == &bytes[12..16]).unwrap();
    fs::write(path, [&bytes[..], &bytes[magic..magic + 40]].concat()).unwrap();
    let report = records.json("report");
    assert_eq!(report["collectives"], 200);
    assert_eq!([0, 1].map(|rank| &report["unfinished"][rank]["operation"]), ["AllReduce #100"; 2]);
    let cut = format!("{}: cut short", path.display());
    assert!(
        report["notes"].as_array().unwrap().iter().any(|it| it["text"].as_str().unwrap().starts_with(&cut)),
        "{report:#}"
    );
}

#[test]
fn f38_replays_count_and_impossible_times_stay_out_of_bandwidths() {
    let records = Records::edited(&Loop { operations: 100, ..Loop::default() }, |_, records| {
        each_operation(records, |it| {
            (it.replay, it.called) = (true, None);
            match it.sequence.unwrap() {
                3 => (it.gpu_stop, it.impossible_times) = (Some(0), true),
                4 => (it.gpu_start, it.gpu_stop) = (it.gpu_stop, it.gpu_start),
                5 => it.gpu_stop = it.gpu_stop.map(|stop| stop + 9000 * MILLISECOND),
                _ => {}
            }
        });
    });
    let report = records.json("report");
    assert_eq!([&report["collectives"], &report["operations"][0]["timed"]], [400, 388]);
    assert_near(&report["operations"][0]["bus_bytes_per_second"], rate(1.5 * MIB as f64), 1e-9);
    assert_has(&records.text("report"), &["by the GPU's clock", "12 operations with impossible GPU times"]);
}

#[test]
fn f38_f39_without_kernel_events_there_is_no_run_time_and_every_output_says_why() {
    const REASON: &str = "/dev/shm has 1 MiB free";
    let records = Records::edited(&Loop::default(), |_, records| {
        each_operation(records, |it| {
            (it.stage, it.gpu_start, it.gpu_stop, it.start_seen, it.stop_seen) =
                (Stage::Untimed, None, None, None, None);
        });
        let Record::Depth(depth) = &mut records[1] else { unreachable!() };
        depth.kernel_events = false;
        records
            .push(Absence { metric: Metric::KernelTime, reason: REASON.into(), ..Absence::default() }.into());
    });
    let row = &records.json("report")["operations"][0];
    assert!(
        row["count"] == 4 * 641 && row["total_seconds"].is_null() && row["bus_bytes_per_second"].is_null(),
        "{row}"
    );
    records.assert_shown_everywhere(&[REASON, "can hide replays of CUDA graphs"]);
}
