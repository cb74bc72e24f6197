"""A loaded PTX module, and the launch of its kernels a batch of blocks at a time."""

from __future__ import annotations

import functools
import math

import numpy as np

from tinygrad_nv.simulator.ptx.blocks import build_blocks
from tinygrad_nv.simulator.ptx.control import run
from tinygrad_nv.simulator.ptx.errors import SimulatorError
from tinygrad_nv.simulator.ptx.memory import AddressSpace
from tinygrad_nv.simulator.ptx.numbers import Array
from tinygrad_nv.simulator.ptx.operands import SPECIAL, Operands
from tinygrad_nv.simulator.ptx.parser import Entry, parse
from tinygrad_nv.simulator.ptx.shared import SharedMemory
from tinygrad_nv.simulator.ptx.threads import WARP, Counts, Threads

Sizes = tuple[int, int, int]
# Enough to hide NumPy's cost per call, and few enough to stay in the processor's cache.
_BATCH_THREADS, _BATCH_BYTES = 1 << 14, 1 << 22
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)


def _special(name: str, grid: Sizes, block: Sizes, numbers: Array, within: Array) -> Array:
    """A special register, for the threads numbered `within` in each of the blocks `numbers`."""
    if name == "%laneid":
        return np.tile(within % WARP, len(numbers))
    axis, sizes = "xyz".index(name[-1]), grid if "cta" in name else block
    if name.startswith("%n"):
        return np.array([sizes[axis]])
    places = (numbers if "cta" in name else within) // math.prod(sizes[:axis]) % sizes[axis]
    return places.repeat(len(within)) if "cta" in name else np.tile(places, len(numbers))


class Kernel:
    def __init__(self, entry: Entry) -> None:
        self.name = entry.name
        self.parameters = tuple(entry.parameters.places.values())
        """The offset and size of each."""
        self.parameter_bytes = entry.parameters.size
        self.static_shared_bytes = entry.shared.size
        self._bounds, self._local_bytes = entry.bounds, entry.local.size
        self._file = Operands(entry)
        self._blocks = build_blocks(self._file)

    def _check(self, grid: Sizes, block: Sizes, parameters: bytes) -> None:
        most = math.prod(self._bounds.get("maxntid", (1024,)))
        sizes = zip((*grid, *block), _MAX_GRID + _MAX_BLOCK, strict=True)
        if math.prod(block) > most or not all(1 <= size <= limit for size, limit in sizes):
            raise SimulatorError(f"a grid of {grid} blocks of {block} threads is beyond its limits")
        if (required := (*self._bounds.get("reqntid", block), 1, 1)[:3]) != tuple(block):
            raise SimulatorError(f"it needs blocks of {required} threads, not {block}")
        if len(parameters) < self.parameter_bytes:
            raise SimulatorError(
                f"it takes {self.parameter_bytes} bytes of parameters, not {len(parameters)}"
            )

    def launch(
        self,
        memory: AddressSpace,
        grid: Sizes,
        block: Sizes,
        parameters: bytes,
        shared_bytes: int = 0,
        max_steps: float = math.inf,
        profile: bool = False,
    ) -> Counts:
        """Run to the end. `shared_bytes` is the dynamic part. Only `profile` fills the counts."""
        file, counts, size = self._file, Counts(), math.prod(block)
        in_warps = any(each.meets == "warp" for each in self._blocks)
        within = np.arange(size + -size % WARP * in_warps)
        shared_bytes += self.static_shared_bytes
        block_bytes = shared_bytes + len(within) * self._local_bytes + 1
        batch = max(1, min(_BATCH_THREADS // len(within), _BATCH_BYTES // block_bytes))
        try:
            self._check(grid, block, parameters)
            for first in range(0, math.prod(grid), batch):
                numbers = np.arange(first, min(first + batch, math.prod(grid)))
                registers, shape = list(file.initial), (len(numbers), len(within))
                for name in SPECIAL & file.slots.keys():
                    values = _special(name, grid, block, numbers, within)
                    registers[file.slots[name]] = values.astype(np.uint32)
                threads = Threads(
                    registers,
                    *shape,
                    memory,
                    bytes(parameters),
                    SharedMemory(*shape, shared_bytes, file.narrowest_shared),
                    self._local_bytes,
                    counts if profile else None,
                )
                with np.errstate(all="ignore"):
                    run(self._blocks, threads, np.tile(within < size, len(numbers)), max_steps)
        except SimulatorError as error:
            raise type(error)(f"{self.name}: {error}") from None
        return counts


@functools.lru_cache(256)
def _load(ptx: str) -> tuple[tuple[int, int], str, dict[str, Kernel]]:
    version, target, entries = parse(ptx)
    return version, target, {entry.name: Kernel(entry) for entry in entries}


class Module:
    """Raises SimulatorError if `ptx` holds anything that cannot be run, reached or not."""

    def __init__(self, ptx: str) -> None:
        self.version, self.target, self.kernels = _load(ptx)
