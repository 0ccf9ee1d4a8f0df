"""Makes Braid's wheel, for `pip install` from source and for `cargo xtask dist`."""

from __future__ import annotations

import base64
import hashlib
import json
import platform
import shutil
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGE = "braid_nccl"
PLUGINS = ("net", "rma", "gin", "profiler")

METADATA = """\
Metadata-Version: 2.4
Name: braid-nccl
Version: {version}
Summary: Net, RMA, GIN and profiler plugins for NCCL
License-Expression: Apache-2.0
License-File: LICENSE
Requires-Python: >=3.9
Description-Content-Type: text/markdown

"""

WHEEL = """\
Wheel-Version: 1.0
Generator: braid_wheel
Root-Is-Purelib: false
Tag: {tag}
"""

ENTRY_POINTS = f"[console_scripts]\nbraid = {PACKAGE}.__main__:main\n"


class UnsupportedOperation(Exception):
    """Tells a front end to build the wheel directly (PEP 517)."""


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    raise UnsupportedOperation("Braid's source is its git repository")


def build_wheel(
    wheel_directory: str,
    config_settings: object = None,
    metadata_directory: str | None = None,
) -> str:
    """Compiles for this machine's architecture and glibc."""
    if sys.platform != "linux":
        sys.exit("error: Braid runs only on Linux")
    if shutil.which("cargo") is None:
        sys.exit("error: building Braid needs Rust, and cargo is not on the PATH")
    packages = [f"--package=braid-{name}" for name in ("cli", *PLUGINS)]
    output = "--message-format=json-render-diagnostics"
    messages = cargo("build", "--release", "--locked", output, *packages)
    programs = (json.loads(line).get("executable") for line in messages.splitlines())
    built = Path(next(filter(None, programs))).parent
    members = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))
    version = next(
        p["version"] for p in members["packages"] if p["name"] == "braid-cli"
    )
    return pack(built, Path(wheel_directory), version, f"linux_{platform.machine()}")


def cargo(*arguments: str) -> str:
    command = ["cargo", *arguments]
    result = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(f"error: `{' '.join(command)}` failed")
    return result.stdout


def pack(built: Path, folder: Path, version: str, platform_tag: str) -> str:
    """Packs cargo's output in `built` into a wheel in `folder`, and gives its name."""
    version = version.replace("-", "")
    tag, info = f"py3-none-{platform_tag}", f"{PACKAGE}-{version}.dist-info"
    programs = {f"{PACKAGE}/bin/braid": built / "braid"}
    for kind in PLUGINS:
        name = f"{PACKAGE}/lib/libnccl-{kind}-braid.so"
        programs[name] = built / f"libnccl_{kind}_braid.so"
    sources = sorted((CHECKOUT / "python" / PACKAGE).glob("*.py"))
    readme = (CHECKOUT / "README.md").read_bytes()
    files = {
        **{name: path.read_bytes() for name, path in programs.items()},
        **{f"{PACKAGE}/{path.name}": path.read_bytes() for path in sources},
        f"{PACKAGE}/py.typed": b"",
        f"{info}/METADATA": METADATA.format(version=version).encode() + readme,
        f"{info}/WHEEL": WHEEL.format(tag=tag).encode(),
        f"{info}/entry_points.txt": ENTRY_POINTS.encode(),
        f"{info}/licenses/LICENSE": (CHECKOUT / "LICENSE").read_bytes(),
    }
    record = "".join(record_line(name, data) for name, data in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    path = folder / f"{PACKAGE}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            mode = 0o755 if name in programs else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path.name


def record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
    return f"{name},sha256={digest.decode()},{len(data)}\n"


if __name__ == "__main__":
    print(pack(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4]))
