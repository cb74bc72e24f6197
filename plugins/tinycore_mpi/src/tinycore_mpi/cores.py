"""Divides a host's cores among its ranks."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from tinycore import Device, DeviceError
from tinycore.backend import options, set_options
from tinycore_mpi.world import host, local_rank


def _by_core(cpus: Iterable[int]) -> list[int]:
    """In an order that keeps the threads of a core together, and the cores of a socket."""

    def place(cpu: int) -> tuple[int, ...]:
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        try:
            return *(int((folder / x).read_text()) for x in ("physical_package_id", "core_id")), cpu
        except (OSError, ValueError):
            return 0, cpu, cpu

    return sorted(cpus, key=place)


def share_of(allowed: Sequence[Sequence[int]], position: int) -> tuple[Sequence[int], int]:
    """The CPUs and the thread count of one rank, given the CPUs that each of a host may use."""
    own = allowed[position]
    rivals = [i for i, cpus in enumerate(allowed) if not set(cpus).isdisjoint(own)]
    each, turn = len(own) // len(rivals), rivals.index(position)
    if not each or any(allowed[i] != own for i in rivals):
        return own, max(each, 1)
    return own[turn * each : (turn + 1) * each], each


def _threads_of(device: str) -> int | None:
    try:
        return Device[device].compiler.target.parallelism
    except DeviceError:
        return None


def take_share_of_cores() -> None:
    """Unless THREADS is set. It must run before the CPU device opens."""
    can_pin = hasattr(os, "sched_setaffinity")
    own = _by_core(os.sched_getaffinity(0) if can_pin else range(os.cpu_count() or 1))
    allowed = host.allgather(own)
    if options().THREADS or len(allowed) == 1:
        return
    cpus, threads = share_of(allowed, local_rank)
    # A container's quota may be below its count of CPUs, and then all its ranks share that.
    if (usable := _threads_of("NULL+CPU")) is not None and usable < len(own):
        threads = max(1, min(threads, usable // len(allowed)))
    if can_pin:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)
    set_options(THREADS=threads)
    if (found := _threads_of("CPU")) is not None and found > threads:
        warnings.warn(
            f"the CPU was opened with {found} threads, but this rank's share is {threads}; "
            "import tinycore_mpi before making a tensor",
            RuntimeWarning,
            stacklevel=3,
        )
