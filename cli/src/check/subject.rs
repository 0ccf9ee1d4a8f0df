//! The tables that a name stands for, and how a case loads one.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use braid_host::one_sided::{self, Plugin};
use braid_host::{Builtin, Cuda, Net, Version};

use super::case::{Case, LOAD, skip};
use super::{Options, child, net, profiler};
use crate::{launch, text};

const KINDS: [&str; 4] = ["net", "rma", "gin", "profiler"];
const KNOWN: &str = "net v10 to v12, RMA v13 to v15, GIN v13 and v14, and profiler v4 to v7";

static UNKNOWN: Case = Case {
    name: LOAD,
    rule: "NCCL takes the newest table that it knows.",
    test: |_| Err(skip(format_args!("this command knows only {KNOWN}"))),
};

#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    Net(Version),
    OneSided(one_sided::Version),
    Profiler(u32),
    BuiltinNet(Builtin),
    BuiltinRma,
    Unknown,
}

impl Table {
    fn of(kind: &str, version: u32) -> Self {
        use one_sided::Version::{GinV13, GinV14, RmaV13, RmaV14, RmaV15};
        match (kind, version) {
            ("net", 10) => Self::Net(Version::V10),
            ("net", 11) => Self::Net(Version::V11),
            ("net", 12) => Self::Net(Version::V12),
            ("rma", 13) => Self::OneSided(RmaV13),
            ("rma", 14) => Self::OneSided(RmaV14),
            ("rma", 15) => Self::OneSided(RmaV15),
            ("gin", 13) => Self::OneSided(GinV13),
            ("gin", 14) => Self::OneSided(GinV14),
            ("profiler", 4..=7) => Self::Profiler(version),
            _ => Self::Unknown,
        }
    }
}

/// One table of one library.
pub struct Subject<'a> {
    name: String,
    pub table: Table,
    pub library: PathBuf,
    pub options: &'a Options,
}

/// Every table that the options name.
pub fn find(options: &Options) -> Result<Vec<Subject<'_>>> {
    let name = &options.library;
    if let Some(which) = name.to_lowercase().strip_prefix("nccl:") {
        let table = match which {
            "socket" => Table::BuiltinNet(Builtin::Socket),
            "ib" => Table::BuiltinNet(Builtin::Ib),
            "rma" => Table::BuiltinRma,
            _ => bail!("NCCL's own transports are nccl:socket, nccl:ib and nccl:rma, and not {name}"),
        };
        return Ok(vec![Subject {
            name: which.into(),
            table,
            library: options.nccl.clone().into(),
            options,
        }]);
    }
    let ended =
        child::run(options.timeout, || KINDS.map(|kind| braid_host::exports(kind, &locate(kind, name))))?;
    let found = ended.answer.map_err(|how| anyhow!("{name} could not be opened: {how}\n{}", ended.output))?;
    if let ([Err(why), ..], true) = (&found, found.iter().all(Result::is_err)) {
        bail!("NCCL could not open {name} as a plugin of any kind. As a net plugin: {why}");
    }
    let mut subjects = Vec::new();
    for (kind, found) in KINDS.into_iter().zip(found) {
        let (library, versions) = match found {
            Ok(found) => found,
            Err(why) if why.split("; ").all(|part| is_absent(name, part)) => continue,
            Err(why) => bail!("NCCL could not open {name} as its {kind} plugin: {why}"),
        };
        subjects.extend(versions.into_iter().map(|version| Subject {
            name: format!("{kind}-v{version}"),
            table: Table::of(kind, version),
            library: library.clone(),
            options,
        }));
    }
    ensure!(
        !subjects.is_empty(),
        "{name} exports no table for NCCL, such as ncclNetPlugin_v12, ncclRmaPlugin_v14, ncclGinPlugin_v14 or ncclProfiler_v6"
    );
    ensure!(
        subjects.iter().any(|subject| subject.table != Table::Unknown),
        "{name} exports only {}, and this command knows {KNOWN}",
        text::list(subjects.iter().map(Subject::name))
    );
    Ok(subjects)
}

/// Whether the loader complains that the plugin's own file is missing, and not one that it needs.
fn is_absent(name: &str, complaint: &str) -> bool {
    complaint.split_once(": ").is_some_and(|(file, why)| file.contains(name) && why.contains("No such file"))
}

/// The loader would not look in the current folder, nor beside this command.
fn locate(kind: &str, name: &str) -> String {
    match launch::own_plugin(kind) {
        Some(own) if name == "braid" => own.display().to_string(),
        _ if !name.contains('/') && name.contains(".so") && Path::new(name).is_file() => format!("./{name}"),
        _ => name.into(),
    }
}

impl Subject<'_> {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn cases(&self) -> Vec<&'static Case> {
        match self.table {
            Table::Net(_) | Table::BuiltinNet(_) => net::CASES.iter().collect(),
            Table::OneSided(_) | Table::BuiltinRma => super::one_sided::cases(self),
            Table::Profiler(_) => profiler::CASES.iter().collect(),
            Table::Unknown => vec![&UNKNOWN],
        }
    }

    /// Whether kernels write its operations into queues, and NCCL makes no data call.
    pub fn has_queues(&self) -> bool {
        self.table == Table::OneSided(one_sided::Version::GinV14)
    }

    pub fn is_gin(&self) -> bool {
        matches!(self.table, Table::OneSided(version) if one_sided::Version::GIN.contains(&version))
    }

    /// The driver, or the error that skips the case. Ask before loading a plugin that links to it.
    pub fn cuda(&self) -> Result<Cuda> {
        let name = &self.options.cuda;
        let through_plugin = |error| {
            // The plugin's own search path may lead to a driver.
            let _ = braid_host::exports("net", &self.library.to_string_lossy());
            Cuda::open(name).map_err(|_| error)
        };
        let why =
            |error| skip(format_args!("it needs a CUDA driver, or a stand-in named by --cuda: {error}"));
        Cuda::open(name).or_else(through_plugin).map_err(why)
    }

    pub fn net(&self) -> Result<Net> {
        match self.table {
            Table::Net(version) => Ok(Net::load_version(&self.library, version)?),
            Table::BuiltinNet(which) => Net::builtin(&self.library, which).context(NEEDS_NCCL),
            _ => bail!("{} is no net table", self.name),
        }
    }

    /// With whether it can learn NCCL's release.
    pub fn one_sided(&self) -> Result<(Plugin, bool)> {
        let Table::OneSided(version) = self.table else {
            return Ok((Plugin::builtin_rma(&self.library).context(NEEDS_NCCL)?, true));
        };
        let load = || Plugin::load(&self.library, &[version]);
        let plugin = load()?;
        if !self.has_queues() {
            return Ok((plugin, false));
        }
        Ok(plugin
            .called_by(&self.options.nccl)
            .map(|plugin| (plugin, true))
            .or_else(|_| load().map(|it| (it, false)))?)
    }

    /// The sender's and the receiver's, if the plugin has them.
    pub fn devices(&self, count: usize) -> Result<[usize; 2]> {
        ensure!(count > 0, "it has no device");
        let devices = [self.options.send_device, self.options.recv_device];
        let last = devices[0].max(devices[1]);
        ensure!(last < count, "device {last} was asked for, and it has {}", text::count(count, "device"));
        Ok(devices)
    }
}

const NEEDS_NCCL: &str = "--nccl must name the libnccl.so.2 of NVIDIA's wheel";
