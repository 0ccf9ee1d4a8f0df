//! The counters of the host's RDMA ports, or of its interfaces if it has none.

use std::fs;
use std::path::{Path, PathBuf};

use braid_record::journal::Clock;
use braid_record::{Count, Metric, Nanos, Throughput};

use super::Finding;

/// Each of these is a command to the NIC's firmware, so they are read with every tenth sample only.
const FAULTS_EVERY: u32 = 10;
const PORT_FAULTS: [&str; 12] = [
    "counters/symbol_error",
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/port_rcv_errors",
    "counters/port_xmit_discards",
    "counters/port_xmit_wait",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/out_of_buffer",
    "hw_counters/out_of_sequence",
    "hw_counters/packet_seq_err",
    "hw_counters/np_ecn_marked_roce_packets",
    "hw_counters/rp_cnp_handled",
];
const INTERFACE_FAULTS: [&str; 5] = [
    "carrier_down_count",
    "statistics/rx_errors",
    "statistics/tx_errors",
    "statistics/rx_dropped",
    "statistics/tx_dropped",
];
const MOST_PORTS: usize = 128;

struct Port {
    name: String,
    /// The files of what is sent and received, and the bytes that each unit of them stands for.
    traffic: [PathBuf; 2],
    unit: u64,
    last: (Nanos, [u64; 2]),
    faults: Vec<(PathBuf, u64)>,
}

pub(super) struct Ports {
    ports: Vec<Port>,
    clock: Clock,
    rounds: u32,
}

fn number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

impl Port {
    fn open(
        name: &str,
        folder: &Path,
        traffic: [&str; 2],
        unit: u64,
        faults: &[&str],
        now: Nanos,
    ) -> Option<Self> {
        let traffic = traffic.map(|file| folder.join(file));
        let last = (now, [number(&traffic[0])?, number(&traffic[1])?]);
        let faults =
            faults.iter().map(|file| folder.join(file)).filter_map(|it| number(&it).map(|value| (it, value)));
        Some(Self { name: name.into(), traffic, unit, last, faults: faults.collect() })
    }

    fn of_interface(name: &str, folder: &Path, now: Nanos) -> Option<Self> {
        Self::open(name, folder, ["statistics/tx_bytes", "statistics/rx_bytes"], 1, &INTERFACE_FAULTS, now)
    }

    /// InfiniBand counts in words of four bytes. Some drivers count bytes themselves, and Soft-RoCE's interface does.
    fn of_rdma(name: &str, folder: &Path, class: &Path, now: Nanos) -> Option<Self> {
        Self::open(name, folder, ["counters/port_xmit_data", "counters/port_rcv_data"], 4, &PORT_FAULTS, now)
            .or_else(|| {
                Self::open(
                    name,
                    folder,
                    ["hw_counters/tx_bytes", "hw_counters/rx_bytes"],
                    1,
                    &PORT_FAULTS,
                    now,
                )
            })
            .or_else(|| {
                let interface = fs::read_to_string(folder.join("gid_attrs/ndevs/0")).ok()?;
                Self::of_interface(name, &class.join("net").join(interface.trim()), now)
            })
    }

    fn risen_faults(&mut self) -> Vec<Count> {
        let risen = |(path, last): &mut (PathBuf, u64)| {
            let now = number(path)?;
            let rise = now.saturating_sub(std::mem::replace(last, now));
            (rise > 0).then_some(Count { name: path.file_name()?.to_string_lossy().into_owned(), rise })
        };
        self.faults.iter_mut().filter_map(risen).collect()
    }
}

impl Ports {
    /// `class` is sysfs's folder of that name.
    pub fn find(class: &Path, clock: Clock, tell: &mut impl FnMut(Finding)) -> Self {
        let (rdma, net, mut ports) = (class.join("infiniband"), class.join("net"), Vec::new());
        for device in names_in(&rdma) {
            let folder = rdma.join(&device).join("ports");
            for number in names_in(&folder) {
                let name = format!("{device}:{number}");
                match Port::of_rdma(&name, &folder.join(number), class, clock.now()) {
                    Some(port) => ports.push(port),
                    None => {
                        tell(Finding::absent(Metric::NicPort, &name, "its driver shows no counters of bytes"))
                    }
                }
            }
        }
        if ports.is_empty() {
            // A container's host may have hundreds of virtual ones, which count only if there are no others.
            let (real, others): (Vec<_>, _) =
                names_in(&net).into_iter().partition(|it| net.join(it).join("device").exists());
            let names = if real.is_empty() { others } else { real };
            ports.extend(
                names.iter().filter_map(|name| Port::of_interface(name, &net.join(name), clock.now())),
            );
        }
        if ports.is_empty() {
            tell(Finding::absent(
                Metric::NicPort,
                "",
                format_args!("{} shows no port with counters", class.display()),
            ));
        }
        for port in ports.drain(ports.len().min(MOST_PORTS)..) {
            tell(Finding::absent(
                Metric::NicPort,
                &port.name,
                format_args!("only {MOST_PORTS} ports are sampled"),
            ));
        }
        Self { ports, clock, rounds: 0 }
    }

