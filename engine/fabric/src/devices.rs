//! The choice between RDMA and TCP, and the devices that NCCL sees.

use std::path::PathBuf;
use std::sync::Arc;

use braid_ffi::net::InterfaceAddress;
use braid_protocol::net::GROUP_SIZE;
use nccl_plugin_api::Result;
use nccl_plugin_api::net::Properties;

use crate::rdma::{Inventory, Port};
use crate::settings::{Settings, Transport};
use crate::{interfaces, joined, sysfs, system_error};

pub(crate) struct Devices {
    /// Under TCP, the devices. Under RDMA, the first carries set-up.
    interfaces: Vec<InterfaceAddress>,
    rdma: Option<Inventory>,
    setup_stack: Stack,
}

/// An interface and those that it is built on, with the PCI function at the bottom.
pub(crate) struct Stack {
    pub interfaces: Vec<String>,
    pub pci_path: Option<PathBuf>,
}

impl Devices {
    pub fn find(settings: &Settings) -> Result<Self> {
        let interfaces = interfaces::choose(settings)?;
        let found = (settings.transport != Transport::Tcp).then(|| Inventory::find(settings));
        let rdma = match found.transpose() {
            Ok(rdma) => rdma,
            Err(reason) if settings.transport == Transport::Rdma => {
                return Err(system_error(format_args!(
                    "BRAID_TRANSPORT=rdma, but there is no RDMA: {reason}. Unless NCCL_NET=Braid is set, NCCL now \
                     tries its own transports"
                )));
            }
            Err(reason) => {
                log::warn!(
                    "falling back to TCP, which is far slower than RDMA: {reason}. BRAID_TRANSPORT=tcp accepts \
                     this, and BRAID_TRANSPORT=rdma forbids it"
                );
                None
            }
        };
        let stack: Vec<_> = sysfs::interface_and_lower(&interfaces[0].name).collect();
        let pci_path =
            stack.iter().find_map(|name| sysfs::interface(name).join("device").canonicalize().ok());
        Ok(Self { interfaces, rdma, setup_stack: Stack { interfaces: stack, pci_path } })
    }

    /// What set-up runs on under RDMA.
    pub fn setup_stack(&self) -> &Stack {
        &self.setup_stack
    }

    pub fn rdma(&self) -> Option<&Inventory> {
        self.rdma.as_ref()
    }

    pub fn ports(&self) -> &[Arc<Port>] {
        self.rdma.as_ref().map_or(&[], |rdma| &rdma.ports)
    }

    /// The interface that a device's connections are set up on.
    pub fn interface(&self, device: usize) -> &InterfaceAddress {
        &self.interfaces[if self.rdma.is_some() { 0 } else { device }]
    }

    pub fn count(&self) -> usize {
        self.rdma.as_ref().map_or(self.interfaces.len(), Inventory::devices)
    }

    pub fn name(&self, device: usize) -> String {
        self.rdma.as_ref().map_or_else(|| self.interfaces[device].name.clone(), |rdma| rdma.name(device))
    }

    pub fn properties(&self, device: usize) -> Properties {
        let mut properties = Properties::new(self.name(device));
        properties.max_group = GROUP_SIZE;
        if let Some(rdma) = &self.rdma {
            rdma.describe(device, &mut properties);
        } else {
            properties.pci_path = sysfs::interface(&properties.name).join("device").canonicalize().ok();
            properties.speed_mbps = sysfs::interface_speed(&properties.name).unwrap_or(properties.speed_mbps);
            properties.guid = device as u64;
        }
        properties
    }

    pub fn summary(&self, settings: &Settings) -> String {
        let Some(rdma) = &self.rdma else {
            let each = self
                .interfaces
                .iter()
                .enumerate()
                .map(|(i, it)| format!("[{i}]{}", interfaces::describe(it)));
            return format!(
                "transport TCP, GPUDirect off (host memory only), devices {}",
                joined(each, ", ")
            );
        };
        format!(
            "transport RDMA, set-up on {}, {}",
            interfaces::describe(&self.interfaces[0]),
            rdma.summary(settings)
        )
    }
}
