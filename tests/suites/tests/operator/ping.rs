//! `braid ping`. A script plays ssh: it runs its words in a shell on this machine, as one of the fake's hosts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use braid_fake_verbs::{Device, Fabric, Host};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Ran, braid};

const SSH: &str = r#"#!/bin/sh
echo "Welcome to $1"
settings="$(dirname "$0")/$1"
[ -f "$settings" ] || { echo "ssh: no host $1" >&2; exit 255; }
shift
exec env -i sh -c ". $settings; exec $*"
"#;

struct Cluster(TempDir);

impl Cluster {
    fn new(settings: impl Fn(&str) -> Vec<(String, String)>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("ssh"), SSH).unwrap();
        fs::set_permissions(folder.path().join("ssh"), fs::Permissions::from_mode(0o755)).unwrap();
        for host in ["a", "b"] {
            // Whatever becomes of the forwarded settings, traffic stays on loopback.
            let all = settings(host).into_iter().chain([("NCCL_SOCKET_IFNAME".into(), "lo".into())]);
            let lines: String = all.map(|(name, value)| format!("export {name}='{value}'\n")).collect();
            fs::write(folder.path().join(host), lines).unwrap();
        }
        Self(folder)
    }

    fn ping(&self, words: &str) -> Command {
        let mut braid = braid();
        braid
            .args(["ping", "--sample-ms", "1", "--via"])
            .arg(self.0.path().join("ssh"))
            .args(words.split(' '));
        braid
    }
}

fn two_rails() -> Fabric {
    let host = |name, end| {
        let rails = [("mlx5_0", "192.0.2"), ("mlx5_1", "198.51.100")];
        Host::new(name, rails.map(|(device, subnet)| Device::roce(device, &format!("{subnet}.{end}"))))
    };
    Fabric::new([host("a", 10), host("b", 11)])
}

fn working(matrix: &Value) -> Vec<bool> {
    matrix["pairs"].as_array().unwrap().iter().map(|pair| pair["works"] == true).collect()
}

#[test]
fn over_tcp_this_host_and_a_named_one_give_one_pair_with_figures() {
    let cluster = Cluster::new(|_| Vec::new());
    let ran = Ran::of(cluster.ping("b").env("BRAID_TRANSPORT", "tcp"));
    ran.assert_says(&["b (TCP)", "Latency", "Bandwidth", "[0] lo", "B/s", "Working: 1 of 1 pair"]);
    assert!(ran.code == 0 && !ran.out.contains("falling back"), "the setting must reach b: {ran:#?}");
}

#[test]
fn every_pair_is_timed_on_its_own_nics() {
    let fabric = two_rails();
    fabric.route_between_subnets(true);
    fabric.limit_rate("b/mlx5_1", Some(100_000_000));
    let ran = Ran::of(&mut Cluster::new(|host| fabric.env(host)).ping("a b --json"));
    let matrix = ran.json();
    assert_eq!((ran.code, working(&matrix)), (0, vec![true; 4]), "{matrix:#}");
    assert_eq!(matrix["hosts"][1]["transport"], "rdma");
    for pair in matrix["pairs"].as_array().unwrap() {
        let [rate, latency] = ["bytes_per_second", "latency_us"].map(|field| pair[field].as_f64().unwrap());
        assert!(rate > 0.0 && latency > 0.0 && (pair["to"] == 0 || rate < 14e6), "{pair}");
    }
    for nic in ["b/mlx5_0", "b/mlx5_1"] {
        assert!(fabric.report(nic).bytes_received > 8 << 20, "{nic}");
    }
    fabric.assert_no_violations();
}

#[test]
fn f09_rails_that_do_not_reach_each_other_show_in_the_matrix() {
    let fabric = two_rails();
    let cluster = Cluster::new(|host| fabric.env(host));
    let ran = Ran::of(&mut cluster.ping("a b"));
    ran.assert_says(&[
        "[1] mlx5_1 FAILED",
        "[0] mlx5_0 to [1] mlx5_1",
        "[1] mlx5_1 to [0] mlx5_0",
        "the devices do not reach each other",
        "192.0.2.10",
        "198.51.100.11",
        "Working: 2 of 4 pairs",
        "set NCCL_CROSS_NIC=0 for jobs",
    ]);
    assert_eq!(ran.code, 1);
    let rails = Ran::of(&mut cluster.ping("a b --rails --json"));
    assert_eq!((rails.code, working(&rails.json())), (0, vec![true; 2]));
}

#[test]
fn a_nic_that_loses_every_packet_fails_and_no_other_stands_in() {
    let far = [Device::roce("mlx5_0", "192.0.2.11"), Device::roce("mlx5_1", "192.0.2.12")];
    let fabric = Fabric::new([Host::new("a", [crate::nic()]), Host::new("b", far)]);
    fabric.cut("b/mlx5_1");
    let matrix = Ran::of(&mut Cluster::new(|host| fabric.env(host)).ping("a b --json")).json();
    assert_eq!(working(&matrix), [true, false]);
    assert!(matrix["pairs"][1]["error"].as_str().unwrap().contains("do not reach each other"), "{matrix:#}");
}

#[test]
fn f07_a_host_without_rdma_fails_its_pairs_with_the_reason() {
    let fabric = Fabric::new([Host::new("a", [crate::nic()]), Host::new("b", [])]);
    let ran = Ran::of(&mut Cluster::new(|host| fabric.env(host)).ping("a b"));
    ran.assert_says(&["has only TCP", "on b: Braid: falling back to TCP", "Working: 0 of 1"]);
    assert_eq!(ran.code, 1);
}

#[test]
fn a_host_that_cannot_run_braid_is_named() {
    let cluster = Cluster::new(|_| vec![("BRAID_TRANSPORT".into(), "rmda".into())]);
    for (words, why) in [
        ("c", "braid on c ended without an answer"),
        ("b --braid /nonexistent/braid", "braid on b ended without an answer"),
        ("b", "on b: Braid: BRAID_TRANSPORT=\"rmda\""),
        ("-- -oOption", "is not a host's name"),
    ] {
        let ran = Ran::of(&mut cluster.ping(words));
        ran.assert_says(&[why]);
        assert_eq!((ran.code, ran.out.as_str()), (1, ""));
    }
}