    pub fn sample(&mut self, is_last: bool, tell: &mut impl FnMut(Finding)) {
        self.rounds += 1;
        for port in &mut self.ports {
            let [Some(sent), Some(received)] = port.traffic.each_ref().map(|path| number(path)) else {
                tell(Finding::absent(Metric::NicPort, &port.name, "its counters can no longer be read"));
                continue;
            };
            let stop = self.clock.now();
            let (start, before) = std::mem::replace(&mut port.last, (stop, [sent, received]));
            // A counter that fell was reset.
            let rise = |now: u64, before| now.saturating_sub(before).saturating_mul(port.unit);
            let (sent_bytes, received_bytes) = (rise(sent, before[0]), rise(received, before[1]));
            let faults = if is_last || self.rounds.is_multiple_of(FAULTS_EVERY) {
                port.risen_faults()
            } else {
                Vec::new()
            };
            let (metric, device) = (Metric::NicPort, port.name.clone());
            tell(Finding::Sample(Throughput {
                metric,
                device,
                start,
                stop,
                sent_bytes,
                received_bytes,
                faults,
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sets files, samples, and gives what is said of each device.
    fn told(before: &[(&str, &str)], after: &[(&str, &str)]) -> Vec<String> {
        let (class, mut told) = (tempfile::tempdir().unwrap(), Vec::new());
        let set = |files: &[(&str, &str)]| {
            for (path, text) in files.iter().map(|(path, text)| (class.path().join(path), text)) {
                fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, text)).unwrap();
            }
        };
        let mut tell = |finding| {
            told.push(match finding {
                Finding::Sample(it) => {
                    let faults: String =
                        it.faults.iter().map(|it| format!(" {}+{}", it.name, it.rise)).collect();
                    format!("{} {} {}{faults}", it.device, it.sent_bytes, it.received_bytes)
                }
                Finding::Absent { device, reason, .. } => format!("{device}: {reason}"),
            });
        };
        set(before);
        let mut ports = Ports::find(class.path(), Clock::start(), &mut tell);
        set(after);
        ports.sample(true, &mut tell);
        told
    }

    #[test]
    fn each_rdma_port_gives_its_bytes_and_faults_or_a_reason() {
        let counters = |sent, received, downed, soft| {
            [
                ("infiniband/mlx5_0/ports/1/counters/port_xmit_data", sent),
                ("infiniband/mlx5_0/ports/1/counters/port_rcv_data", received),
                ("infiniband/mlx5_0/ports/1/counters/link_downed", downed),
                ("infiniband/mlx5_0/ports/1/counters/symbol_error", "9"),
                ("infiniband/odd0/ports/1/state", "4: ACTIVE"),
                ("infiniband/rxe0/ports/1/gid_attrs/ndevs/0", "eth1\n"),
                ("net/eth1/statistics/tx_bytes", soft),
                ("net/eth1/statistics/rx_bytes", "5"),
            ]
        };
        assert_eq!(
            told(&counters("100\n", "10\n", "1", "0"), &counters("350\n", "11\n", "3", "77")),
            ["odd0:1: its driver shows no counters of bytes", "mlx5_0:1 1000 4 link_downed+2", "rxe0:1 77 0"]
        );
    }

    #[test]
    fn without_rdma_interfaces_are_counted_and_without_either_that_is_said() {
        let bytes = |sent| [("net/eth0/statistics/tx_bytes", sent), ("net/eth0/statistics/rx_bytes", "0")];
        assert_eq!(told(&bytes("1"), &bytes("43")), ["eth0 42 0"]);
        assert!(told(&[], &[])[0].ends_with("shows no port with counters"));
    }
}
