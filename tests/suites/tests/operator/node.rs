//! What `braid doctor` says of devices and limits.

use braid_fake_verbs::{Call, Device, Fabric, Gid, Host, Install, PEER_MEMORY_MODULES, Steering};
use braid_rig::{build, process, wheel};
use serde_json::json;

use crate::{ON_BRAID, Ran, Report, braid, doctor, doctor_with, host, nic};

fn changed(change: impl FnOnce(&mut Host)) -> Fabric {
    Fabric::new([Host::new("a", [nic()]).with(change)])
}

#[test]
fn it_works_with_no_gpu_no_nic_and_no_nccl() {
    let fabric = host([]);
    let mut bare = crate::braid_on(&fabric, "a");
    bare.arg("doctor").env("PATH", "/nonexistent").envs(ON_BRAID.iter().copied());
    let ran = Ran::of(&mut bare);
    ran.assert_says(&["Transport TCP", "net Braid over TCP", "fall back to TCP", "fix:", "0 errors"]);
    assert_eq!((ran.code, Ran::of(bare.arg("--strict")).code), (0, 1));
}

#[test]
fn a_healthy_node_is_described_and_has_no_finding_about_its_devices() {
    let fabric = host([nic()]);
    let report = Report::of(doctor(&fabric, ON_BRAID));
    for topic in ["transport", "gid", "mtu", "bond", "gpudirect", "plugin", "mistyped", "libraries", "nccl"] {
        report.assert_silent_on(topic);
    }
    let shown = ["NCCL 2.30.7 at", "Transport RDMA", "0 mlx5_0:1 RoCE 400 Gbit/s 4096 0000:41:00.0"];
    Ran::of(&mut doctor(&fabric, ON_BRAID)).assert_says(&shown);
    assert!(report.0["numa"]["mlx5_0"].as_str().unwrap().contains("CPU"), "{}", report.0["numa"]);
    fabric.assert_no_violations();
}

#[test]
fn f01_the_gid_is_the_plugins_and_each_loser_has_its_reason() {
    let fabric = host([nic()]);
    Ran::of(&mut doctor(&fabric, &[])).assert_says(&[
        "0 fe80::ffff:c000:20a v1 ens0np0 no: a link-local",
        "1 fe80::ffff:c000:20a v2 ens0np0 no: a link-local",
        "2 192.0.2.10 v1 ens0np0 no: RoCE v1 crosses no router",
        "3 192.0.2.10 v2 ens0np0 CHOSEN",
    ]);
    Report::of(doctor(&fabric, &[("NCCL_IB_GID_INDEX", "1")]))
        .assert_finds("gid", &["warning", "GID 1", "link-local", "takes GID 3"]);
}

#[test]
fn f02_a_pods_sparse_table_is_read_and_a_dead_slot_is_an_error() {
    let mut gids = vec![Gid::foreign("192.0.2.10"); 4];
    gids.extend([Gid::v1("192.0.2.11"), Gid::v2("192.0.2.11")]);
    let fabric = host([nic().with_port(|port| port.gids = gids)]);
    Ran::of(&mut doctor(&fabric, &[])).assert_says(&["5 192.0.2.11 v2 ens0np0 CHOSEN"]);
    Report::of(doctor(&fabric, &[("NCCL_IB_GID_INDEX", "3")]))
        .assert_finds("gid", &["error", "NCCL_IB_GID_INDEX=3", "GID 5 192.0.2.11"]);
}

#[test]
fn f05_each_entry_of_the_list_shows_what_it_matched() {
    let fabric = host(["mlx5_1", "mlx5_10", "mlx5_2"].map(|name| Device::roce(name, "192.0.2.10")));
    for (list, matches, listed, complaint) in [
        ("mlx5_1", json!([["mlx5_1:1", "mlx5_10:1"]]), "mlx5_1 mlx5_10", None),
        ("=mlx5_1", json!([["mlx5_1:1"]]), "mlx5_1", None),
        ("^=mlx5_1,mlx5_2", json!([["mlx5_1:1"], ["mlx5_2:1"]]), "mlx5_10", None),
        ("^=mlx5_1,^=mlx5_2", json!([["mlx5_1:1"], []]), "mlx5_10 mlx5_2", Some("only at the very front")),
        ("=mlx5_2:1:0:1", json!([["mlx5_2:1"]]), "mlx5_2", None),
        ("mlx5_9", json!([[]]), "", Some("matches none of")),
    ] {
        let report = Report::of(doctor(&fabric, &[("NCCL_IB_HCA", list)]));
        let all = |field: &str| report.0["node"][field].as_array().unwrap().iter();
        let entries = all("selections").filter(|it| it["variable"] == "NCCL_IB_HCA");
        assert_eq!(json!(Vec::from_iter(entries.map(|it| &it["matches"]))), matches, "{list}");
        assert_eq!(Vec::from_iter(all("ports").map(|it| it["device"].as_str().unwrap())).join(" "), listed);
        match complaint {
            Some(complaint) => report.assert_finds("selection", &[complaint]),
            None => report.assert_silent_on("selection"),
        };
    }
    Ran::of(&mut doctor(&fabric, &[("NCCL_IB_HCA", "^mlx5_1")]))
        .assert_says(&["NCCL_IB_HCA mlx5_1 excludes mlx5_1:1, mlx5_10:1"]);
}

