//! Networks to build, shape and break inside the guest.
//!
//! Give one rank the even devices and the other the odd ones: traffic from a device to itself skips the
//! wire, and rails cannot reach each other. Unshaped, the guest's timing is noise; at 64 Mbit/s or less it
//! is bound by the wire, so ratios hold.

use std::fs;
use std::io::Write;
use std::net::Ipv4Addr;
use std::ops::Sub;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{is_inside, system_command};
use crate::process;

/// Fits a RoCE packet with 4096 bytes of payload.
const MTU: u32 = 4200;

/// A Soft-RoCE device.
#[derive(Clone, Debug)]
pub struct Device {
    /// The name for `NCCL_IB_HCA`.
    pub name: String,
    /// The network interface under it.
    pub interface: String,
    /// The address that it was made with.
    pub address: Ipv4Addr,
}

/// One end of a wire. Its rate and its loss apply to what it sends.
#[derive(Debug)]
pub struct End {
    /// The network interface.
    pub interface: String,
    mbit: Option<u32>,
    lossy: bool,
}

/// A pair of virtual Ethernet interfaces.
#[derive(Debug)]
pub struct Wire {
    pub ends: [End; 2],
}

/// Two devices and the wire between them.
#[derive(Debug)]
pub struct Rail {
    pub devices: [Device; 2],
    pub wire: Wire,
}

/// Two devices, each on a bond that hashes flows onto two wires by address and port.
#[derive(Debug)]
pub struct Bond {
    pub devices: [Device; 2],
    pub members: [Wire; 2],
}

/// A way to lose a wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Drops every packet both ways, with the link still up.
    Silent,
    /// The same for what one end sends.
    SilentFrom(usize),
    /// Takes the link down. End 1 goes down, and end 0 loses its carrier.
    Unplug,
}

/// Packets and bytes through an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub sent_packets: u64,
    pub sent_bytes: u64,
    pub received_packets: u64,
    pub received_bytes: u64,
}

/// Makes `count` rails. Rail r joins `rxe(2r)` on `v(2r)`, 10.0.r.1, to `rxe(2r+1)` on `v(2r+1)`, 10.0.r.2.
pub fn rails(count: usize) -> Result<Vec<Rail>> {
    prepare()?;
    let rail = |rail: usize| {
        let wire = Wire::add([0, 1].map(|side| format!("v{}", 2 * rail + side)))?;
        let device = |side: usize| {
            Device::add(2 * rail + side, &wire.ends[side].interface, &format!("10.0.{rail}.{}", side + 1))
        };
        Ok(Rail { devices: [device(0)?, device(1)?], wire })
    };
    (0..count).map(rail).collect()
}

/// Makes the next two devices, on `bond0`, 10.1.0.1, and `bond1`, 10.1.0.2. Member m joins `am` to `bm`.
///
/// Any [`rails`] come first.
pub fn bond() -> Result<Bond> {
    prepare()?;
    run("modprobe", "bonding max_bonds=0")?;
    let member = |member| Wire::add([format!("a{member}"), format!("b{member}")]);
    let members = [member(0)?, member(1)?];
    let first = fs::read_dir("/sys/class/infiniband")?.count();
    let device = |side: usize| {
        let bond = format!("bond{side}");
        ip(&format!(
            "link add {bond} mtu {MTU} type bond mode balance-xor xmit_hash_policy layer3+4 miimon 50"
        ))?;
        for wire in &members {
            ip(&format!("link set {} master {bond}", wire.ends[side].interface))?;
        }
        Device::add(first + side, &bond, &format!("10.1.0.{}", side + 1))
    };
    Ok(Bond { devices: [device(0)?, device(1)?], members })
}

/// The `NCCL_IB_HCA` that selects exactly these devices.
pub fn selection<'a>(devices: impl IntoIterator<Item = &'a Device>) -> String {
    format!("={}", devices.into_iter().map(|device| device.name.as_str()).collect::<Vec<_>>().join(","))
}

/// The bytes that the loopback interface has carried.
pub fn loopback_bytes() -> Result<u64> {
    read_number("/sys/class/net/lo/statistics/tx_bytes".into())
}

/// Runs `ip` with these words, in the caller's network namespace.
pub fn ip(words: &str) -> Result<()> {
    run("ip", words)
}

fn run(program: &str, words: &str) -> Result<()> {
    process::output(system_command(program).args(words.split_whitespace())).map(drop)
}

/// Both ends of a wire are in one namespace, so each must accept packets from this host's own addresses.
fn prepare() -> Result<()> {
    ensure!(is_inside(), "the lab's networks are made only inside the guest");
    for (setting, value) in [
        ("ipv4/conf/all/accept_local", "1"),
        ("ipv4/conf/all/arp_ignore", "1"),
        ("ipv6/conf/default/accept_dad", "0"),
    ] {
        fs::write(format!("/proc/sys/net/{setting}"), value)?;
    }
    Ok(())
}

fn read_number(path: String) -> Result<u64> {
    Ok(fs::read_to_string(&path).with_context(|| format!("could not read {path}"))?.trim().parse()?)
}

