//! The Linux bond beneath a RoCE port.

use std::fmt;

use crate::{joined, sysfs};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Bond {
    pub name: String,
    pub mode: String,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub name: String,
    pub up: bool,
    /// Whether the bond sends on it. An 802.3ad member outside the active aggregator is up, but a backup.
    pub active: bool,
    pub speed_mbps: Option<u32>,
}

impl Bond {
    /// The bond that an interface is, or that it is a VLAN or macvlan of.
    pub fn beneath(interface: &str) -> Option<Self> {
        sysfs::interface_and_lower(interface).find_map(|name| Self::read(&name))
    }

    pub fn read(name: &str) -> Option<Self> {
        let folder = sysfs::interface(name).join("bonding");
        let mode = sysfs::read(folder.join("mode")).ok()?.split_whitespace().next()?.to_owned();
        let member = |name: &str| {
            let is = |file: &str, value: &str| {
                sysfs::read(sysfs::interface(name).join("bonding_slave").join(file))
                    .is_ok_and(|it| it == value)
            };
            let up = is("mii_status", "up");
            Member {
                name: name.into(),
                up,
                active: up && !is("state", "backup"),
                speed_mbps: sysfs::interface_speed(name),
            }
        };
        let members = sysfs::read(folder.join("slaves")).ok()?.split_whitespace().map(member).collect();
        Some(Self { name: name.into(), mode, members })
    }

    fn shares_load(&self) -> bool {
        !matches!(self.mode.as_str(), "active-backup" | "broadcast")
    }

    /// How many members can carry traffic at once when all are up.
    pub fn width(&self) -> usize {
        if self.shares_load() { self.members.len().max(1) } else { 1 }
    }

    fn live(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.active).take(self.width())
    }

    /// The sum of the live members' speeds. A port's own figure may be that of one member or of all.
    pub fn speed_mbps(&self) -> Option<u32> {
        self.live().map(|member| member.speed_mbps).sum::<Option<u32>>().filter(|&speed| speed > 0)
    }

    pub fn member_mbps(&self) -> u32 {
        self.members.iter().filter_map(|member| member.speed_mbps).max().unwrap_or(0)
    }

    pub fn is_degraded(&self) -> bool {
        self.live().count() < self.width() || self.members.iter().any(|member| !member.up)
    }
}

impl fmt::Display for Bond {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let member = |member: &Member| match (member.up, member.active) {
            (false, _) => format!("{} down", member.name),
            (true, false) => format!("{} backup", member.name),
            (true, true) => format!("{} up", member.name),
        };
        write!(f, "bond {} ({}: {})", self.name, self.mode, joined(self.members.iter().map(member), ", "))
    }
}
