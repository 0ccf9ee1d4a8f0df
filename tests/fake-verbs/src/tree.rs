//! Writes a host's part of sysfs.

use std::fmt::Display;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::{Bond, Device, GidKind, Host, Port};

#[derive(Clone)]
pub struct Tree {
    sys: PathBuf,
}

impl Tree {
    pub fn create(directory: &Path, host: &Host) -> io::Result<Self> {
        let tree = Self { sys: directory.join("sys") };
        fs::create_dir_all(tree.sys.join("bus/pci"))?;
        if let Some(module) = host.peer_memory {
            tree.file(module.trim_start_matches("/sys/"), "1.0")?;
        }
        for device in &host.devices {
            tree.device(device)?;
        }
        Ok(tree)
    }

    /// Readers see the old contents or the new, never a part.
    fn raw_file(&self, path: &str, contents: &str) -> io::Result<()> {
        let (path, draft) = (self.sys.join(path), self.sys.join("draft"));
        fs::create_dir_all(path.parent().unwrap_or(&self.sys))?;
        if fs::read(&path).is_ok_and(|old| old == contents.as_bytes()) {
            return Ok(());
        }
        fs::write(&draft, contents)?;
        fs::rename(draft, path)
    }

    fn file(&self, path: &str, value: impl Display) -> io::Result<()> {
        self.raw_file(path, &format!("{value}\n"))
    }

    fn link(&self, path: &str, target: &str) -> io::Result<()> {
        let link = self.sys.join(path);
        fs::create_dir_all(link.parent().unwrap_or(&self.sys))?;
        fs::create_dir_all(self.sys.join(target))?;
        if link.is_symlink() {
            return Ok(());
        }
        symlink("../".repeat(path.matches('/').count()) + target, link)
    }

    /// A PCI function and the bridges above it.
    fn pci(&self, path: &str) -> io::Result<()> {
        let Some((parent, address)) = path.rsplit_once('/') else { return Ok(()) };
        self.pci(parent)?;
        let (at, bus) = (format!("devices/{path}"), &address[..7]);
        if self.sys.join(&at).join("subsystem").is_symlink() {
            return Ok(());
        }
        self.link(&format!("{at}/subsystem"), "bus/pci")?;
        self.link(&format!("bus/pci/devices/{address}"), &at)?;
        self.link(&format!("class/pci_bus/{bus}"), &format!("devices/{parent}/pci_bus/{bus}"))?;
        for (name, value) in [
            ("class", "0x060400"),
            ("vendor", "0x15b3"),
            ("device", "0x1021"),
            ("numa_node", "0"),
            ("max_link_speed", "32.0 GT/s PCIe"),
            ("max_link_width", "16"),
        ] {
            self.file(&format!("{at}/{name}"), value)?;
        }
        Ok(())
    }

    fn device(&self, device: &Device) -> io::Result<()> {
        let functions = [Some(&device.pci), device.physical_function.as_ref(), device.data_direct.as_ref()];
        for function in functions.into_iter().flatten() {
            self.pci(function)?;
            self.file(&format!("devices/{function}/class"), "0x020700")?;
        }
        let function = format!("devices/{}", device.pci);
        if let Some(physical) = &device.physical_function {
            self.link(&format!("{function}/physfn"), &format!("devices/{physical}"))?;
        }
        let at = format!("{function}/infiniband/{}", device.name);
        self.link(&format!("class/infiniband/{}", device.name), &at)?;
        self.link(&format!("{at}/device"), &function)?;
        (1..).zip(&device.ports).try_for_each(|(number, port)| self.port(&device.name, number, port))
    }

    /// Also called whenever the port changes.
    pub fn port(&self, device: &str, number: u8, port: &Port) -> io::Result<()> {
        let at = format!("class/infiniband/{device}/ports/{number}");
        self.file(&format!("{at}/state"), if port.is_active() { "4: ACTIVE" } else { "1: DOWN" })?;
        self.file(&format!("{at}/link_layer"), if port.ethernet { "Ethernet" } else { "InfiniBand" })?;
        let interface = port.vlan.map_or(port.netdev.clone(), |vlan| format!("{}.{vlan}", port.netdev));
        if port.vlan.is_some() {
            let lower = &port.netdev;
            self.link(&format!("class/net/{interface}/lower_{lower}"), &format!("class/net/{lower}"))?;
        }
        for index in 0..port.table_len() {
            // An empty file stands for one whose reading fails.
            let kind = match port.gid(index).kind {
                GidKind::V1 => "IB/RoCE v1\n",
                GidKind::V2 => "RoCE v2\n",
                GidKind::Unreadable => "",
            };
            let netdev =
                if port.ethernet && !kind.is_empty() { format!("{interface}\n") } else { String::new() };
            self.raw_file(&format!("{at}/gid_attrs/types/{index}"), kind)?;
            self.raw_file(&format!("{at}/gid_attrs/ndevs/{index}"), &netdev)?;
        }
        if let Some(class) = port.traffic_class {
            let path = format!("class/infiniband/{device}/tc/{number}/traffic_class");
            self.file(&path, format_args!("Global tclass={class}"))?;
        }
        match &port.bond {
            Some(bond) => self.bond(port, bond),
            None if port.ethernet => self.netdev(&port.netdev, port.up, port.mbps),
            None => Ok(()),
        }
    }

    fn netdev(&self, name: &str, up: bool, mbps: u32) -> io::Result<()> {
        self.file(&format!("class/net/{name}/operstate"), if up { "up" } else { "down" })?;
        self.file(&format!("class/net/{name}/speed"), if up { i64::from(mbps) } else { -1 })
    }

    fn bond(&self, port: &Port, bond: &Bond) -> io::Result<()> {
        let at = format!("class/net/{}/bonding", port.netdev);
        let names: Vec<&str> = bond.members.iter().map(|member| member.name.as_str()).collect();
        let carrying = bond.carrying();
        let active = carrying.first().filter(|_| bond.active_backup).map_or("", |&index| names[index]);
        self.netdev(&port.netdev, port.is_active(), bond.mbps())?;
        self.file(&format!("{at}/mode"), if bond.active_backup { "active-backup 1" } else { "802.3ad 4" })?;
        self.file(&format!("{at}/slaves"), names.join(" "))?;
        self.file(&format!("{at}/active_slave"), active)?;
        self.file(&format!("{at}/xmit_hash_policy"), "layer3+4 1")?;
        for (index, member) in bond.members.iter().enumerate() {
            let at = format!("class/net/{}/bonding_slave", member.name);
            self.netdev(&member.name, member.up, member.mbps)?;
            self.file(&format!("{at}/mii_status"), if member.up { "up" } else { "down" })?;
            self.file(&format!("{at}/state"), if carrying.contains(&index) { "active" } else { "backup" })?;
        }
        Ok(())
    }
}
