//! The format: its kept samples, and what the reader makes of files that are damaged, foreign or from the future.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use braid_record::*;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples");
const START: Nanos = 1_800_000_000_000_000_000;
/// Where a file's first ordinary block starts.
const OPENING: usize = 268;

fn source() -> Source {
    Source {
        plugin: Plugin::Profiler,
        host: "node-1".into(),
        pid: 4242,
        process: 0x1234_5678_9abc_def0,
        started: START,
        monotonic: 77,
        boot_id: "boot".into(),
        part: 0,
        release: "0.1.0".into(),
    }
}

fn operation(id: u64) -> Operation {
    Operation {
        id,
        communicator: 2,
        function: Function::Broadcast,
        stage: Stage::Finished,
        sequence: Some(640),
        count: 1 << 40,
        datatype: Datatype::Bfloat16,
        peer: Some(3),
        algorithm: Algorithm::Ring,
        protocol: Protocol::Ll128,
        channels: 16,
        replay: true,
        called: None,
        enqueued: Some(START + 20),
        start_seen: Some(START + 10),
        stop_seen: Some(START + 5_000_000_000),
        gpu_start: Some(u64::MAX - 9),
        gpu_stop: Some(0),
        impossible_times: true,
        tag: u64::MAX,
    }
}

/// One record of each kind in version 1. `samples/v1/every-kind` holds them for good, so only add to this list
/// in a new function.
#[rustfmt::skip]
fn every_kind() -> Vec<Record> {
    let (time, text) = (START + 1, String::from);
    let span = Span {
        id: 5, kind: SpanKind::ProxyStep, communicator: Some(2), operation: Some(9), parent: Some(4), start: time,
        first_mark: Some(time + 1), second_mark: Some(time + 2), third_mark: Some(time + 3), stop: None,
        channel: Some(0), peer: Some(1), sending: true, bytes: 4096, number: 6, foreign_pid: Some(7),
        gpu_start: Some(8), gpu_stop: Some(11),
    };
    vec![
        source().into(),
        Depth { time, level: Level::Steps, mask: 0x17de, kernel_events: true, interface: 6 }.into(),
        Communicator {
            key: 2, id: 0xfeed, name: text("données <b>"), rank: 1, ranks: 4, nodes: 3, opened: time,
            closed: Some(time + 9), gpu: text("GPU-0"),
        }.into(),
        operation(9).into(),
        Total {
            communicator: 2, function: Function::Send, peer: Some(3), copy_engine: true, enqueued: 4, bytes: 5,
            called: 6, captured: 7,
        }.into(),
        span.into(),
        Strand {
            key: 1, link: 2, transport: Transport::Rdma, sending: true, nic: text("mlx5_0:1"),
            peer_nic: text("mlx5_1:1"), peer_host: text("node-2"), peer_pid: 3, peer_process: 4, lane: 5,
            standby: true, nominal_mbps: 400_000,
        }.into(),
        StrandSample {
            strand: 1, time, state: StrandState::Lost, bytes: 2, timed_bytes: 3, busy: 4, waiting_bytes: 5,
            silence: 6, resent_bytes: 7, losses: 8,
        }.into(),
        Failover { strand: 1, time, change: Change::Lost, cause: text("cut"), successor: Some(0), pause: Some(2) }.into(),
        Throughput {
            metric: Metric::NicPort, device: text("mlx5_0:1"), start: time, stop: time + 1, sent_bytes: 2,
            received_bytes: 3, faults: vec![Count { name: text("link_downed"), rise: 4 }],
        }.into(),
        Absence { time, metric: Metric::NvLink, device: text("GPU-0"), reason: "long ".repeat(40) }.into(),
        Beat { time, open_count: 3, open: vec![operation(10), operation(11)], open_spans: vec![span] }.into(),
        Losses {
            time, operations: 1, others: 2, stale_handles: 3, foreign_events: 4, write_errors: 5,
            trimmed_operations: 6, last_error: text("full"),
        }.into(),
        End { time, how: Ending::Exited }.into(),
    ]
}

/// Writes each record after the source in a block of its own.
fn write(directory: &Path, records: &[Record]) -> PathBuf {
    let mut writer = Writer::create(directory, &source()).unwrap();
    for record in &records[1..] {
        writer.write(record.clone()).and_then(|()| writer.flush()).unwrap();
    }
    writer.path().into()
}

fn read(directory: impl AsRef<Path>) -> (Vec<Record>, Vec<FlawKind>) {
    let (mut records, mut flaws) = (Vec::new(), Vec::new());
    for item in list(directory.as_ref()).unwrap().iter().flat_map(Reader::new) {
        item.map_or_else(|flaw| flaws.push(flaw.kind), |record| records.push(record));
    }
    (records, flaws)
}

