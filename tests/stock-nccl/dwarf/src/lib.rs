//! Reads the layouts of C structures from a library's debug information, so that no test needs NCCL's
//! internal headers.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use memmap2::Mmap;

mod reader;

/// Changes whenever the reader does, for callers that cache its results.
pub const READER_SOURCE: &str = concat!(include_str!("lib.rs"), include_str!("reader.rs"));

/// The structures that the CUDA double's kernel reads.
pub const KERNEL_TYPES: [&str; 10] = [
    "ncclConnFifo",
    "ncclConnInfo",
    "ncclDevChannel",
    "ncclDevChannelPeer",
    "ncclDevKernelArgs",
    "ncclDevProfiler",
    "ncclDevWorkBatch",
    "ncclDevWorkColl",
    "ncclDevWorkP2p",
    "ncclKernelComm",
];

/// Where a member lies in its structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub bit_offset: usize,
    pub bits: usize,
}

/// One structure. Members of nested structures are there too, under paths such as `ring.next`.
#[derive(Clone, Debug, Default)]
pub struct Structure {
    pub bytes: usize,
    pub members: BTreeMap<String, Member>,
}

/// Structures by their tag or typedef name. Its text form has one line for each structure and member.
#[derive(Clone, Debug, Default)]
pub struct Layouts(BTreeMap<String, Structure>);

impl Layouts {
    /// Reads those of `names` that `library` describes: none, if it has no debug information.
    pub fn read(library: &Path, names: &[&str]) -> Result<Self> {
        let context = || format!("could not read the debug information of {}", library.display());
        reader::read(&map(library)?, names).map(Self).with_context(context)
    }

    pub fn get(&self, name: &str) -> Result<&Structure> {
        self.0.get(name).with_context(|| format!("this NCCL release has no debug information for {name}"))
    }
}

/// The bytes of a library that nobody is changing.
pub fn map(library: &Path) -> Result<Mmap> {
    let file = File::open(library).with_context(|| format!("could not open {}", library.display()))?;
    // SAFETY: libraries are replaced by renaming, never written in place.
    Ok(unsafe { Mmap::map(&file) }?)
}

impl fmt::Display for Layouts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, structure) in &self.0 {
            writeln!(out, "{name} {}", structure.bytes)?;
            for (path, member) in &structure.members {
                writeln!(out, "{name} {path} {} {}", member.bit_offset, member.bits)?;
            }
        }
        Ok(())
    }
}

impl FromStr for Layouts {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut structures = BTreeMap::<String, Structure>::new();
        for line in text.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                [name, bytes] => structures.entry(name.into()).or_default().bytes = bytes.parse()?,
                [name, path, bit_offset, bits] => {
                    let member = Member { bit_offset: bit_offset.parse()?, bits: bits.parse()? };
                    structures.entry(name.into()).or_default().members.insert(path.into(), member);
                }
                _ => bail!("not a line of a layout file: {line}"),
            }
        }
        Ok(Self(structures))
    }
}
