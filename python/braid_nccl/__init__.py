"""Braid's plugins for NCCL. Call `enable` before the first communicator is made."""

from __future__ import annotations

import ctypes
import os
import warnings
from pathlib import Path

__all__ = ["enable"]

_FOLDER = Path(__file__).resolve().parent
# NCCL cuts a plugin's name here, and splits it at commas.
_LONGEST_PATH = 254


def enable(*, gin: bool = False, profiler: bool = False) -> dict[str, str]:
    """Has NCCL use Braid's net and RMA plugins, in this process and its children.

    `gin` adds Braid's own GIN queues, and `profiler` the profiler. The result is the
    variables that were set. One that held another value is replaced, with a warning.

    NCCL chooses its plugins once, at its first communicator. If that has passed, later
    communicators fail to start, since `NCCL_NET=Braid` forbids a fall-back.

    Raises `OSError`, and changes nothing, if NCCL could not load a plugin.
    """
    wanted = {"net": True, "rma": True, "gin": gin, "profiler": profiler}
    kinds = [kind for kind, is_wanted in wanted.items() if is_wanted]
    variables = {f"NCCL_{kind.upper()}_PLUGIN": _loadable(kind) for kind in kinds}
    variables["NCCL_NET"] = "Braid"
    if gin:
        variables["NCCL_GIN_TYPE"] = "4"
    for name, value in variables.items():
        if (old := os.environ.get(name, "")).lower() not in (
            "",
            "braid",
            value.lower(),
        ):
            warnings.warn(f"Braid replaces {name}={old}", stacklevel=2)
    os.environ.update(variables)
    return variables


def _loadable(kind: str) -> str:
    path = str(_FOLDER / "lib" / f"libnccl-{kind}-braid.so")
    if "," in path or len(os.fsencode(path)) > _LONGEST_PATH:
        raise OSError(
            f"NCCL cannot load {path}: install Braid under a path with no comma, "
            f"so that this one has at most {_LONGEST_PATH} bytes"
        )
    # NCCL would hide the loader's error.
    ctypes.CDLL(path)
    return path
