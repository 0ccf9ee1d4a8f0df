//! `braid doctor --compare`.

use std::fs;
use std::process::Command;

use braid_fake_verbs::{Device, Fabric, Host};
use tempfile::TempDir;

use crate::{ON_BRAID, Ran, Report, Variables, braid, braid_on, doctor_with, nic};

/// Saves the reports of two nodes, each with its NCCL and its settings.
fn saved(devices: [Vec<Device>; 2], ways: [(&str, Variables); 2]) -> TempDir {
    let fabric = Fabric::new(["a", "b"].into_iter().zip(devices).map(|(name, it)| Host::new(name, it)));
    let folder = tempfile::tempdir().unwrap();
    for (name, (version, variables)) in ["a", "b"].into_iter().zip(ways) {
        let report =
            Report::of(doctor_with(braid_on(&fabric, name), version, &[ON_BRAID, variables].concat()));
        fs::write(folder.path().join(name), report.0.to_string()).unwrap();
    }
    folder
}

fn compare(folder: &TempDir) -> Command {
    let mut braid = braid();
    braid.current_dir(folder.path()).args(["doctor", "--compare", "a", "b"]);
    braid
}

const USUAL: (&str, Variables) = ("2.30.7", &[]);

#[test]
fn nodes_that_differ_only_in_their_addresses_agree() {
    let folder = saved([vec![nic()], vec![Device::roce("mlx5_0", "192.0.2.11")]], [USUAL; 2]);
    assert_eq!(Report::of(compare(&folder)).findings().count(), 0);
    Ran::of(&mut compare(&folder)).assert_says(&["How a and b differ", "0 errors, 0 warnings"]);
}

#[test]
fn f07_f08_inventories_releases_and_settings_that_differ_are_named() {
    let ours = vec![nic(), Device::infiniband("mlx5_1", 1), Device::infiniband("mlx5_2", 2)];
    let slow = Device::infiniband("mlx5_1", 4).with_port(|port| (port.mtu, port.mbps) = (1024, 200_000));
    let folder = saved(
        [ours, vec![Device::infiniband("mlx5_0", 3), slow]],
        [USUAL, ("2.31.2", &[("NCCL_IB_TC", "106")])],
    );
    Report::of(compare(&folder))
        .assert_finds(
            "link-layer",
            &["error", "device 0 is RoCE (mlx5_0:1) on a, and InfiniBand", "NCCL_IB_HCA"],
        )
        .assert_finds("devices", &["[mlx5_0:1, mlx5_1:1, mlx5_2:1] on a, and [mlx5_0:1, mlx5_1:1] on b"])
        .assert_finds("mtu", &["device 1 is 4096 on a, and 1024 on b"])
        .assert_finds("speed", &["400 Gbit/s on a, and 200 Gbit/s on b"])
        .assert_finds("nccl", &["error", "2.30.7 on a, and 2.31.2 on b"])
        .assert_finds("settings", &["NCCL_IB_TC is unset on a, and 106 on b"]);
}

#[test]
fn f07_a_node_without_rdma_is_an_error_and_so_is_a_file_that_is_no_report() {
    let folder = saved([vec![nic()], vec![]], [USUAL; 2]);
    Report::of(compare(&folder)).assert_finds("transport", &["error", "rdma on a, and tcp on b"]);
    for (text, why) in
        [("Braid 0.1", "expected value"), ("{}", "no format"), (r#"{"format": 9}"#, "format 9")]
    {
        fs::write(folder.path().join("b"), text).unwrap();
        let ran = Ran::of(&mut compare(&folder));
        ran.assert_says(&["cannot read b as a report", why]);
        assert_eq!(ran.code, 1);
    }
}
