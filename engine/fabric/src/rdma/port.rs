//! One port of one device, and what is known of it now.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use braid_ffi::verbs::{Context, DeviceLimits, Domain, LinkLayer, PortState};
use parking_lot::Mutex;

use super::bond::Bond;
use super::cache::Cache;
use super::gid::{self, Slot};
use crate::settings::Settings;

/// An open device.
pub(crate) struct Nic {
    pub name: String,
    pub context: Arc<Context>,
    pub domain: Arc<Domain>,
    pub limits: DeviceLimits,
    /// The resolved path of its PCI function, and of the physical function if it is a virtual one.
    pub pci_path: Option<PathBuf>,
    pub physical_function: Option<PathBuf>,
    pub dma_buf: bool,
    pub relaxed_ordering: bool,
    pub failed: AtomicBool,
}

pub(crate) struct Port {
    pub nic: Arc<Nic>,
    pub number: u8,
    pub link_layer: LinkLayer,
    /// The sysfs path of the Data Direct function, if this entry stands for that route.
    pub data_direct: Option<PathBuf>,
    pub rail: Option<i16>,
    pub plane: Option<i16>,
    /// The speed that the port itself reports.
    pub own_speed_mbps: u32,
    pub cache: Cache,
    pub known: Mutex<Known>,
    /// Whether the user has been told that the bond's members cannot be chosen.
    pub told_of_no_affinity: AtomicBool,
    /// How often it was heard to go down, or its device to fail.
    pub outages: AtomicU32,
}

#[derive(Default)]
pub(crate) struct Known {
    pub slot: Option<Slot>,
    pub bond: Option<Bond>,
}

/// How a port is reached at this moment.
pub(crate) struct Address {
    pub state: PortState,
    pub slot: Slot,
}

impl Port {
    /// The name that NCCL knows it by.
    pub fn name(&self) -> String {
        format!("{}{}", self.nic.name, if self.data_direct.is_some() { "_dma" } else { "" })
    }

    pub fn is_active(&self) -> bool {
        self.nic.context.port(self.number).is_ok_and(|state| state.active)
    }

    /// Asks the device, since a cached slot or LID may be stale. The error says why the port cannot be used.
    pub fn address(&self, settings: &Settings) -> Result<Address, String> {
        if self.nic.failed.load(Ordering::Relaxed) {
            return Err("its device reported a fatal error".into());
        }
        let state = self.nic.context.port(self.number).map_err(|error| error.to_string())?;
        if !state.active {
            return Err("it is down".into());
        }
        let mut known = self.known.lock();
        let slot = gid::choose(self, &state, known.slot.as_ref(), settings)?;
        if known.slot.as_ref() != Some(&slot) {
            let bond = slot.interface.as_deref().and_then(Bond::beneath);
            self.set_bond(&mut known, bond);
            known.slot = Some(slot.clone());
        }
        Ok(Address { state, slot })
    }

    pub fn check_bond(&self) {
        let mut known = self.known.lock();
        if let Some(bond) = known.bond.as_ref().and_then(|bond| Bond::read(&bond.name)) {
            self.set_bond(&mut known, Some(bond));
        }
    }

    fn set_bond(&self, known: &mut Known, bond: Option<Bond>) {
        let was_degraded = known.bond.as_ref().is_some_and(Bond::is_degraded);
        match bond.as_ref().filter(|_| bond != known.bond) {
            Some(bond) if bond.is_degraded() => {
                let speed = bond.speed_mbps().unwrap_or(0);
                log::warn!(
                    "{self}: {bond} is degraded, and runs at {speed} Mbit/s; check the cables and the switch"
                );
            }
            Some(bond) if was_degraded => log::warn!("{self}: {bond} is whole again"),
            _ => {}
        }
        known.bond = bond;
    }

    pub fn speed_mbps(&self) -> u32 {
        self.check_bond();
        self.known.lock().bond.as_ref().and_then(Bond::speed_mbps).unwrap_or(self.own_speed_mbps)
    }

    /// How far up the other's PCI path this port's branches off.
    pub fn distance_from(&self, other: &Self) -> u8 {
        let (Some(ours), Some(theirs)) = (&self.nic.pci_path, &other.nic.pci_path) else { return u8::MAX };
        theirs
            .ancestors()
            .position(|bridge| ours.starts_with(bridge))
            .and_then(|it| it.try_into().ok())
            .unwrap_or(u8::MAX)
    }

    pub fn routes_adaptively(&self, settings: &Settings) -> bool {
        settings.adaptive_routing.unwrap_or(self.link_layer == LinkLayer::InfiniBand)
    }

    /// Its link layer, address and bond.
    pub fn details(&self) -> String {
        let known = self.known.lock();
        let slot = known.slot.as_ref().map_or("no GID".into(), Slot::to_string);
        let bond = known.bond.as_ref().map(|bond| format!(", {bond}")).unwrap_or_default();
        format!("{self} ({}, {slot}{bond})", Self::layer_name(self.link_layer == LinkLayer::Ethernet))
    }

    pub fn layer_name(ethernet: bool) -> &'static str {
        if ethernet { "RoCE" } else { "InfiniBand" }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name(), self.number)
    }
}
