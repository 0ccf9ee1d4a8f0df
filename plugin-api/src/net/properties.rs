//! What a plugin says of its devices, and what NCCL says of its traffic.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use super::MAX_GROUP;
use crate::sys::net as sys;
use crate::{Error, ErrorKind, Result};

/// A device, as NCCL's topology search sees it. Start from [`Properties::new`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Properties {
    /// Keys the device in NCCL's topology, across all kinds of plugin.
    pub name: String,
    /// The resolved sysfs path of its PCI function. Without one it hangs off the first CPU.
    pub pci_path: Option<PathBuf>,
    /// Devices equal in this and in `port` share one port's bandwidth.
    pub guid: u64,
    /// See `guid`.
    pub port: u32,
    /// Its speed in Mbit/s.
    pub speed_mbps: u32,
    /// Its latency in microseconds; zero if unknown.
    pub latency_us: f32,
    /// Whether it registers device memory by address.
    pub device_memory: bool,
    /// Whether it registers device memory by dma-buf.
    pub dma_buf: bool,
    /// Whether a registration holds for every connection on the device.
    pub registration_is_global: bool,
    /// Whether every receive into device memory needs a flush.
    pub force_flush: bool,
    /// How many connections it can hold.
    pub max_connections: u32,
    /// How many buffers one receive may group, from 1 to [`MAX_GROUP`].
    pub max_group: usize,
    /// The physical devices in it; empty means itself alone.
    pub members: Vec<usize>,
    /// Its rail, if known.
    pub rail: Option<i16>,
    /// Its plane, if known.
    pub plane: Option<i16>,
}

impl Properties {
    /// A 10 Gbit/s device for host memory, with no grouped receives.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            pci_path: None,
            guid: 0,
            port: 0,
            speed_mbps: 10_000,
            latency_us: 0.0,
            device_memory: false,
            dma_buf: false,
            registration_is_global: false,
            force_flush: false,
            max_connections: 65_536,
            max_group: 1,
            members: Vec::new(),
            rail: None,
            plane: None,
        }
    }

    fn members<const N: usize>(&self, device: usize) -> Result<sys::VDeviceProps<N>> {
        let members = if self.members.is_empty() { &[device][..] } else { &self.members };
        if members.len() > N || !(1..=MAX_GROUP).contains(&self.max_group) {
            let (name, count, group) = (&self.name, members.len(), self.max_group);
            return Err(Error::new(
                ErrorKind::Internal,
                format_args!(
                    "{name} has {count} members and groups of {group}; the limits are {N} and {MAX_GROUP}"
                ),
            ));
        }
        let devs = std::array::from_fn(|index| members.get(index).copied().map_or(0, int));
        Ok(sys::VDeviceProps { ndevs: int(members.len()), devs })
    }
}

pub(crate) fn int(value: impl TryInto<c_int>) -> c_int {
    value.try_into().unwrap_or(c_int::MAX)
}

/// NCCL keeps these pointers until it unloads the library, so each distinct string is kept once, for good.
fn intern(text: &[u8]) -> Result<*const c_char> {
    static STRINGS: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let text = CString::new(text).map_err(|error| Error::new(ErrorKind::Internal, error))?;
    let mut strings = STRINGS.lock().unwrap_or_else(PoisonError::into_inner);
    strings.insert(text.clone());
    Ok(strings.get(&text).map_or(std::ptr::null(), |kept| kept.as_ptr()))
}

/// One version of the C properties.
pub(crate) trait RawProperties: Sized {
    fn new(device: usize, from: &Properties) -> Result<Self>;
}

macro_rules! raw_properties {
    ($raw:ident, $from:ident => { $($field:ident: $value:expr),* }) => {
        impl RawProperties for sys::$raw {
            fn new(device: usize, $from: &Properties) -> Result<Self> {
                Ok(Self {
                    name: intern($from.name.as_bytes())?,
                    pci_path: match &$from.pci_path {
                        Some(path) => intern(path.as_os_str().as_encoded_bytes())?,
                        None => std::ptr::null(),
                    },
                    guid: $from.guid,
                    ptr_support: sys::PTR_HOST
                        | if $from.device_memory { sys::PTR_CUDA } else { 0 }
                        | if $from.dma_buf { sys::PTR_DMABUF } else { 0 },
                    reg_is_global: $from.registration_is_global.into(),
                    force_flush: $from.force_flush.into(),
                    speed: int($from.speed_mbps),
                    port: int($from.port),
                    latency: $from.latency_us,
                    max_comms: int($from.max_connections),
                    max_recvs: int($from.max_group),
                    net_device_type: 0,
                    net_device_version: 0,
                    v_props: $from.members(device)?,
                    // NCCL's own ceilings. It never splits on the first, and uses the second for CollNet only.
                    max_p2p_bytes: 1 << 40,
                    max_coll_bytes: 512 << 20,
                    $($field: $value,)*
                })
            }
        }
    };
}

raw_properties!(PropertiesV10, from => {});
raw_properties!(PropertiesV11, from => { max_multi_request_size: 1 });
raw_properties!(PropertiesV12, from => {
    max_multi_request_size: 1, rail_id: from.rail.unwrap_or(-1), plane_id: from.plane.unwrap_or(-1)
});

/// The communicator that a call is made for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// The communicator's hash, equal on all its ranks; zero under table v10.
    pub communicator: u64,
    /// The traffic class that the application asked for. Its meaning is the plugin's to define.
    pub traffic_class: Option<u32>,
}

impl Config {
    pub(super) fn new(communicator: u64, raw: Option<&sys::CommConfig>) -> Self {
        Self { communicator, traffic_class: raw.and_then(|raw| raw.traffic_class.try_into().ok()) }
    }
}

/// How many peers and flows NCCL expects in one direction; `None` where it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flows {
    /// The fewest peers at once.
    pub min_peers: Option<u32>,
    /// The most peers at once.
    pub max_peers: Option<u32>,
    /// The fewest flows to each.
    pub min_per_peer: Option<u32>,
    /// The most flows to each.
    pub max_per_peer: Option<u32>,
}

/// The traffic that NCCL expects next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hints {
    /// Outgoing flows.
    pub send: Flows,
    /// Incoming flows.
    pub receive: Flows,
    /// A bit for each of NCCL's operations.
    pub operations: Option<u32>,
    /// A bit for each of its algorithms.
    pub algorithms: Option<u32>,
    /// A bit for each of its protocols.
    pub protocols: Option<u32>,
}

impl Hints {
    pub(super) fn new(raw: &sys::NetAttr) -> Self {
        let flows = |raw: &sys::CommAttr| Flows {
            min_peers: raw.min_concurrent_peers.try_into().ok(),
            max_peers: raw.max_concurrent_peers.try_into().ok(),
            min_per_peer: raw.min_flows_per_peer.try_into().ok(),
            max_per_peer: raw.max_flows_per_peer.try_into().ok(),
        };
        let known = |mask| (mask != u32::MAX).then_some(mask);
        Self {
            send: flows(&raw.send_comm_attr),
            receive: flows(&raw.recv_comm_attr),
            operations: known(raw.op),
            algorithms: known(raw.algo),
            protocols: known(raw.proto),
        }
    }
}
