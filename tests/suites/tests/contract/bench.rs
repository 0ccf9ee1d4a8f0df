//! `braid bench`, as a user runs it. No speed is asserted.

use std::process::Command;

use braid_rig::{build, process, wheel};
use braid_suites::cases::assert_names;
use serde_json::Value;

fn bench(arguments: &str) -> Command {
    build::staged_net_plugin().unwrap();
    let mut command = process::command(build::staged_command().unwrap());
    command.env("BRAID_TRANSPORT", "tcp").env_remove("LD_LIBRARY_PATH").arg("bench");
    command.arg("--nccl").arg(wheel::libnccl(wheel::NCCL_VERSION).unwrap()).args(arguments.split(' '));
    command
}

#[test]
fn it_measures_braid_beside_nccls_socket_on_every_row() {
    let report = process::output(&mut bench("--rounds 3 --sample-ms 5 --json")).unwrap();
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!([&report["tables"][0]["name"], &report["tables"][1]["name"]], ["Braid", "Socket"]);
    let rows = report["rows"].as_array().unwrap();
    let names: Vec<_> = rows.iter().map(|row| &row["row"]).collect();
    assert_eq!(names, ["latency", "rate", "bandwidth-512k", "bandwidth-4m"]);
    for results in rows.iter().map(|row| &row["results"]) {
        assert_eq!(results[0]["samples"].as_array().unwrap().len(), 3);
        assert!(results[0]["ratio"]["median"].as_f64().unwrap() > 0.0);
        assert!(results[0]["cpu_ratio"]["median"].as_f64().unwrap() > 0.0);
        assert!(results[1]["median"].as_f64().unwrap() > 0.0 && results[1]["ratio"].is_null());
    }
}

#[test]
fn it_names_the_cause_of_bad_input() {
    for (arguments, words) in [
        ("absent", ["libnccl-net-absent.so", "No such file"]),
        ("libc.so.6", ["libc.so.6", "ncclNetPlugin_v12"]),
        ("nccl:udp", ["nccl:socket", "nccl:ib"]),
        ("braid --recv-device 7", ["no device 7", "0 (lo)"]),
        ("--row speed", ["speed", "latency"]),
    ] {
        let output = bench(arguments).output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty(), "{arguments}: {output:?}");
        assert_names(&String::from_utf8_lossy(&output.stderr), &words);
    }
}
