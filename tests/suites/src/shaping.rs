//! A loopback that caps each flow, as clouds do.

use std::io::Write;

use braid_rig::process;

/// Flows are told apart by 8 bits of their source port, so now and then two share a cap.
const CLASSES: u32 = 256;

/// Brings up `lo` with `link_mbps` in all, and `flow_mbps` for each flow. Call it in a new network namespace.
#[track_caller]
pub fn cap_flows(link_mbps: u32, flow_mbps: u32) {
    let links = process::output(process::command("ip").args(["-o", "link", "show", "up"])).unwrap();
    assert_eq!(links, "", "this network namespace is in use");
    process::output(process::command("ip").args(["link", "set", "lo", "up"])).unwrap();
    let burst = "burst 256k cburst 256k quantum 65536";
    let mut script = format!(
        "qdisc add dev lo root handle 1: htb
         class add dev lo parent 1: classid 1:1 htb rate {link_mbps}mbit {burst}
         filter add dev lo parent 1: prio 1 handle 2: protocol ip u32 divisor {CLASSES}
         filter add dev lo parent 1: prio 1 protocol ip u32 match u32 0 0 hashkey mask 0x01fe0000 at 20 link 2:\n"
    );
    for bucket in 0..CLASSES {
        let class = format!("1:{:x}", CLASSES + bucket);
        script += &format!(
            "class add dev lo parent 1:1 classid {class} htb rate 100kbit ceil {flow_mbps}mbit burst 2k cburst 256k quantum 65536
             filter add dev lo parent 1: prio 1 protocol ip u32 ht 2:{bucket:x}: match u32 0 0 flowid {class}\n"
        );
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(script.as_bytes()).unwrap();
    process::output(process::command("tc").arg("-batch").arg(file.path()))
        .expect("the kernel has the HTB queue and the u32 filter");
}
