//! Compiles a release's GIN device headers for the CPU.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::{build, cache, handover, packages, process, wheel};

const SOURCES: [&str; 4] =
    ["device.cc", "shim/device_headers.h", "shim/cuda/atomic", "shim/cooperative_groups.h"];
const OPTIONS: [&str; 6] = ["-std=gnu++20", "-O1", "-fPIC", "-shared", "-pthread", "-fno-strict-aliasing"];
const LIBRARY: &str = "libgin-device.so";

/// The library for the driver's `SIM_GIN_DEVICE`.
pub fn library(version: &str) -> Result<PathBuf> {
    let nccl_headers = wheel::libnccl(version)?.with_file_name("../include");
    handover::part(&format!("gin-device-{version}"), || {
        let sources = build::workspace().join("tests/stock-nccl/driver/gin");
        let mut hasher = DefaultHasher::new();
        OPTIONS.hash(&mut hasher);
        for file in SOURCES {
            std::fs::read(sources.join(file))?.hash(&mut hasher);
        }
        let folder = cache::entry(&format!("gin-device-{version}-{:016x}", hasher.finish()), |folder| {
            packages::ensure_programs(&[("g++", "g++")])?;
            let mut compiler = Command::new("g++");
            compiler.current_dir(&sources).args(OPTIONS).args(["-Ishim", SOURCES[0]]);
            compiler.arg("-isystem").arg(wheel::cuda_headers()?).arg("-isystem").arg(&nccl_headers);
            process::output(compiler.arg("-o").arg(folder.join(LIBRARY))).map(drop)
        })?;
        Ok(folder.join(LIBRARY))
    })
}
