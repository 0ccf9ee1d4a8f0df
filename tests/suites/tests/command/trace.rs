//! `braid trace` in Perfetto's trace processor.

use braid_suites::synthetic::{Loop, MILLISECOND, SECOND, transfer_time};
use serde_json::json;

use crate::{Records, assert_has, assert_near, each_operation};

/// How far apart the ranks' ends of each all-reduce are, at most, and how many slices that covers.
const SPREAD: &str = "
    select json_array(max(spread), sum(slices)) from (
        select max(ts + dur) - min(ts + dur) as spread, count(*) as slices from slice where name = 'AllReduce'
        group by extract_arg(arg_set_id, 'debug.sequence'))";
pub const NAMES: &str = "select distinct json_quote(name) from slice";

#[test]
fn clocks_that_are_seconds_apart_and_drift_are_aligned_within_the_stated_error() {
    let job = Loop { skew: 5 * SECOND, late: Some((3, 20 * MILLISECOND)), ..Loop::default() };
    let records = Records::edited(&job, |rank, records| {
        // About 50 parts in a million, on rank 1.
        each_operation(records, |it| {
            let drift = if rank == 1 { it.sequence.unwrap() * 1000 } else { 0 };
            let times = [
                &mut it.called,
                &mut it.enqueued,
                &mut it.start_seen,
                &mut it.stop_seen,
                &mut it.gpu_start,
                &mut it.gpu_stop,
            ];
            times.into_iter().flatten().for_each(|time| *time += drift);
        });
    });
    let summary = records.json("trace");
    assert_near(&summary["clocks"][3]["offset_seconds"], -15.0, 1e-6);
    let durations = "select distinct json_quote(dur) from slice where name = 'AllReduce' order by dur";
    let [spread, durations, names] = records.ask_perfetto([SPREAD, durations, NAMES]);
    assert_eq!(spread[0][1], 4 * 641);
    let (spread, error) =
        (spread[0][0].as_f64().unwrap() / 1e9, summary["clock_error_seconds"].as_f64().unwrap());
    assert!(
        spread < 20e-6 && spread <= error && error < 0.021,
        "{spread} s apart, with a stated error of {error}"
    );
    assert_eq!(durations, [0, 20 * MILLISECOND].map(|wait| json!(wait + transfer_time(1 << 20))));
    assert_has(
        &json!(names).to_string(),
        &["with an error of at most", "straggler: rank 3", "enqueue AllReduce"],
    );
}

#[test]
fn an_operation_that_never_ended_lasts_to_the_end_of_the_trace() {
    let records = Records::of(&Loop { stuck_without: Some(vec![2]), operations: 10, ..Loop::default() });
    let [open] =
        records.ask_perfetto(["select json_quote(dur / 1e9) from slice where name like '%(unfinished%'"]);
    assert_eq!(open.len(), 3);
    assert_near(&open[0], 15.0, 0.01);
}
