//! The script for real hardware. Here its GPU is the CUDA double, which cannot run its GIN kernel.

use std::path::Path;
use std::process::Command;

use braid_dist::Architecture;
use braid_rig::{process, wheel};

use crate::{ALL_REDUCE, StockNccl, checkout, run, unpacked};

/// Python runs this as it starts, so the script needs to know nothing of the double.
const ON_THE_DOUBLE: &str = "import ctypes, os\n\
    ctypes.CDLL('libcuda.so.1', ctypes.RTLD_GLOBAL).simLoadNccl(os.environb[b'SIM_NCCL'])\n";

/// Makes every copy from the GPU come back with one bit flipped.
const FLIP_A_BIT: &str = "find = ctypes.CDLL.__getitem__
def copy_badly(to, *rest):
    status = find(ctypes.CDLL('libcuda.so.1'), 'cuMemcpyDtoH_v2')(to, *rest)
    to[-1] = to[-1][0] ^ 1
    return status
ctypes.CDLL.cuMemcpyDtoH_v2 = staticmethod(copy_badly)
";

/// The script's exit status, and all that it printed.
fn on_the_double(prefix: &Path, fault: &str, options: &str) -> (Option<i32>, String) {
    let libnccl = wheel::libnccl(wheel::NCCL_VERSION).unwrap();
    std::fs::write(prefix.join("sitecustomize.py"), [ON_THE_DOUBLE, fault].concat()).unwrap();
    let mut python = StockNccl::new(ALL_REDUCE).launcher("python3");
    python.env("PYTHONPATH", prefix).env("SIM_NCCL", &libnccl).env("SIM_NDEV", "1");
    python.arg("-B").arg(checkout("tests/hardware/run.py"));
    python.arg("--nccl").arg(libnccl).args([
        "--braid=.",
        "--report=report",
        "--transport=tcp",
        "--rounds=2",
        "--deadline=600",
    ]);
    let output = python.args(options.split(' ')).current_dir(prefix).output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

#[test]
fn the_script_refuses_without_a_gpu() {
    let folder = tempfile::tempdir().unwrap();
    let mut python = process::command("python3");
    python.arg("-B").arg(checkout("tests/hardware/run.py")).env("CUDA_VISIBLE_DEVICES", "");
    let output = python.current_dir(&folder).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(2) && error.starts_with("error: this needs an NVIDIA GPU"),
        "{error}"
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_script_reports_on_braid_beside_nccls_own_transport() {
    let prefix = unpacked(Architecture::X86_64);
    let (status, text) = on_the_double(prefix.path(), "", "--work=all-reduce --work=put --work=profiler");
    assert_eq!(status, Some(0), "{text}");
    let report =
        run(Command::new("tar").args(["-xOf", "report.tar.gz", "report/report.md"]).current_dir(&prefix));
    for (case, result) in [
        ("| all-reduce | tcp | Socket |", "| passed |"),
        ("| all-reduce | tcp | Braid |", "| passed |"),
        ("| put | tcp | Socket |", "| not run: NCCL's own needs RDMA |"),
        ("| put | tcp | Braid |", "| passed |"),
        ("| profiler | tcp | Braid |", "| passed |"),
    ] {
        assert!(report.lines().any(|line| line.starts_with(case) && line.ends_with(result)), "{report}");
    }
}

#[test]
fn the_script_fails_on_a_wrong_byte() {
    let prefix = unpacked(Architecture::X86_64);
    let (status, text) = on_the_double(prefix.path(), FLIP_A_BIT, "--work=all-reduce");
    assert!(status == Some(1) && text.contains("WRONG DATA"), "{text}");
}
