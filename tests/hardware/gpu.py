"""The CUDA driver and NCCL, through ctypes."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int


class Library:
    """A library whose functions give 0 on success."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise OSError(f"{name} gave error {status}")

    def number(self, name: str) -> int:
        """Calls a function whose only argument is an `int*`."""
        value = c_int()
        self.call(name, byref(value))
        return value.value


def cuda() -> Library:
    driver = Library("libcuda.so.1")
    driver.call("cuInit", 0)
    return driver