#[test]
fn f06_loopback_is_warned_of_and_an_interface_that_is_absent_is_an_error() {
    let with = |variables| Report::of(doctor_with(braid(), wheel::NCCL_VERSION, variables));
    with(&[]).assert_finds("interface", &["warning", "no other host can reach"]);
    with(&[("NCCL_SOCKET_IFNAME", "=absent9")])
        .assert_finds("interface", &["error", "absent9", "lo 127.0.0.1"]);
}

#[test]
fn f07_f08_mixed_down_and_forbidden_ports_each_come_with_the_list_that_avoids_them() {
    let down = Device::roce("mlx5_2", "192.0.2.12").with_port(|port| port.up = false);
    let small = nic().with_port(|port| port.mtu = 1024);
    let fabric = host([small, Device::infiniband("mlx5_1", 7), down, Device::roce("mlx5_3", "192.0.2.13")]);
    fabric.fail("a/mlx5_3", Call::OpenDevice, libc::EACCES, u32::MAX);
    Report::of(doctor(&fabric, &[]))
        .assert_finds("link-layer", &["NCCL_IB_HCA==mlx5_1:1 or NCCL_IB_HCA==mlx5_0:1"])
        .assert_finds("port", &["mlx5_2:1 is down", "NCCL_IB_HCA=^=mlx5_2:1"])
        .assert_finds("devices", &["skipping mlx5_3", "Permission denied", "/dev/infiniband"])
        .assert_finds("mtu", &["mlx5_0:1", "1024", "4200"]);
}

#[test]
fn f13_a_bond_shows_its_mode_members_and_state() {
    let fabric = host([Device::bond("mlx5_bond_0", "192.0.2.10", 2, Steering::Affinity)]);
    Ran::of(&mut doctor(&fabric, &[])).assert_says(&[
        "mlx5_bond_0:1 RoCE 400 Gbit/s",
        "bond0 mlx5_bond_0:1 802.3ad eth0 up at 200 Gbit/s, eth1 up at 200 Gbit/s",
    ]);
    let degraded = Device::bond("mlx5_bond_0", "192.0.2.10", 2, Steering::Affinity)
        .with_port(|port| port.bond.as_mut().unwrap().members[1].up = false);
    let report = Report::of(doctor(&host([degraded]), &[]));
    report.assert_finds("bond", &["warning", "bond0 is degraded: eth1 is down", "cable"]);
    assert_eq!(report.0["node"]["ports"][0]["speed_mbps"], 200_000);
}

#[test]
fn f14_a_host_wide_traffic_class_is_reported() {
    let fabric = host([nic().with_port(|port| port.traffic_class = Some(236))]);
    Report::of(doctor(&fabric, &[])).assert_finds("traffic-class", &["note", "236 on mlx5_0:1"]);
    Report::of(doctor(&fabric, &[("NCCL_IB_TC", "106")]))
        .assert_finds("traffic-class", &["warning", "NCCL_IB_TC=236"]);
}

#[test]
fn f17_the_gpudirect_route_is_named_or_why_there_is_none() {
    let modules = PEER_MEMORY_MODULES.map(|module| (Some(module), false, "peer-memory module"));
    for (module, dma_buf, route) in modules.into_iter().chain([(None, true, "dma-buf"), (None, false, "off")])
    {
        let report = Report::of(doctor(&changed(|it| (it.peer_memory, it.dma_buf) = (module, dma_buf)), &[]));
        assert_eq!(report.0["gpudirect"], route);
        match route {
            "off" => {
                report.assert_finds("gpudirect", &["dma-buf is not supported", "modprobe nvidia_peermem"])
            }
            _ => report.assert_silent_on("gpudirect"),
        };
    }
}

#[test]
fn f26_a_nic_that_cannot_be_used_is_an_error_unless_tcp_was_asked_for() {
    let fabric = changed(|host| host.device_nodes = false);
    Report::of(doctor(&fabric, ON_BRAID))
        .assert_finds("transport", &["error", "fall back to TCP", "/dev/infiniband"]);
    Report::of(doctor(&fabric, &[("BRAID_TRANSPORT", "tcp")])).assert_silent_on("transport");
    let required = Report::of(doctor(&fabric, &[("BRAID_TRANSPORT", "rdma"), ON_BRAID[0]]));
    required
        .assert_finds("transport", &["error", "will not start"])
        .assert_finds("net", &["will use Socket"]);
    Report::of(doctor(&changed(|it| it.libibverbs = Install::VersionedOnly), &[]))
        .assert_silent_on("transport");
}

#[test]
fn a_locked_memory_limit_is_found() {
    let mut limited = process::command("sh");
    limited.args(["-c", r#"ulimit -l 64 && exec "$0" "$@""#]).arg(build::staged_command().unwrap());
    let fabric = host([nic()]);
    limited.envs(fabric.env("a"));
    let report = Report::of(doctor_with(limited, wheel::NCCL_VERSION, &[]));
    report.assert_finds("locked-memory", &["64 KiB", "ulimit -l unlimited"]);
    assert_eq!(report.0["locked_memory_bytes"], 65_536);
}
