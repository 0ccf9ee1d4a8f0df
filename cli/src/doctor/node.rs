//! What is wrong with the node's devices and limits.

use std::collections::BTreeMap;
use std::fs;

use braid_fabric::settings::Settings;
use braid_fabric::survey::{Bond, Port, Survey};
use braid_gin_engine::Placement;
use rustix::process::{Resource, getrlimit};

use super::finding::Findings;
use super::finding::Severity::{Error, Note, Warning};
use crate::text;

pub const GPUDIRECT_FIX: &str = "Run `modprobe nvidia_peermem`; or, for dma-buf, use NVIDIA's open kernel module, \
                                 Linux 5.12 and rdma-core 34, and leave NCCL_DMABUF_ENABLE unset";
/// NCCL's buffers for a few connections are more than this.
const TOO_LITTLE_LOCKED: u64 = 128 << 20;
const CAP_IPC_LOCK: u32 = 14;

fn uses_rdma(survey: &Survey) -> bool {
    survey.transport.as_deref() == Some("rdma")
}

pub fn gpudirect(survey: &Survey) -> &'static str {
    match (survey.listed().any(|port| port.dma_buf), survey.peer_memory) {
        _ if !uses_rdma(survey) => "off",
        (true, true) => "dma-buf or peer-memory module",
        (true, false) => "dma-buf",
        (false, true) => "peer-memory module",
        (false, false) => "off",
    }
}

pub fn check(survey: &Survey, settings: &Settings, findings: &mut Findings) {
    check_transport(survey, settings, findings);
    let used = survey.interfaces.iter().take(if uses_rdma(survey) { 1 } else { usize::MAX });
    for interface in used {
        if interface.is_loopback {
            let message = format!("Braid listens on {}, which no other host can reach", interface.name);
            let fix = "For a job on several hosts, name a real interface in NCCL_SOCKET_IFNAME. A ^ list must exclude lo";
            findings.add(Warning, "interface", message, fix);
        }
        interface.bond.iter().for_each(|bond| check_bond(bond, findings));
    }
    if !uses_rdma(survey) {
        return;
    }
    survey.ports.iter().for_each(|port| check_port(port, settings, findings));
    let of_layer = |layer: &str| -> Vec<_> {
        survey.listed().filter(|port| port.link_layer == layer).map(Port::name).collect()
    };
    let (infiniband, roce) = (of_layer("InfiniBand"), of_layer("RoCE"));
    if !infiniband.is_empty() && !roce.is_empty() {
        let message = format!(
            "there are InfiniBand ports ({}) and RoCE ports ({}), and a connection between the two kinds fails",
            text::list(&infiniband),
            text::list(&roce)
        );
        let fix = format!("Set NCCL_IB_HCA=={} or NCCL_IB_HCA=={}", infiniband.join(","), roce.join(","));
        findings.add(Warning, "link-layer", message, fix);
    }
    let without: Vec<_> =
        survey.listed().filter(|it| !it.dma_buf && !survey.peer_memory).map(Port::name).collect();
    if !without.is_empty() {
        let message = format!(
            "GPUDirect is off on {}, so data is staged through host memory: nvidia_peermem is not loaded, and {}",
            text::list(without),
            if settings.dma_buf { "dma-buf is not supported" } else { "NCCL_DMABUF_ENABLE=0" }
        );
        findings.add(Warning, "gpudirect", message, GPUDIRECT_FIX);
    }
}

fn check_transport(survey: &Survey, settings: &Settings, findings: &mut Findings) {
    let rdma_fix = match () {
        () if settings.ib_disable => "Unset NCCL_IB_DISABLE. To use TCP, set BRAID_TRANSPORT=tcp",
        () if survey.kernel_devices.is_empty() => {
            "If the node has an RDMA NIC, load its driver. Otherwise set BRAID_TRANSPORT=tcp on every node"
        }
        () => {
            "Install libibverbs and its providers, pass /dev/infiniband into the container, and see that \
             NCCL_IB_HCA selects a port that is up. To use TCP, set BRAID_TRANSPORT=tcp on every node"
        }
    };
    if let Some(failure) = &survey.failure {
        let (topic, fix) = match survey.interfaces.is_empty() {
            true => ("interface", "Name one of those in NCCL_SOCKET_IFNAME, or unset it"),
            false => ("transport", rdma_fix),
        };
        findings.add(Error, topic, format!("the plugins will not start: {failure}"), fix);
    } else if let Some(why) = survey.no_rdma.as_ref().filter(|_| survey.fell_back(settings)) {
        // A NIC that is there and cannot be used is a fault.
        let is_meant = survey.kernel_devices.is_empty() || settings.ib_disable;
        let message = format!("Braid will fall back to TCP, which is far slower than RDMA: {why}");
        findings.add(if is_meant { Warning } else { Error }, "transport", message, rdma_fix);
    }
}

