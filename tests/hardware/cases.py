"""The cases of `run.py`: their settings, and how one is run and judged."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

WORKS = ("all-reduce", "put", "gin", "profiler")
TRANSPORTS = ("tcp", "rdma")
PLUGINS = ("net", "rma", "gin", "profiler")


@dataclass
class Node:
    braid: Path
    libnccl: Path
    gpus: int
    folder: Path
    rounds: int
    deadline: float

    @property
    def kernel(self) -> Path:
        return self.folder / "gin.so"

    def plugin(self, kind: str) -> Path:
        name = f"libnccl-{kind}-braid.so"
        path = self.braid / "lib64" / name
        return path if path.exists() else self.braid / "lib" / name


@dataclass
class Case:
    work: str
    transport: str
    on_braid: bool
    verdict: str = "not run"
    reason: str = ""
    # The slowest rank's, by size in bytes.
    microseconds: dict[str, float] = field(default_factory=dict)

    @property
    def network(self) -> str:
        own = "IB" if self.transport == "rdma" else "Socket"
        return "Braid" if self.on_braid else own

    @property
    def name(self) -> str:
        return f"{self.work}-{self.transport}-{self.network}"

    def variables(self, node: Node, folder: Path) -> dict[str, str]:
        kinds = {"net", {"put": "rma", "all-reduce": "net"}.get(self.work, self.work)}
        variables = {"NCCL_SOCKET_IFNAME": "lo", **os.environ}
        for name in ("NCCL_GIN_TYPE", "NCCL_DEBUG_FILE", "BRAID_DIR"):
            variables.pop(name, None)
        for kind in PLUGINS:
            path = node.plugin(kind) if self.on_braid and kind in kinds else "none"
            variables[f"NCCL_{kind.upper()}_PLUGIN"] = str(path)
        variables.update(
            NCCL_NET=self.network,
            NCCL_IB_DISABLE=str(int(self.transport == "tcp")),
            NCCL_MULTI_RANK_GPU_ENABLE=str(int(node.gpus == 1)),
            NCCL_MNNVL_ENABLE="0",
            NCCL_RAS_ENABLE="0",
            NCCL_DEBUG="INFO",
            NCCL_DEBUG_SUBSYS="INIT,ENV,NET",
            BRAID_TRANSPORT=self.transport,
        )
        if self.work == "put":
            variables["NCCL_GIN_TYPE"] = "2"
        if self.work == "gin" and self.on_braid:
            variables["NCCL_GIN_TYPE"] = "4"
        if self.work == "profiler":
            variables["BRAID_DIR"] = str(folder / "records")
        return variables

    def evidence(self) -> list[str]:
        """What each rank must log, since NCCL falls back silently."""
        lines = [f"Using network {self.network}", f"via NET/{self.network}/"]
        if self.on_braid and self.work == "put":
            lines.append("RMA/Plugin: Assigned plugin Braid")
        if self.on_braid and self.work == "gin":
            lines.append("GIN queues on")
        return lines

    def run(self, node: Node) -> None:
        folder, ranks = node.folder / self.name, range(max(node.gpus, 2))
        folder.mkdir()
        logs = [folder / f"rank-{rank}.log" for rank in ranks]
        self.reason = self.run_ranks(node, folder, logs) or self.judge(
            node, folder, logs
        )
        self.verdict = "FAILED" if self.reason else "passed"
        if not self.reason:
            files = (folder / f"times-{rank}.json" for rank in ranks)
            times = [json.loads(file.read_text()) for file in files]
            self.microseconds = {s: max(own[s] for own in times) for s in times[0]}

    def run_ranks(self, node: Node, folder: Path, logs: list[Path]) -> str:
        """Gives the reason if a rank fails. None outlives this call."""
        program = Path(__file__).with_name("rank.py")
        words = [sys.executable, program, self.work, node.libnccl, node.kernel, folder]
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank, log in enumerate(logs):
                # As a host of its own, a rank cannot use NVLink or shared memory.
                own = {**self.variables(node, folder), "NCCL_HOSTID": f"node{rank}"}
                command = [str(word) for word in (*words, rank, len(logs), node.rounds)]
                with log.open("w") as out:
                    ranks.append(
                        subprocess.Popen(command, env=own, stdout=out, stderr=out)
                    )
            end = time.monotonic() + node.deadline
            while time.monotonic() < end:
                codes = [process.poll() for process in ranks]
                if all(code == 0 for code in codes):
                    return ""
                for rank, code in enumerate(codes):
                    if code:
                        return f"rank {rank} ended with {code}: {cause(logs[rank])}"
                time.sleep(0.1)
            return f"no end within {node.deadline:g} s"
        finally:
            for process in ranks:
                process.kill()
                process.wait()

    def judge(self, node: Node, folder: Path, logs: list[Path]) -> str:
        for log in logs:
            text = log.read_text(errors="replace")
            for line in self.evidence():
                if line not in text:
                    return f"{log.name} lacks `{line}`"
        if self.work != "profiler":
            return ""
        command = [str(node.braid / "bin/braid"), "report", "--json", "records"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if report.returncode != 0:
            return report.stderr.strip() or "braid report failed"
        return (
            "" if json.loads(report.stdout)["collectives"] else "nothing was recorded"
        )


def cause(log: Path) -> str:
    """NCCL's last warning, and the rank's own error."""
    lines = log.read_text(errors="replace").splitlines()
    warnings = [line.split("NCCL WARN ")[1] for line in lines if "NCCL WARN " in line]
    errors = [line for line in lines if line.startswith("OSError")]
    return "; ".join(warnings[-1:] + errors[-1:]) or f"see {log.name}"
