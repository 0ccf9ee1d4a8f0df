//! Stock NCCL, unmodified, from NVIDIA's wheels.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cache, handover, packages, process};

/// The release that Braid is written for.
pub const NCCL_VERSION: &str = "2.30.7";

/// The oldest release with a CUDA 13 wheel.
const FIRST_CU13: [u32; 3] = [2, 27, 7];

/// The path of `libnccl.so.2` of the release `version`, fetched into the cache on first use.
pub fn libnccl(version: &str) -> Result<PathBuf> {
    let name = format!("nccl-{version}");
    handover::part(&name, || {
        let requirement = requirement(version)?;
        let library = cache::entry(&name, |folder| fetch(&[&requirement], folder))?;
        Ok(library.join("nvidia/nccl/lib/libnccl.so.2"))
    })
}

/// The folder of CUDA's headers, which NCCL's include.
pub fn cuda_headers() -> Result<PathBuf> {
    const WHEELS: [&str; 3] =
        ["nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88", "nvidia-cuda-cccl==13.0.85"];
    Ok(cache::entry("cuda-headers-13.0.96", |folder| fetch(&WHEELS, folder))?.join("nvidia/cu13/include"))
}

fn requirement(version: &str) -> Result<String> {
    let numbers = version.split('.').map(str::parse).collect::<Result<Vec<u32>, _>>().ok();
    let numbers = numbers.and_then(|numbers| <[u32; 3]>::try_from(numbers).ok());
    let numbers = numbers.with_context(|| format!("`{version}` is not a release like {NCCL_VERSION}"))?;
    Ok(format!("nvidia-nccl-cu{}=={version}", if numbers < FIRST_CU13 { 12 } else { 13 }))
}

/// The cached folder that holds these wheels, each as `name==version`, without their dependencies.
pub fn unpacked(requirements: &[&str]) -> Result<PathBuf> {
    cache::entry(&requirements.join("-").replace("==", "-"), |folder| fetch(requirements, folder))
}

fn fetch(requirements: &[&str], folder: &Path) -> Result<()> {
    let pip = || {
        let mut command = Command::new("python3");
        command.args(["-m", "pip"]);
        command
    };
    if !process::succeeds(pip().arg("--version")) {
        packages::ensure(&["python3-pip"])?;
        ensure!(process::succeeds(pip().arg("--version")), "`python3 -m pip` is needed for wheels");
    }
    process::announce(&format!(
        "Fetching {} with pip into {}",
        requirements.join(" "),
        cache::folder()?.display()
    ));
    let options = ["install", "--quiet", "--no-deps", "--no-cache-dir", "--only-binary=:all:", "--target"];
    process::output(pip().args(options).arg(folder).args(requirements)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_before_cuda_13_come_from_the_cu12_wheel() {
        assert_eq!(requirement("2.26.5").unwrap(), "nvidia-nccl-cu12==2.26.5");
        assert_eq!(requirement("2.30.7").unwrap(), "nvidia-nccl-cu13==2.30.7");
        assert!(requirement("2.30").is_err());
    }
}
