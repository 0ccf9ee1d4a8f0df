//! The RDMA devices that NCCL sees: ports, and fusions of them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use braid_ffi::verbs::AsyncEvent;
use nccl_plugin_api::net::Properties;
use parking_lot::Mutex;

use super::Gid;
use super::discovery::discover;
use super::port::{Nic, Port};
use crate::joined;
use crate::settings::Settings;

/// Any of these shows a module that lets the NIC register GPU memory by address.
const PEER_MEMORY_FILES: [&str; 3] = [
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
    "/sys/module/nvidia_peermem/version",
];
/// Marks the plane of a fused device, whose lower bits are its members' planes in order of appearance.
const FUSED_PLANE: i16 = 1 << 14;

pub(crate) struct Inventory {
    /// Those that NCCL sees, and then the spares.
    pub ports: Vec<Arc<Port>>,
    listed: usize,
    fused: Mutex<Vec<Vec<usize>>>,
    peer_memory: bool,
    merge_vfs: bool,
    /// Our ports, each with an address of a peer that it has reached.
    reached: Mutex<HashSet<(usize, [u8; 16])>>,
}

/// A change that links should hear of.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PortNews {
    Down(usize),
    /// A port came up or changed its addresses.
    Changed,
}

impl Inventory {
    pub fn find(settings: &Settings) -> Result<Self, String> {
        let found = discover(settings)?;
        for port in &found.listed {
            if let Err(why) = port.address(settings) {
                log::warn!("{port} is listed, as NCCL lists it, but connections on it will fail: {why}");
            }
        }
        Ok(Self {
            listed: found.listed.len(),
            ports: found.listed.into_iter().chain(found.spare).map(Arc::new).collect(),
            fused: Mutex::default(),
            peer_memory: PEER_MEMORY_FILES.iter().any(|file| Path::new(file).exists()),
            merge_vfs: settings.merge_vfs,
            reached: Mutex::default(),
        })
    }

    pub fn nics(&self) -> impl Iterator<Item = &Arc<Nic>> {
        let is_first = |&(index, port): &(usize, &Arc<Port>)| {
            self.ports[..index].iter().all(|earlier| !Arc::ptr_eq(&earlier.nic, &port.nic))
        };
        self.ports.iter().enumerate().filter(is_first).map(|(_, port)| &port.nic)
    }

    pub fn devices(&self) -> usize {
        self.listed + self.fused.lock().len()
    }

    /// The ports of a device.
    pub fn members(&self, device: usize) -> Vec<usize> {
        device.checked_sub(self.listed).map_or_else(|| vec![device], |index| self.fused.lock()[index].clone())
    }

    pub fn name(&self, device: usize) -> String {
        joined(self.members(device).iter().map(|&member| self.ports[member].name()), "+")
    }

    pub fn note_reached(&self, port: usize, peer: Option<Gid>) {
        self.reached.lock().extend(peer.map(|peer| (port, peer.0)));
    }

    pub fn has_reached(&self, port: usize, peer: Option<Gid>) -> bool {
        peer.is_some_and(|peer| self.reached.lock().contains(&(port, peer.0)))
    }

    pub fn fuse(&self, members: &[usize], settings: &Settings) -> Option<usize> {
        let ports: Vec<_> =
            members.iter().map(|&it| self.ports[..self.listed].get(it)).collect::<Option<_>>()?;
        let names = joined(ports.iter().map(|port| port.details()), " and ");
        let first = ports[0];
        // Functions on a root bus get the same path when their numbers are masked, whatever card they are on.
        let on_root_bus = |port: &Port| {
            let bus = port.nic.pci_path.as_deref().and_then(Path::parent).and_then(Path::file_name);
            bus.is_some_and(|name| name.as_encoded_bytes().starts_with(b"pci"))
        };
        let unrelated = |port: &&Arc<Port>| {
            on_root_bus(port) && port.nic.limits.system_guid != first.nic.limits.system_guid
        };
        if ports.len() > 1 && !settings.merge_nics {
            log::info!("not fusing {names}: NCCL_IB_MERGE_NICS=0");
        } else if ports.iter().any(|port| port.link_layer != first.link_layer) {
            log::warn!("not fusing {names}: their link layers differ; select one kind with NCCL_IB_HCA");
        } else if settings.force_merge.is_none()
            && settings.merge_level.is_none()
            && ports.iter().any(unrelated)
        {
            log::info!(
                "not fusing {names}: they share only a root bus; NCCL_NET_FORCE_MERGE fuses them anyway"
            );
        } else {
            let mut fused = self.fused.lock();
            fused.push(members.to_vec());
            return Some(self.listed + fused.len() - 1);
        }
        None
    }

    pub fn describe(&self, device: usize, properties: &mut Properties) {
        let members = self.members(device);
        let ports = || members.iter().map(|&member| &self.ports[member]);
        let first = &self.ports[members[0]];
        let own_wire = |&(index, &member): &(usize, &usize)| {
            members[..index].iter().all(|&earlier| self.wire_owner(earlier) != self.wire_owner(member))
        };
        let wires = members.iter().enumerate().filter(own_wire);
        properties.speed_mbps = wires.map(|(_, &member)| self.ports[member].speed_mbps()).sum();
        properties.pci_path = self.topology_path(first);
        properties.guid = first.nic.limits.system_guid;
        properties.port = self.topology_port(self.wire_owner(members[0]));
        properties.device_memory = self.peer_memory;
        properties.dma_buf = ports().all(|port| port.nic.dma_buf);
        properties.registration_is_global = true;
        properties.force_flush = ports().any(|port| port.data_direct.is_some());
        properties.max_connections = first.nic.limits.queue_pairs;
        properties.rail = first.rail.filter(|_| ports().all(|port| port.rail == first.rail));
        properties.plane = match members.len() {
            1 => first.plane,
            _ => Some(
                ports().fold(FUSED_PLANE, |planes, port| planes | 1 << self.plane_index(port.plane).min(13)),
            ),
        };
        properties.members = members;
    }

