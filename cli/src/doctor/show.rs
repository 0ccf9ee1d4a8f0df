//! A report on the terminal.

use std::fmt::{self, Display};

use braid_fabric::survey::{Bond, Port};

use super::Report;
use crate::text::{self, BOLD, Table};

pub fn speed(mbps: u32) -> String {
    format!("{} Gbit/s", f64::from(mbps) / 1000.0)
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// All of its cells are set to the left, and safe to print.
fn table<const N: usize>(
    title: &'static str,
    header: &'static [&'static str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Table {
    Table::new(title, N, header).rows(rows.into_iter().map(|row| row.map(|cell| text::tame(&cell))))
}

impl Report {
    pub fn locked_memory(&self) -> String {
        self.locked_memory_bytes.map_or("unlimited".into(), text::size)
    }

    fn backend_table(&self) -> Table {
        let all = &self.backends;
        let picks = [("net", &all.net), ("RMA", &all.rma), ("GIN", &all.gin), ("profiler", &all.profiler)];
        let rows = picks.map(|(kind, pick)| {
            let (symbol, library) = pick.table.as_ref().map(|it| (&it.symbol, it.library.display())).unzip();
            [kind.into(), pick.name.clone(), pick.detail.clone(), or_dash(symbol), or_dash(library)]
        });
        table("NCCL will pick", &["Kind", "Backend", "How", "Table", "Library"], rows)
    }

    fn port_table(&self) -> Table {
        let row = |port: &Port| {
            let function = or_dash(port.pci_path.as_ref().and_then(|path| Some(path.file_name()?.display())));
            [
                port.index.map_or("down".into(), |index| index.to_string()),
                port.name(),
                port.link_layer.clone(),
                speed(port.speed_mbps),
                or_dash(port.mtu),
                function + if port.physical_function.is_some() { " (VF)" } else { "" },
                or_dash(self.numa.get(&port.device)),
            ]
        };
        table(
            "RDMA ports",
            &["Device", "Port", "Layer", "Speed", "MTU", "PCI", "NUMA"],
            self.node.ports.iter().map(row),
        )
    }

    fn gid_table(&self) -> Table {
        let rows = self.node.listed().flat_map(|port| {
            port.gids.iter().map(|gid| {
                [
                    port.name(),
                    gid.index.to_string(),
                    gid.address.clone(),
                    or_dash(gid.roce_version.map(|version| format!("v{version}"))),
                    or_dash(gid.interface.as_ref()),
                    format!("{}: {}", if gid.is_chosen { "CHOSEN" } else { "no" }, gid.reason),
                ]
            })
        });
        table("GIDs", &["Port", "Slot", "Address", "RoCE", "Interface", "Used"], rows)
    }

    fn interface_table(&self) -> Table {
        let is_rdma = self.node.transport.as_deref() == Some("rdma");
        let rows = self.node.interfaces.iter().enumerate().map(|(index, it)| {
            let role = match (is_rdma, index) {
                (true, 0) => "set-up, and TCP as a last resort".into(),
                (true, _) => "unused".into(),
                (false, _) => format!("device {index}"),
            };
            let (speed, numa) = (or_dash(it.speed_mbps.map(speed)), or_dash(self.numa.get(&it.name)));
            [it.name.clone(), it.address.clone(), speed, or_dash(it.mtu), numa, role]
        });
        table("Interfaces", &["Name", "Address", "Speed", "MTU", "NUMA", "Use"], rows)
    }

    fn bond_table(&self) -> Table {
        let of_ports = self.node.ports.iter().filter_map(|port| Some((port.name(), port.bond.as_ref()?)));
        let of_interfaces =
            self.node.interfaces.iter().filter_map(|it| Some((it.name.clone(), it.bond.as_ref()?)));
        let row = |(user, bond): (String, &Bond)| {
            let members = bond.members.iter().map(|member| {
                let rate = member.speed_mbps.map(|mbps| format!(" at {}", speed(mbps))).unwrap_or_default();
                format!("{} {}{rate}", member.name, member.state)
            });
            [bond.name.clone(), user, bond.mode.clone(), members.collect::<Vec<_>>().join(", ")]
        };
        table("Bonds", &["Bond", "Under", "Mode", "Members"], of_ports.chain(of_interfaces).map(row))
    }

    fn selection_table(&self) -> Table {
        let rows = self.node.selections.iter().map(|it| {
            let matches = if it.matches.is_empty() { "nothing".into() } else { it.matches.join(", ") };
            let verb = if it.excludes { "excludes" } else { "selects" };
            [it.variable.clone(), it.entry.clone(), format!("{verb} {matches}")]
        });
        table("Lists", &["Variable", "Entry", "Effect"], rows)
    }

    fn setting_table(&self) -> Table {
        let rows = self.settings.iter().map(|(name, it)| {
            let source = it.file.as_ref().map_or("environment".into(), |file| file.display().to_string());
            [name.clone(), source, it.value.clone()]
        });
        table("Settings", &["Variable", "From", "Value"], rows)
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{BOLD}Braid {} on {}{BOLD:#}", self.braid, text::tame(&self.host))?;
        let nccl = self.nccl.as_ref().map(|nccl| format!("{nccl}, found by {}", nccl.found_by));
        for (label, value) in [
            ("NCCL", nccl.unwrap_or("not found".into())),
            ("Transport", self.node.transport.as_ref().map_or("none".into(), |it| it.to_uppercase())),
            ("GPUDirect", self.gpudirect.clone()),
            ("Locked memory", self.locked_memory()),
        ] {
            writeln!(out, "  {label:<15}{}", text::tame(&value))?;
        }
        let tables = [
            Self::backend_table,
            Self::port_table,
            Self::gid_table,
            Self::bond_table,
            Self::interface_table,
            Self::selection_table,
            Self::setting_table,
        ];
        tables.iter().try_for_each(|table| table(self).fmt(out))?;
        self.findings.fmt(out)
    }
}
