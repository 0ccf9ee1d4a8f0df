//! A table under test, loaded and connected to itself.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use braid_host::{Builtin, Net, RecvComm, SendComm};
use serde::Serialize;

const BUILTINS: [(&str, Builtin); 2] = [("nccl:socket", Builtin::Socket), ("nccl:ib", Builtin::Ib)];

/// A table as the user names it.
#[derive(Clone)]
pub struct Table {
    name: String,
    builtin: Option<Builtin>,
}

impl FromStr for Table {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let builtin =
            BUILTINS.iter().find(|(known, _)| name.eq_ignore_ascii_case(known)).map(|&(_, which)| which);
        match builtin {
            None if name.starts_with("nccl:") => Err("NCCL's own transports are nccl:socket and nccl:ib"),
            None if name.is_empty() => Err("a table needs a name"),
            _ => Ok(Self { name: name.to_owned(), builtin }),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(formatter)
    }
}

impl Table {
    fn load(&self, nccl: &Path) -> Result<Net> {
        match (self.builtin, self.beside_this_command()) {
            (Some(which), _) => Net::builtin(nccl, which)
                .with_context(|| format!("{self} needs --nccl to name the libnccl.so.2 of NVIDIA's wheel")),
            (None, Some(own)) => Ok(Net::load(&self.name).or_else(|_| Net::load(own))?),
            (None, None) => Ok(Net::load(&self.name)?),
        }
    }

    /// The plugin in the `lib` folder next to this command's, which the loader need not know of.
    fn beside_this_command(&self) -> Option<PathBuf> {
        let command = std::env::current_exe().ok()?;
        Some(command.ancestors().nth(2)?.join(format!("lib/libnccl-net-{self}.so")))
            .filter(|path| path.exists())
    }
}

/// What was really measured under a table's name.
#[derive(Serialize)]
pub struct About {
    pub table: String,
    pub name: String,
    pub version: braid_host::Version,
    pub library: PathBuf,
    pub send_device: String,
    pub recv_device: String,
}

/// A table with a connection each way between the two devices.
pub struct Subject {
    pub about: About,
    pub out: (SendComm, RecvComm),
    pub back: (SendComm, RecvComm),
}

impl Subject {
    pub fn open(table: &Table, nccl: &Path, [from, to]: [usize; 2]) -> Result<Self> {
        let net = table.load(nccl)?;
        let context = net.init().with_context(|| format!("{table} did not start"))?;
        let devices: Vec<_> = context.all_properties()?.into_iter().map(|device| device.name).collect();
        ensure!(!devices.is_empty(), "{table} found no devices");
        let device = |index: usize| {
            let listed = devices.iter().enumerate().map(|(index, name)| format!("{index} ({name})"));
            let listed = listed.collect::<Vec<_>>().join(", ");
            devices
                .get(index)
                .cloned()
                .with_context(|| format!("{table} has no device {index}, only {listed}"))
        };
        let about = About {
            table: table.to_string(),
            name: net.name(),
            version: net.version(),
            library: net.path(),
            send_device: device(from)?,
            recv_device: device(to)?,
        };
        let pair = |from: usize, to: usize| {
            context
                .pair(from, to)
                .with_context(|| format!("{table} could not connect {} to {}", devices[from], devices[to]))
        };
        Ok(Self { about, out: pair(from, to)?, back: pair(to, from)? })
    }
}