    /// The first listed port that sends on the same wire: a virtual function shares its physical function's.
    fn wire_owner(&self, index: usize) -> usize {
        let wire = |port: &Port| {
            let function = port.nic.physical_function.clone().or(port.nic.pci_path.clone())?;
            Some((function, port.number, port.data_direct.is_some()))
        };
        let ours = wire(&self.ports[index]);
        self.ports[..index].iter().position(|port| ours.is_some() && wire(port) == ours).unwrap_or(index)
    }

    /// The PCI path with the function's number masked, so that NCCL takes a card's ports for one device.
    fn topology_path(&self, port: &Port) -> Option<PathBuf> {
        if port.data_direct.is_some() {
            return port.data_direct.clone();
        }
        let mut path = port.nic.pci_path.as_ref()?.to_string_lossy().into_owned().into_bytes();
        for from_end in if self.merge_vfs { &[1, 3, 4][..] } else { &[1] } {
            let index = path.len().checked_sub(*from_end)?;
            path[index] = b'0';
        }
        String::from_utf8(path).ok().map(PathBuf::from)
    }

    /// Cards call each of their ports 1, so the ports listed before on the same card are added.
    fn topology_port(&self, index: usize) -> u32 {
        let card = |port: &Port| {
            let path = self.topology_path(port)?.into_os_string().into_encoded_bytes();
            Some(path[..path.len().saturating_sub(if self.merge_vfs { 4 } else { 1 })].to_vec())
        };
        let (port, ours) = (&self.ports[index], card(&self.ports[index]));
        let earlier = self.ports[..index].iter().filter(|it| ours.is_some() && card(it) == ours);
        earlier.fold(port.number.into(), |number, _| number + 1)
    }

    fn plane_index(&self, plane: Option<i16>) -> usize {
        let mut planes = vec![None];
        for port in &self.ports[..self.listed] {
            if !planes.contains(&port.plane) {
                planes.push(port.plane);
            }
        }
        planes.iter().position(|&it| it == plane).unwrap_or(0)
    }

    pub fn summary(&self, settings: &Settings) -> String {
        let listed = &self.ports[..self.listed];
        let with_dma_buf = listed.iter().filter(|port| port.nic.dma_buf).count();
        let dma_buf = match with_dma_buf == listed.len() {
            true => "dma-buf".to_owned(),
            false => format!("dma-buf on {with_dma_buf} of {} ports", listed.len()),
        };
        let route = match (with_dma_buf > 0, self.peer_memory) {
            (true, true) => format!("by {dma_buf} or peer-memory module"),
            (true, false) => format!("by {dma_buf}"),
            (false, true) => "by peer-memory module".into(),
            (false, false) if settings.dma_buf => {
                "off (nvidia_peermem is not loaded, and dma-buf is not supported)".into()
            }
            (false, false) => "off (nvidia_peermem is not loaded, and NCCL_DMABUF_ENABLE=0)".into(),
        };
        let each = listed.iter().enumerate().map(|(index, port)| format!("[{index}]{}", port.details()));
        format!("GPUDirect {route}, devices {}", joined(each, ", "))
    }

    pub fn check_bonds(&self) {
        self.ports.iter().for_each(|port| port.check_bond());
    }

    /// Reads every device's events. An event may be old, so it is only a reason to look at the port.
    pub fn take_news(&self, settings: &Settings) -> Vec<PortNews> {
        let mut news = Vec::new();
        for nic in self.nics() {
            let ports = || self.ports.iter().enumerate().filter(|(_, port)| Arc::ptr_eq(&port.nic, nic));
            while let Some(event) = nic.context.next_event() {
                match event {
                    AsyncEvent::DeviceFatal => {
                        log::warn!("{} reported a fatal device event; see dmesg", nic.name);
                        if settings.heed_fatal_events {
                            nic.failed.store(true, Ordering::Relaxed);
                            news.extend(ports().map(|(index, _)| PortNews::Down(index)));
                        }
                    }
                    AsyncEvent::PortChanged(number) => {
                        for (index, port) in ports().filter(|(_, port)| port.number == number) {
                            let _ = port.address(settings);
                            news.push(if port.is_active() {
                                PortNews::Changed
                            } else {
                                PortNews::Down(index)
                            });
                        }
                    }
                    // Its strand hears of it through flushed work, or through silence.
                    AsyncEvent::QueuePairFailed(number) => {
                        log::info!("{}: queue pair {number} failed", nic.name)
                    }
                    AsyncEvent::CompletionQueueFailed => {
                        log::warn!("{}: a completion queue failed", nic.name)
                    }
                    AsyncEvent::Other => {}
                }
            }
        }
        for news in &news {
            if let PortNews::Down(index) = *news {
                self.ports[index].outages.fetch_add(1, Ordering::Relaxed);
            }
        }
        news
    }
}
