"""The GPU that is simulated for each architecture."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tinycore.backend import DeviceError

GPU_COUNT = 8


@dataclass
class Chip:
    """The sizes are those of NVIDIA's data sheets and of the CUDA programming guide."""

    name: str
    capability: int
    generation: str
    sm_version: int
    """As the kernel driver reports it."""
    multiprocessors: int
    warps_per_multiprocessor: int
    shared_kib: int
    """The most that a block can have."""
    memory_bytes: int = 4 << 30
    """Less than the real one has, since it comes out of the host's."""
    max_steps: float = math.inf
    """A launch that takes more never ends, as far as the host can tell."""


_ROWS = [
    ("T4", 75, "TU102", 0x705, 40, 32, 64),
    ("A100", 80, "GA100", 0x802, 108, 64, 163),
    ("RTX 3090", 86, "GA102", 0x806, 82, 48, 99),
    ("RTX 4090", 89, "AD102", 0x809, 128, 48, 99),
    ("H100", 90, "GH100", 0x900, 132, 64, 227),
    ("B200", 100, "GB100", 0xA00, 148, 64, 227),
    ("RTX 5090", 120, "GB202", 0xA04, 170, 48, 99),
]


def chip_for(arch: str) -> Chip:
    rows = {f"sm_{row[1]}": row for row in _ROWS}
    if (row := rows.get(arch or "sm_80")) is None:
        raise DeviceError(f"the simulator has no {arch}, only {', '.join(rows)}")
    return Chip(f"simulated {row[0]}", *row[1:])
