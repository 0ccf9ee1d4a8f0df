//! What a released file may need and export. NCCL reports a plugin that does not load as one that is absent.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::elf::{DF_1_NODELETE, DT_FLAGS_1, DT_NEEDED, DT_RPATH, DT_RUNPATH, SHT_DYNSYM};
use object::read::elf::{Dyn, ElfFile64, Sym};
use object::{Endianness, Object};

use crate::{Architecture, GLIBC};

/// glibc's parts, and libgcc.
const SYSTEM_LIBRARIES: [&str; 9] = [
    "ld-linux-aarch64.so.1",
    "ld-linux-x86-64.so.2",
    "libc.so.6",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
];

/// What the dynamic loader sees of a file.
pub struct Linkage {
    pub needed: Vec<String>,
    /// Each symbol that must be found, with its version.
    pub imports: Vec<(String, Option<String>)>,
    pub exports: Vec<String>,
    machine: object::Architecture,
    has_search_path: bool,
    stays_loaded: bool,
}

impl Linkage {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read(path)?);
        read().with_context(|| format!("could not read {} as a dynamic ELF file", path.display()))
    }

    fn parse(data: &[u8]) -> Result<Self> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let file = ElfFile64::<Endianness>::parse(data)?;
        let (endian, sections) = (file.endian(), file.elf_section_table());
        let (entries, strings) = sections.dynamic(endian, data)?.context("it has no dynamic section")?;
        let strings = sections.strings(endian, data, strings)?;
        let tagged = |tag| entries.iter().filter(move |entry| entry.tag32(endian) == Some(tag));
        let needed = tagged(DT_NEEDED).map(|entry| entry.string(endian, strings).map(text));
        let (mut imports, mut exports) = (Vec::new(), Vec::new());
        let symbols = sections.symbols(endian, data, SHT_DYNSYM)?;
        let versions = sections.versions(endian, data)?.unwrap_or_default();
        for (index, symbol) in symbols.enumerate().filter(|(_, symbol)| !symbol.is_local()) {
            let name = text(symbols.symbol_name(endian, symbol)?);
            let version = versions.version(versions.version_index(endian, index))?.map(|it| text(it.name()));
            if !symbol.is_undefined(endian) {
                exports.push(name);
            } else if version.is_some() || !symbol.is_weak() {
                // The loader insists on a version even if its symbol is weak.
                imports.push((name, version));
            }
        }
        exports.sort();
        Ok(Self {
            needed: needed.collect::<Result<_, _>>()?,
            imports,
            exports,
            machine: file.architecture(),
            has_search_path: tagged(DT_RPATH).chain(tagged(DT_RUNPATH)).next().is_some(),
            stays_loaded: tagged(DT_FLAGS_1).any(|it| it.d_val(endian) & u64::from(DF_1_NODELETE) != 0),
        })
    }

    fn obstacles_to_loading(&self, architecture: Architecture) -> Vec<String> {
        let machine = match architecture {
            Architecture::X86_64 => object::Architecture::X86_64,
            Architecture::Aarch64 => object::Architecture::Aarch64,
        };
        let foreign = self.needed.iter().filter(|name| !SYSTEM_LIBRARIES.contains(&name.as_str()));
        let mut faults: Vec<_> = foreign.map(|name| format!("it needs {name}")).collect();
        faults.extend((self.machine != machine).then(|| format!("it is not for {}", architecture.name())));
        faults.extend(self.has_search_path.then(|| "it has a search path of its own".into()));
        faults.extend(self.imports.iter().filter_map(|(name, version)| match version {
            Some(version) if is_old_enough(version) => None,
            Some(version) => Some(format!("it needs {name}@{version}")),
            None => Some(format!("it needs {name}, which is not glibc's")),
        }));
        faults
    }
}

fn is_old_enough(version: &str) -> bool {
    let Some(release) = version.strip_prefix("GLIBC_") else { return version.starts_with("GCC_") };
    let numbers = release.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>();
    numbers.is_ok_and(|numbers| numbers[..] <= GLIBC[..])
}

/// Fails unless the program starts on the oldest glibc, with nothing else installed.
pub fn command(path: &Path, architecture: Architecture) -> Result<()> {
    conclude(path, &Linkage::read(path)?.obstacles_to_loading(architecture))
}

/// The same for a plugin, which must also export its kind's tables and nothing else.
pub fn plugin(path: &Path, kind: &str, architecture: Architecture) -> Result<()> {
    let linkage = Linkage::read(path)?;
    let mut faults = linkage.obstacles_to_loading(architecture);
    let stem = match kind {
        "net" => "ncclNetPlugin_v",
        "rma" => "ncclRmaPlugin_v",
        "gin" => "ncclGinPlugin_v",
        _ => "ncclProfiler_v",
    };
    let is_table = |name: &&String| name.strip_prefix(stem).is_some_and(|rest| rest.parse::<u32>().is_ok());
    let (tables, others): (Vec<_>, Vec<_>) = linkage.exports.iter().partition(is_table);
    faults.extend(others.iter().map(|name| format!("it exports {name}")));
    faults.extend(tables.is_empty().then(|| format!("it exports no {stem}N")));
    faults.extend((!linkage.stays_loaded).then(|| "it was linked without -z nodelete".into()));
    conclude(path, &faults)
}

fn conclude(path: &Path, faults: &[String]) -> Result<()> {
    let (path, glibc) = (path.display(), crate::glibc('.'));
    ensure!(faults.is_empty(), "{path} cannot be released for glibc {glibc}: {}", faults.join("; "));
    Ok(())
}
