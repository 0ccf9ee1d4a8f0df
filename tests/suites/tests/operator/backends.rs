//! F33: the backends that `braid doctor` predicts are those that stock NCCL then takes.

use braid_fake_verbs::Host;
use braid_rig::nccl::Job;
use braid_suites::gin::{Route, fabric_of, on, plain};

use crate::{Report, Variables, braid_on, doctor_with};

const ALL: Variables =
    &[("NCCL_NET_PLUGIN", "braid"), ("NCCL_RMA_PLUGIN", "braid"), ("NCCL_GIN_PLUGIN", "braid")];

/// Checks net, RMA and GIN against `expected`, both in the report and in NCCL's log.
#[track_caller]
fn predict(version: &str, change: fn(&mut Host), variables: Variables, expected: [&str; 3]) -> Report {
    let fabric = fabric_of(2, plain, change);
    let report = Report::of(doctor_with(braid_on(&fabric, "h0"), version, variables));
    let [net, rma, gin] = ["net", "rma", "gin"].map(|it| report.0["backends"][it]["name"].as_str().unwrap());
    assert_eq!([net, rma, gin], expected);
    let job = Job::on(net, 2, 1).version(version).envs(variables.iter().copied()).steps("init destroy");
    let outcome = on(&fabric, 2, job).run().unwrap();
    let assigned = |kind: &str| {
        let rest = outcome.logs[0].split_once(&format!("{kind}/Plugin: Assigned plugin ")).map(|it| it.1);
        rest.map_or("none", |rest| rest.split_once(" to comm").unwrap().0)
    };
    let by_type = match assigned("GIN").rsplit_once(" type ") {
        Some((_, "2")) => "proxy",
        Some((name, _)) => name,
        None => "none",
    };
    let lines = Vec::from_iter(outcome.logs[0].lines().filter(|line| line.contains("/Plugin")));
    assert_eq!([assigned("RMA"), by_type], [rma, gin], "{lines:#?}");
    report
}

fn other_vendor(host: &mut Host) {
    host.devices[0].mlx5 = false;
}

fn with(more: Variables<'static>) -> Vec<(&'static str, &'static str)> {
    [ALL, more].concat()
}

#[test]
fn f33_with_no_setting_nccl_takes_its_own_as_far_as_the_nic_allows() {
    predict("2.30.7", |_| (), &[], ["IB", "RMA_IB_PROXY", "GIN_IB_GDAKI"])
        .assert_finds("net", &["warning", "will use IB, and not Braid", "braid run"]);
    predict("2.30.7", other_vendor, &[], ["IB", "RMA_IB_PROXY", "proxy"]);
}

#[test]
fn f33_the_gin_type_decides_between_braids_queues_the_proxy_and_gdaki() {
    predict("2.30.7", |_| (), ALL, ["Braid"; 3]).assert_silent_on("gin");
    predict("2.30.7", |_| (), &with(&[("NCCL_GIN_TYPE", "2")]), ["Braid", "Braid", "proxy"])
        .assert_finds("gin", &["NCCL_GIN_TYPE=2 makes NCCL pass over", "Set NCCL_GIN_TYPE=4"]);
    predict("2.30.7", |_| (), &with(&[("NCCL_GIN_TYPE", "3")]), ["Braid", "Braid", "GIN_IB_GDAKI"]);
}

/// That release does not log its choice of GIN, so kernels use it.
#[test]
fn f33_on_2_31_braids_queues_need_their_type() {
    let fabric = fabric_of(2, plain, other_vendor);
    let cases =
        [(with(&[("NCCL_GIN_TYPE", "4")]), "Braid", Route::Queues), (with(&[]), "proxy", Route::Proxy)];
    for (variables, name, route) in cases {
        let report = Report::of(doctor_with(braid_on(&fabric, "h0"), "2.31.2", &variables));
        assert_eq!(report.0["backends"]["gin"]["name"], name);
        match route {
            Route::Queues => report.assert_silent_on("gin"),
            _ => report.assert_finds("gin", &["prefers its own", "Set NCCL_GIN_TYPE=4"]),
        };
        let job = Job::on("Braid", 2, 1).version("2.31.2").envs(variables).env("SIM_CONTEXTS", "1");
        route.assert_taken(&on(&fabric, 2, job.steps("init gin destroy")).run().unwrap());
    }
}

#[test]
fn f33_the_missing_prerequisite_is_named() {
    let no_gpudirect = |host: &mut Host| (host.dma_buf, host.peer_memory) = (false, None);
    predict("2.30.7", no_gpudirect, &[], ["IB", "none", "none"])
        .assert_finds("gin", &["will have no GIN", "GDAKI needs GPUDirect"]);
    predict("2.30.7", no_gpudirect, ALL, ["Braid"; 3])
        .assert_finds("gin", &["ncclCommWindowRegister fails", "modprobe nvidia_peermem"]);
    let asked = with(&[("NCCL_GIN_TYPE", "3"), ("BRAID_TRANSPORT", "tcp")]);
    predict("2.30.7", |host| host.devices.clear(), &asked, ["Braid", "Braid", "none"])
        .assert_finds("gin", &["error", "NCCL_GIN_TYPE=3 allows only that type", "GDAKI needs an RDMA port"]);
}

#[test]
fn f33_an_old_release_or_a_switch_that_is_off_is_named() {
    let fabric = fabric_of(1, plain, |_| ());
    let report =
        |version, variables: Variables| Report::of(doctor_with(braid_on(&fabric, "h0"), version, variables));
    report("2.29.7", ALL)
        .assert_finds("gin", &["this is 2.29.7"])
        .assert_finds("rma", &["takes no RMA plugin"]);
    assert_eq!(report("2.30.4", ALL).0["backends"]["gin"]["detail"], "NCCL's proxy over Braid");
    report("2.30.7", &with(&[("NCCL_CUMEM_ENABLE", "0"), ("NCCL_CROSS_NIC", "0")]))
        .assert_finds("gin", &["warning", "NCCL_CUMEM_ENABLE=0 turns GIN off"])
        .assert_finds("rma", &["NCCL_CROSS_NIC=0"]);
}
