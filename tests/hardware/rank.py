"""One rank of `run.py`. It does one kind of work, checks every byte, and times it."""

from __future__ import annotations

import ctypes
import json
import sys
import time
from array import array
from collections.abc import Callable
from ctypes import byref, c_char, c_int, c_size_t, c_void_p
from pathlib import Path

import gpu

SIZES = (4, 64 << 10, 16 << 20)
UINT8, FLOAT32, SUM, NON_BLOCKING, SYMMETRIC = 1, 7, 0, 1, 1


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", c_char * 128)]


def pattern(size: int, scale: int, shift: int) -> bytes:
    """Floats whose sums are exact. The period is prime, so a misplaced chunk shows."""
    period = array("f", (scale * (at + shift) for at in range(1, 1010))).tobytes()
    return (period * (size // len(period) + 1))[:size]


class Rank:
    def __init__(
        self, libnccl: str, index: int, ranks: int, rounds: int, meeting: Path
    ) -> None:
        self.index, self.ranks, self.rounds = index, ranks, rounds
        self.next, self.previous = (index + 1) % ranks, (index - 1) % ranks
        self.cuda, self.nccl = gpu.cuda(), gpu.Library(libnccl)
        device, context = c_int(), c_void_p()
        ordinal = index % self.cuda.number("cuDeviceGetCount")
        self.cuda.call("cuDeviceGet", byref(device), ordinal)
        self.cuda.call("cuDevicePrimaryCtxRetain", byref(context), device)
        self.cuda.call("cuCtxSetCurrent", context)
        self.stream, self.comm = c_void_p(), c_void_p()
        self.cuda.call("cuStreamCreate", byref(self.stream), NON_BLOCKING)
        unique = self.agree(meeting)
        self.nccl.call("ncclCommInitRank", byref(self.comm), ranks, unique, index)
        self.source, self.target, self.spare = (self.allocate() for _ in range(3))
        self.windows: list[c_void_p] = []

    def agree(self, meeting: Path) -> UniqueId:
        if self.index == 0:
            unique, partial = UniqueId(), meeting.with_suffix(".partial")
            self.nccl.call("ncclGetUniqueId", byref(unique))
            partial.write_bytes(bytes(unique))
            partial.rename(meeting)
        while not meeting.exists():
            time.sleep(0.05)
        return UniqueId.from_buffer_copy(meeting.read_bytes())

    def allocate(self) -> c_void_p:
        address = c_void_p()
        self.nccl.call("ncclMemAlloc", byref(address), c_size_t(max(SIZES)))
        return address

    def open_windows(self) -> None:
        for buffer in (self.source, self.target):
            window = c_void_p()
            where = (buffer, c_size_t(max(SIZES)), byref(window))
            self.nccl.call("ncclCommWindowRegister", self.comm, *where, SYMMETRIC)
            if not window:
                raise OSError("NCCL gave no window: it found no usable RMA or GIN")
            self.windows.append(window)

    def all_reduce(self, source: c_void_p, target: c_void_p, size: int) -> None:
        what = (c_size_t(size // 4), FLOAT32, SUM)
        self.nccl.call("ncclAllReduce", source, target, *what, self.comm, self.stream)

    def put(self, size: int) -> None:
        what = (self.source, c_size_t(size), UINT8)
        where = (self.next, self.windows[1], c_size_t(0))
        self.nccl.call("ncclPutSignal", *what, *where, 0, 0, 0, self.comm, self.stream)
        one_signal = (c_int * 4)(1, self.previous, 0, 0)
        self.nccl.call("ncclWaitSignal", 1, one_signal, self.comm, self.stream)

    def meet(self) -> None:
        self.all_reduce(self.spare, self.spare, 4)
        self.cuda.call("cuStreamSynchronize", self.stream)

    def checked(
        self, step: Callable[[int], None], scale: int, size: int, n: int
    ) -> float:
        """Gives the microseconds of one of `n` steps, which must deliver `scale`."""
        sent, found = pattern(size, self.index + 1, n), (c_char * size)()
        self.cuda.call("cuMemcpyHtoD_v2", self.source, sent, c_size_t(size))
        self.cuda.call("cuMemcpyHtoD_v2", self.target, found, c_size_t(size))
        self.cuda.call("cuCtxSynchronize")
        self.meet()
        start = time.perf_counter()
        for _ in range(n):
            step(size)
        self.cuda.call("cuStreamSynchronize", self.stream)
        seconds = time.perf_counter() - start
        self.cuda.call("cuMemcpyDtoH_v2", found, self.target, c_size_t(size))
        if found.raw != pattern(size, scale, n):
            raise OSError(f"WRONG DATA in a transfer of {size} bytes")
        print(f"right: {n} x {size} bytes, in {seconds:.3f} s", flush=True)
        self.meet()
        return seconds / n * 1e6

    def measure(self, step: Callable[[int], None], scale: int) -> dict[int, float]:
        # A lone step shows a signal that came before its data. It also connects.
        for size in SIZES:
            self.checked(step, scale, size, 1)
        return {size: self.checked(step, scale, size, self.rounds) for size in SIZES}

    def gin(self, kernel: gpu.Library) -> dict[int, float]:
        def step(size: int) -> None:
            kernel.call("ginPut", *self.windows, c_size_t(size), self.stream)

        kernel.call("ginOpen", self.comm)
        times = self.measure(step, self.previous + 1)
        kernel.call("ginClose", self.comm)
        return times

    def close(self) -> None:
        for window in self.windows:
            self.nccl.call("ncclCommWindowDeregister", self.comm, window)
        self.nccl.call("ncclCommDestroy", self.comm)


def main(work: str, libnccl: str, kernel: str, folder: str, *numbers: str) -> None:
    index, ranks, rounds = map(int, numbers)
    rank = Rank(libnccl, index, ranks, rounds, Path(folder) / "unique-id")
    if work in ("put", "gin"):
        rank.open_windows()
    if work == "put":
        times = rank.measure(rank.put, rank.previous + 1)
    elif work == "gin":
        times = rank.gin(gpu.Library(kernel))
    else:
        times = rank.measure(
            lambda size: rank.all_reduce(rank.source, rank.target, size),
            sum(range(1, rank.ranks + 1)),
        )
    rank.close()
    (Path(folder) / f"times-{index}.json").write_text(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