impl Device {
    fn add(index: usize, interface: &str, address: &str) -> Result<Self> {
        let name = format!("rxe{index}");
        ip(&format!("addr add {address}/24 dev {interface}"))?;
        ip(&format!("link set {interface} up"))?;
        run("rdma", &format!("link add {name} type rxe netdev {interface}"))?;
        Ok(Self { name, interface: interface.to_owned(), address: address.parse()? })
    }

    /// The GID slot that holds its address.
    pub fn gid_slot(&self) -> Option<u8> {
        let read =
            |slot| fs::read_to_string(format!("/sys/class/infiniband/{}/ports/1/gids/{slot}", self.name));
        (0..16)
            .find(|slot| read(*slot).is_ok_and(|gid| gid.trim().parse() == Ok(self.address.to_ipv6_mapped())))
    }

    /// The RDMA packets that it has sent. Unlike an interface's counters, this leaves out TCP.
    pub fn sent_packets(&self) -> Result<u64> {
        self.counter("sent_pkts")
    }

    /// The RDMA packets that it has received.
    pub fn received_packets(&self) -> Result<u64> {
        self.counter("rcvd_pkts")
    }

    fn counter(&self, name: &str) -> Result<u64> {
        // The kernel serves a reading for 10 ms before it takes another.
        std::thread::sleep(Duration::from_millis(20));
        read_number(format!("/sys/class/infiniband/{}/ports/1/hw_counters/{name}", self.name))
    }
}

impl Rail {
    /// From now on, TCP between the rail's two addresses crosses its wire. Both are this host's, so it would not.
    ///
    /// Only one rail of a guest can be routed so.
    pub fn route_tcp_over_the_wire(&self) -> Result<()> {
        // The rule that delivers locally must come after ours.
        ip("rule add pref 100 lookup local")?;
        ip("rule del pref 0")?;
        for (from, to) in [(&self.devices[0], &self.devices[1]), (&self.devices[1], &self.devices[0])] {
            ip(&format!("route add {} dev {} src {} table 10", to.address, from.interface, from.address))?;
        }
        ip("rule add pref 10 iif lo ipproto tcp lookup 10")
    }
}

impl Wire {
    fn add(names: [String; 2]) -> Result<Self> {
        ip(&format!("link add {} mtu {MTU} type veth peer name {} mtu {MTU}", names[0], names[1]))?;
        // A cable keeps packets in order. Left to the CPU that sent each, they overtake, and RoCE then resends.
        for name in &names {
            fs::write(format!("/sys/class/net/{name}/queues/rx-0/rps_cpus"), "1")?;
        }
        Ok(Self { ends: names.map(|interface| End { interface, mbit: None, lossy: false }) })
    }

    /// Limits both ways to `mbit` Mbit/s, or lifts the limit.
    pub fn set_rate(&mut self, mbit: Option<u32>) -> Result<()> {
        self.ends.iter_mut().for_each(|end| end.mbit = mbit);
        shape(&self.ends)
    }

    /// Loses the wire.
    pub fn cut(&mut self, cut: Cut) -> Result<()> {
        self.set_cut(cut, true)
    }

    /// Undoes `cut`.
    pub fn restore(&mut self, cut: Cut) -> Result<()> {
        self.set_cut(cut, false)
    }

    fn set_cut(&mut self, cut: Cut, on: bool) -> Result<()> {
        let ends = match cut {
            Cut::Silent => &mut self.ends[..],
            Cut::SilentFrom(end) => &mut self.ends[end..=end],
            Cut::Unplug => {
                return ip(&format!(
                    "link set {} {}",
                    self.ends[1].interface,
                    if on { "down" } else { "up" }
                ));
            }
        };
        ends.iter_mut().for_each(|end| end.lossy = on);
        shape(ends)
    }

    /// The bytes that have crossed from end 0 to end 1, headers included.
    pub fn carried(&self) -> Result<u64> {
        Ok(self.ends[0].counters()?.sent_bytes)
    }
}

impl End {
    /// What has crossed so far, headers included. Dropped packets do not count.
    pub fn counters(&self) -> Result<Counters> {
        let read = |name| read_number(format!("/sys/class/net/{}/statistics/{name}", self.interface));
        Ok(Counters {
            sent_packets: read("tx_packets")?,
            sent_bytes: read("tx_bytes")?,
            received_packets: read("rx_packets")?,
            received_bytes: read("rx_bytes")?,
        })
    }
}

/// One `tc` does all the ends, so that they change together: a program takes long to start here.
fn shape(ends: &[End]) -> Result<()> {
    let mut batch = tempfile::NamedTempFile::new()?;
    for End { interface, mbit, lossy } in ends {
        // netem keeps a setting that is left out, and takes a rate of 0 for none.
        let (rate, loss) = (mbit.unwrap_or(0), if *lossy { 100 } else { 0 });
        writeln!(batch, "qdisc replace dev {interface} root netem limit 10000 rate {rate}mbit loss {loss}%")?;
    }
    process::output(system_command("tc").arg("-batch").arg(batch.path())).map(drop)
}

impl Sub for Counters {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            sent_packets: self.sent_packets - earlier.sent_packets,
            sent_bytes: self.sent_bytes - earlier.sent_bytes,
            received_packets: self.received_packets - earlier.received_packets,
            received_bytes: self.received_bytes - earlier.received_bytes,
        }
    }
}
