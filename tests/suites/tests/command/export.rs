//! `braid export`, read by `promtool` and by OpenTelemetry's own message classes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Stdio;
use std::{fs, thread};

use braid_rig::readers;
use braid_suites::synthetic::{Loop, MILLISECOND};
use serde_json::{Value, json};

use crate::{Records, assert_has, sample};

fn late_job() -> Records {
    Records::of(&Loop { late: Some((3, 20 * MILLISECOND)), ..Loop::default() })
}

#[test]
fn promtool_accepts_the_metrics_and_they_name_the_straggler() {
    let records = late_job();
    let metrics = records.metrics();
    assert_eq!(metrics, records.text("export"));
    assert_eq!(sample(&metrics, "braid_verdict", &["straggler"]), 1.0);
    assert_eq!(["node0", "node3"].map(|host| sample(&metrics, "braid_rank_at_fault", &[host])), [0.0, 1.0]);
    assert_eq!(sample(&metrics, "braid_operation_bytes_total", &["node1"]), f64::from(641 << 20));
    assert_eq!(sample(&metrics, "braid_lateness_seconds", &["node3"]), 0.02);
    fs::write(records.beside("bad.prom"), metrics.replace("_total", "")).unwrap();
    assert!(readers::promtool(&records.beside("bad.prom")).is_err(), "promtool accepts anything");
}

/// Answers one request with `status`, and gives its head and its body.
fn collect(collector: &TcpListener, status: &str) -> (String, Vec<u8>) {
    let mut client = BufReader::new(collector.accept().unwrap().0);
    let mut head = String::new();
    while client.read_line(&mut head).unwrap() > 2 {}
    let head = head.to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    client.read_exact(&mut body).unwrap();
    write!(client.get_mut(), "HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").unwrap();
    (head, body)
}

fn collector() -> (TcpListener, String) {
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let words = format!("export --endpoint http://{}", collector.local_addr().unwrap());
    (collector, words)
}

#[test]
fn a_collector_gets_otlp_that_opentelemetry_reads_in_both_encodings() {
    let (records, (collector, words)) = (late_job(), collector());
    let answering = thread::spawn(move || [(); 2].map(|()| collect(&collector, "200 OK")));
    records.text(&words);
    records.text(&format!("{words} --json"));
    for ((head, body), kind) in answering.join().unwrap().into_iter().zip(["x-protobuf", "json"]) {
        assert_has(&head, &["post /v1/metrics ", &format!("content-type: application/{kind}")]);
        let request = readers::otlp(&body, kind == "json").unwrap();
        let metrics = request["resourceMetrics"][0]["scopeMetrics"][0]["metrics"].as_array().unwrap();
        let named = |name: &str| metrics.iter().find(|metric| metric["name"] == name).unwrap();
        let values = |points: &Value| {
            Value::from_iter(points.as_array().unwrap().iter().map(|it| it["asDouble"].clone()))
        };
        assert_eq!(values(&named("braid_rank_at_fault")["gauge"]["dataPoints"]), json!([0.0, 0.0, 0.0, 1.0]));
        let sum = &named("braid_operations")["sum"];
        assert_eq!(values(&sum["dataPoints"]), json!([641.0, 641.0, 641.0, 641.0]));
        assert!(
            sum["isMonotonic"] == true
                && sum["aggregationTemporality"] == "AGGREGATION_TEMPORALITY_CUMULATIVE"
        );
        assert_eq!(
            sum["dataPoints"][2]["attributes"][2],
            json!({"key": "host", "value": {"stringValue": "node2"}})
        );
    }
}

#[test]
fn a_collector_that_refuses_fails_the_first_export_but_not_a_later_one() {
    let (records, (collector, words)) = (late_job(), collector());
    let once = records.command(&words).stderr(Stdio::piped()).spawn().unwrap();
    collect(&collector, "503 Busy");
    let output = once.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_has(&String::from_utf8_lossy(&output.stderr), &["could not post to", "503"]);

    let mut again = records.command(&format!("{words} --every 0.1")).stderr(Stdio::piped()).spawn().unwrap();
    ["200 OK", "503 Busy", "200 OK"].into_iter().for_each(|status| drop(collect(&collector, status)));
    again.kill().unwrap();
    assert_has(&String::from_utf8_lossy(&again.wait_with_output().unwrap().stderr), &["warning:", "503"]);
}
