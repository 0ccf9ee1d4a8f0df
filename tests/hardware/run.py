#!/usr/bin/env python3
"""Runs real NCCL through Braid on this node's GPUs, beside NCCL's own transports.

It checks and times all-reduce, put with signal, GIN and the profiler, over TCP and over
RDMA, and writes a report. It exits with 0 if all that ran passed, with 1 if a case
failed, and with 2 if nothing could run. docs/hardware.md has more.
"""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import time
from importlib import metadata
from pathlib import Path
from typing import NoReturn

import gpu
from cases import PLUGINS, TRANSPORTS, WORKS, Case, Node
from rank import SIZES

HERE = Path(__file__).resolve().parent
OLDEST_NCCL = 23007


def refuse(reason: str) -> NoReturn:
    print(f"error: {reason}", file=sys.stderr)
    sys.exit(2)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, staged = parser.add_argument, HERE.parents[1] / "target/braid"
    add("--braid", type=Path, default=staged, help="the folder with bin/braid")
    add("--nccl", type=Path, help="libnccl.so.2 (default: that of NVIDIA's wheel)")
    add("--report", type=Path, help="a new folder (default: braid-hardware-TIME)")
    add("--work", choices=WORKS, action="append", help="only this work")
    add("--transport", choices=TRANSPORTS, action="append", help="only this transport")
    add("--rounds", type=int, default=20, help="operations to time (default: 20)")
    add("--deadline", type=float, default=180, help="seconds for a case (default: 180)")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more")
    return options


def count_gpus() -> int:
    try:
        if gpus := gpu.cuda().number("cuDeviceGetCount"):
            return gpus
        reason = "the driver lists none"
    except OSError as error:
        reason = str(error)
    refuse(f"this needs an NVIDIA GPU ({reason}). `cargo xtask demo` runs without one.")


def find_nccl() -> Path:
    for wheel in ("nvidia-nccl-cu13", "nvidia-nccl-cu12"):
        try:
            files = metadata.distribution(wheel)
        except metadata.PackageNotFoundError:
            continue
        return Path(str(files.locate_file("nvidia/nccl/lib/libnccl.so.2")))
    refuse("found no NCCL. Run `pip install nvidia-nccl-cu13==2.30.7`, or give --nccl.")


def check_nccl(path: Path) -> int:
    try:
        version = gpu.Library(str(path)).number("ncclGetVersion")
    except OSError as error:
        refuse(f"could not load NCCL: {error}")
    if version < OLDEST_NCCL:
        refuse(f"{path} is NCCL {version}, and this needs {OLDEST_NCCL} or later")
    return version


def output(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return (result.stdout + result.stderr).strip()


def compile_kernel(node: Node) -> str:
    """Gives the reason if GIN's kernel could not be made."""
    if shutil.which("nvcc") is None:
        return "nvcc is not on the PATH"
    options = (
        "-std=c++17 -arch=native -shared -Xcompiler=-fPIC --expt-relaxed-constexpr"
    )
    command = ["nvcc", *options.split(), f"-I{node.libnccl.parents[1] / 'include'}"]
    command += [str(HERE / "gin.cu"), "-o", str(node.kernel)]
    with (node.folder / "nvcc.log").open("w") as log:
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    return "nvcc failed: see nvcc.log" if status else ""


def obstacle(case: Case, kernel_trouble: str) -> str:
    if case.transport == "rdma" and not any(Path("/sys/class/infiniband").glob("*")):
        return "this node has no RDMA device"
    if case.network == "Socket" and case.work != "all-reduce":
        return "NCCL's own needs RDMA"
    return kernel_trouble if case.work == "gin" else ""


def row(case: Case) -> str:
    times = [f"{time:.1f}" for time in case.microseconds.values()] or [""] * len(SIZES)
    result = f"{case.verdict}: {case.reason}" if case.reason else case.verdict
    return (
        f"| {' | '.join([case.work, case.transport, case.network, *times, result])} |"
    )


def describe(node: Node, version: int) -> str:
    settings = (
        it for it in os.environ.items() if it[0].startswith(("NCCL_", "BRAID_"))
    )
    commands = [["nvidia-smi"], ["nvidia-smi", "topo", "-m"], ["ibv_devinfo"]]
    parts = [
        f"{output(str(node.braid / 'bin/braid'), '--version')}, NCCL {version}",
        f"{platform.platform()}, GPUs: {node.gpus}",
        " ".join(f"{name}={value}" for name, value in sorted(settings)),
        *(f"$ {' '.join(command)}\n{output(*command)}" for command in commands),
    ]
    return "\n\n".join(filter(None, parts))


def prepare(options: argparse.Namespace) -> tuple[Node, int]:
    gpus, libnccl = count_gpus(), (options.nccl or find_nccl()).resolve()
    folder = options.report or Path(time.strftime("braid-hardware-%Y%m%d-%H%M%S"))
    braid = options.braid.resolve()
    node = Node(
        braid, libnccl, gpus, folder.resolve(), options.rounds, options.deadline
    )
    for path in (braid / "bin/braid", *map(node.plugin, PLUGINS)):
        if not path.exists():
            refuse(f"there is no {path}. Run `cargo xtask build`, or give --braid.")
    version = check_nccl(libnccl)
    try:
        node.folder.mkdir(parents=True)
    except OSError as error:
        refuse(f"could not make a new folder for the report: {error}")
    return node, version


def main() -> int:
    options = parse()
    node, version = prepare(options)
    works = [it for it in WORKS if it in (options.work or WORKS)]
    transports = [it for it in TRANSPORTS if it in (options.transport or TRANSPORTS)]
    cases = [
        Case(work, transport, on_braid)
        for work in works
        for transport in transports
        for on_braid in (False, True)
        if on_braid or work != "profiler"
    ]
    kernel_trouble = compile_kernel(node) if "gin" in works else ""
    sizes = " | ".join(f"us for {size:,} B" for size in SIZES)
    head = f"| Work | Transport | Network | {sizes} | Result |"
    with (node.folder / "report.md").open("w") as report:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=report, flush=True)

        say(f"{head}\n{'|---' * (len(SIZES) + 4)}|")
        for case in cases:
            case.reason = obstacle(case, kernel_trouble)
            if not case.reason:
                case.run(node)
            say(row(case))
        report.write(f"\n```text\n{describe(node, version)}\n```\n")
    node.kernel.unlink(missing_ok=True)
    with tarfile.open(f"{node.folder}.tar.gz", "w:gz") as archive:
        archive.add(node.folder, node.folder.name)
    print(
        f"\nPlease send us {node.folder}.tar.gz. It names this host and its addresses."
    )
    verdicts = {case.verdict for case in cases}
    if verdicts == {"not run"}:
        refuse("no case could run")
    return int("FAILED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