fn check_port(port: &Port, settings: &Settings, findings: &mut Findings) {
    let name = port.name();
    let leave_out =
        format!("or leave it out with NCCL_IB_HCA=^={}:{}", port.device.trim_end_matches("_dma"), port.port);
    if port.index.is_none() {
        let message = format!("{name} is down, so NCCL numbers the devices without it");
        return findings.add(
            Warning,
            "port",
            message,
            format!("Check its cable and its switch port, {leave_out}"),
        );
    }
    if let Some(problem) = &port.problem {
        let message = format!("NCCL lists {name}, but connections on it will fail: {problem}");
        let fix = match port.gids.is_empty() {
            true => format!("Give its interface an address in this network namespace, {leave_out}"),
            false => "Unset that variable, so that each port takes its best GID".into(),
        };
        findings.add(Error, "gid", message, fix);
    }
    let is_roce = port.link_layer == "RoCE";
    if let Some(gid) = port.gid().filter(|gid| is_roce && (gid.is_link_local || gid.roce_version == Some(1)))
    {
        let kind = if gid.is_link_local { "link-local" } else { "RoCE v1" };
        let message =
            format!("{name} uses GID {} {}, which is {kind} and crosses no router", gid.index, gid.address);
        let fix = match port.gids.iter().find(|it| !it.is_link_local && it.roce_version == Some(2)) {
            Some(better) => format!(
                "Unset NCCL_IB_GID_INDEX and the GID filters, so that Braid takes GID {}",
                better.index
            ),
            None => "Unless all nodes share one switch segment, give its interface an IP address".into(),
        };
        findings.add(Warning, "gid", message, fix);
    }
    if let Some(mtu) = port.mtu.filter(|&mtu| mtu < 4096) {
        let fix = match is_roce {
            true => "Raise the MTU of its interface and of the switches to 4200 or more, on every node",
            false => "Raise the MTU of its partition in the subnet manager",
        };
        findings.add(Note, "mtu", format!("{name} has an MTU of {mtu}, and 4096 is faster"), fix);
    }
    if let Some(class) = port.forced_traffic_class {
        let asked = [settings.traffic_class, settings.offer_traffic_class, settings.one_sided_traffic_class];
        let severity = if asked.iter().flatten().any(|&it| it != class) { Warning } else { Note };
        let message = format!("the host forces traffic class {class} on {name}, whatever NCCL_IB_TC says");
        let fix = format!(
            "Set NCCL_IB_TC={class}, so that queue pairs which the override misses get that class too; or clear \
             /sys/class/infiniband/{}/tc/{}/traffic_class",
            port.device.trim_end_matches("_dma"),
            port.port
        );
        findings.add(severity, "traffic-class", message, fix);
    }
    for feature in &port.missing_features {
        let message =
            format!("the verbs libraries are too old for {feature}, so Braid does without that one feature");
        findings.add(Note, "libraries", message, "If you need it, install a newer rdma-core");
    }
    if port.device.starts_with("mlx5") && !port.is_mlx5 {
        let message = "libmlx5 did not load, so there is no bond port affinity, Data Direct or GDAKI";
        findings.add(Note, "libraries", message, "Put libmlx5.so.1 on the loader's path");
    }
    port.bond.iter().for_each(|bond| check_bond(bond, findings));
}

fn check_bond(bond: &Bond, findings: &mut Findings) {
    if bond.is_degraded {
        let idle = bond
            .members
            .iter()
            .filter(|it| it.state != "up")
            .map(|it| format!("{} is {}", it.name, it.state));
        let message = format!("bond {} is degraded: {}", bond.name, text::list(idle));
        findings.add(
            Warning,
            "bond",
            message,
            "Check that member's cable, and that the switch has it in the same LAG",
        );
    } else if bond.mode == "active-backup" {
        let message = format!("bond {} is in active-backup mode, so one member carries all", bond.name);
        findings.add(
            Note,
            "bond",
            message,
            "To use every member, put the bond and the switch in 802.3ad mode",
        );
    }
}

/// Gives the limit.
pub fn check_locked_memory(survey: &Survey, findings: &mut Findings) -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    if uses_rdma(survey) {
        let (severity, effect) = match (may_lock_all(), limit < TOO_LITTLE_LOCKED) {
            (true, _) => (Note, "this process has CAP_IPC_LOCK, but a job without it cannot register more"),
            (false, true) => (Error, "NCCL's buffers cannot be registered"),
            (false, false) => (Warning, "a job cannot register more host memory than that"),
        };
        let fix = "Set `ulimit -l unlimited` for the job: `--ulimit memlock=-1` in Docker, the IPC_LOCK capability in \
                   Kubernetes, LimitMEMLOCK=infinity for slurmd";
        findings.add(
            severity,
            "locked-memory",
            format!("locked memory is limited to {}: {effect}", text::size(limit)),
            fix,
        );
    }
    Some(limit)
}

/// The capability counts only in the first user namespace, which maps every id.
fn may_lock_all() -> bool {
    let read = |name| fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
    let held = read("status")
        .lines()
        .find_map(|it| u64::from_str_radix(it.strip_prefix("CapEff:")?.trim(), 16).ok());
    held.is_some_and(|held| held >> CAP_IPC_LOCK & 1 == 1) && read("uid_map").contains(&u32::MAX.to_string())
}

/// Gives where GIN's threads would run, for each device.
pub fn check_numa(survey: &Survey, findings: &mut Findings) -> BTreeMap<String, String> {
    let devices: Vec<_> = match uses_rdma(survey) {
        true => survey.listed().map(|port| (&port.device, port.pci_path.as_deref())).collect(),
        false => survey.interfaces.iter().map(|interface| (&interface.name, None)).collect(),
    };
    let mut places = BTreeMap::new();
    for (device, pci_path) in devices {
        let place = match Placement::find(device, pci_path, true) {
            Placement::Anywhere(why) if why.ends_with("has no NUMA node") => "no NUMA node".into(),
            Placement::Anywhere(why) => {
                let fix = "If this rank uses that NIC, bind it to the NIC's node, as with srun --cpu-bind or numactl";
                findings.add(Note, "numa", format!("no allowed CPU is near {device}: {why}"), fix);
                "no allowed CPU is near".into()
            }
            near => near.to_string().trim_start_matches("on ").to_owned(),
        };
        places.insert(device.clone(), place);
    }
    places
}