/// A block as `docs/records.md` describes it.
fn block(payload: &[u8]) -> Vec<u8> {
    let checked =
        [&u32::try_from(payload.len()).unwrap().to_le_bytes()[..], &START.to_le_bytes(), payload].concat();
    [&b"\xb7BLK"[..], &crc32fast::hash(&checked).to_le_bytes(), &checked].concat()
}

fn append(path: &Path, bytes: &[u8]) {
    fs::File::options().append(true).open(path).unwrap().write_all(bytes).unwrap();
}

#[test]
fn the_kept_sample_of_every_kind_reads_as_it_was_written() {
    assert_eq!(read(format!("{SAMPLES}/v1/every-kind")), (every_kind(), vec![]));
    let directory = tempfile::tempdir().unwrap();
    write(directory.path(), &every_kind());
    assert_eq!(read(&directory), (every_kind(), vec![]));
}

#[test]
fn the_kept_sample_of_a_job_has_its_collectives_and_its_strands() {
    let (records, flaws) = read(format!("{SAMPLES}/v1/job"));
    let count = |wanted: &dyn Fn(&Record) -> bool| records.iter().filter(|record| wanted(record)).count();
    let timed =
        count(&|it| matches!(it, Record::Operation(it) if it.run_time().is_some() && it.bytes() == 4096));
    let sources = [Plugin::Profiler, Plugin::Net]
        .map(|of| count(&|it| matches!(it, Record::Source(it) if it.plugin == of)));
    assert_eq!((flaws, sources, timed), (vec![], [2, 2], 20));
    assert!(count(&|it| matches!(it, Record::StrandSample(it) if it.bytes > 0)) >= 4);
}

#[test]
fn a_file_that_is_cut_or_changed_anywhere_loses_one_block_at_most_and_invents_nothing() {
    let (directory, all) = (tempfile::tempdir().unwrap(), every_kind());
    let path = write(directory.path(), &all);
    let bytes = fs::read(&path).unwrap();
    for at in 0..bytes.len() {
        fs::write(&path, &bytes[..at]).unwrap();
        let (records, flaws) = read(&directory);
        assert!(all.starts_with(&records) && records.len() < all.len());
        let is_between_blocks = at > OPENING && bytes[at..].starts_with(b"\xb7BLK");
        assert!(
            matches!((&flaws[..], is_between_blocks), ([], true) | ([FlawKind::Cut { .. }], false)),
            "{at}: {flaws:?}"
        );

        let mut changed = bytes.clone();
        changed[at] ^= 0x41;
        fs::write(&path, changed).unwrap();
        let (records, flaws) = read(&directory);
        assert!(records.iter().all(|record| all.contains(record)) && flaws.len() == 1, "{at}: {flaws:?}");
        match at {
            ..8 => assert_eq!(flaws[0], FlawKind::Foreign),
            8..12 => assert!(matches!(flaws[0], FlawKind::Newer { .. })),
            _ => assert!(records.len() >= all.len() - 1, "{at}"),
        }
    }
}

#[test]
fn unknown_kinds_codes_and_fields_are_passed_over_and_missing_fields_are_zero() {
    let directory = tempfile::tempdir().unwrap();
    let path = write(directory.path(), &[source().into()]);
    append(&path, &block(&[99, 2, 7, 7, /* an end */ 5, 4, 3, 77, 8, 8, /* a short depth */ 2, 2, 2, 3]));
    let expected: [Record; 3] = [
        source().into(),
        End { time: START + 1, how: Ending::Other }.into(),
        Depth { time: START - 1, level: Level::Steps, ..Depth::default() }.into(),
    ];
    assert_eq!(read(&directory), (expected.into(), vec![]));
}

#[test]
fn a_reader_follows_a_file_that_grows() {
    let directory = tempfile::tempdir().unwrap();
    let (path, end) = (write(directory.path(), &[source().into()]), block(&[5, 2, 1, 1]));
    let mut reader = Reader::new(&list(directory.path()).unwrap()[0]);
    assert_eq!(reader.by_ref().count(), 1);
    append(&path, &end[..22]);
    assert!(
        matches!(reader.next(), Some(Err(Flaw { kind: FlawKind::Cut { .. }, .. })))
            && reader.next().is_none()
    );
    append(&path, &end[22..]);
    assert_eq!(reader.next(), Some(Ok(End { time: START, how: Ending::Closed }.into())));
}
