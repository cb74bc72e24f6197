"""From a QMD to a run: the machine code that it points to is checked, and its PTX is run."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tinygrad_nv.driver.kernel import qmd
from tinygrad_nv.driver.kernel.cubin import Cubin
from tinygrad_nv.driver.kernel.generations import GENERATIONS
from tinygrad_nv.simulator.chips import Chip
from tinygrad_nv.simulator.ptx import AddressSpace, Kernel, SimulatorError

_FETCHED_AHEAD = 1024
CLUSTERS_BUILT, MULTIPROCESSORS_PER_CLUSTER = 96, 2
"""As if the chip had 12 groups of 8 clusters, of which some are disabled."""


def check(condition: object, complaint: str) -> None:
    if not condition:
        raise SimulatorError(complaint)


class Source(NamedTuple):
    cubin: Cubin
    kernel: Kernel


class Sources:
    """The kernel that was last loaded at each address. Different PTX can give the same code."""

    def __init__(self) -> None:
        self._loaded: dict[int, Source] = {}

    def add(self, address: int, cubin: Cubin, kernel: Kernel) -> None:
        self._loaded[address] = Source(cubin, kernel)

    def at(self, space: AddressSpace, address: int) -> Source:
        check(address in self._loaded, f"no kernel starts at {address:#x}")
        cubin = self._loaded[address].cubin
        found = space.view(address, cubin.code_bytes + _FETCHED_AHEAD)[: cubin.code_bytes].tobytes()
        check(cubin.image.startswith(found), f"the code at {address:#x} is not that of its cubin")
        return self._loaded[address]


@dataclass
class ComputeState:
    """What methods have set, and what the engine's caches hold."""

    shared_window: int = 0
    local_window: int = 0
    local_memory: int = 0
    local_bytes_per_cluster: int = 0
    code: dict[int, Source] = field(default_factory=dict)


class Launch:
    def __init__(self, chip: Chip, space: AddressSpace, address: int) -> None:
        self._chip, self._space, self._generation = chip, space, GENERATIONS[chip.generation]
        self._fields = qmd.LAYOUTS[self._generation.qmd_version]
        self._bits = int.from_bytes(space.view(address, qmd.QMD_BYTES).tobytes(), "little")
        check(
            not self._bits & ~_known_bits(self._generation.qmd_version), "unknown QMD bits are set"
        )

    def _get(self, name: str, bank: int = 0) -> int:
        return self._fields[name].decode(self._bits, bank)

    def _bank(self, number: int) -> bytes:
        check(self._get("CONSTANT_BUFFER_VALID", number), f"constant bank {number} is not bound")
        check(self._get("CONSTANT_BUFFER_INVALIDATE", number), f"bank {number} may be stale")
        address, nbytes = (self._get(f"CONSTANT_BUFFER_{x}", number) for x in ("ADDR", "SIZE"))
        check(address % 64 == 0, f"constant bank {number} is misaligned")
        return self._space.view(address, nbytes).tobytes()

    def _check_resources(self, cubin: Cubin, state: ComputeState, threads: int) -> None:
        chip, version = self._chip, (self._get("QMD_MAJOR_VERSION"), self._get("QMD_MINOR_VERSION"))
        check(version == self._generation.qmd_version, f"a QMD of version {version}")
        if "QMD_TYPE" in self._fields:
            check(self._get("QMD_TYPE") == qmd.QMD_TYPE_GRID_CTA, "the QMD is not of a grid")
        check(self._get("INVALIDATE_SHADER_DATA_CACHE"), "the kernel may read stale data")
        registers = self._get("REGISTER_COUNT")
        check(cubin.registers <= registers <= 65536 // threads, f"{registers} registers a thread")
        check(self._get("BARRIER_COUNT") >= cubin.barriers, "too few barriers")
        least, target, most = (
            (self._get(f"{x}_SM_CONFIG_SHARED_MEM_SIZE") - 1) * 4 for x in ("MIN", "TARGET", "MAX")
        )
        offered = {least, target, most} <= set(self._generation.shared_kib)
        fits = self._get("SHARED_MEMORY_SIZE") <= least << 10 and least <= target <= most
        check(offered and fits, f"shared memory of {least}, {target} and {most} KiB")
        check(state.shared_window and state.local_window, "the memory windows are not set")
        if chip.capability >= 90:
            check(state.shared_window % (1 << 32) == 0, "the shared window is misaligned")
        if stack := self._get("SHADER_LOCAL_MEMORY_LOW_SIZE"):
            needed = stack * 32 * chip.warps_per_multiprocessor * MULTIPROCESSORS_PER_CLUSTER
            size = state.local_bytes_per_cluster
            check(size >= needed and size % (32 << 10) == 0, "too little local memory is set")
            check(state.local_memory % (128 << 10) == 0, "local memory is misaligned")
            self._space.view(state.local_memory, size * CLUSTERS_BUILT)

    def prepare(self, state: ComputeState, sources: Sources) -> Callable[[], object]:
        address = self._get("PROGRAM_ADDRESS")
        check(address % 128 == 0, "the code is misaligned")
        if address not in state.code:
            state.code[address] = sources.at(self._space, address)
        cubin, kernel = state.code[address]
        x, y, z = (self._get(f"GRID_{axis}") for axis in ("WIDTH", "HEIGHT", "DEPTH"))
        width, height, depth = (self._get(f"CTA_THREAD_DIMENSION{axis}") for axis in range(3))
        grid, block = (x, y, z), (width, height, depth)
        self._check_resources(cubin, state, max(width * height * depth, 1))
        placed = cubin.placed(address)
        for number, (offset, nbytes) in cubin.banks.items():
            check(self._bank(number) == placed[offset:][:nbytes], f"bank {number} holds other data")
        bank, places = self._bank(0), self._generation.bank_head
        told = [struct.unpack_from("<3I", bank, x) for x in (places.grid, places.block)]
        check(told == [grid, block], "the sizes in bank 0 are not those of the QMD")
        (top,) = struct.unpack_from("<I", bank, places.stack_top)
        stack = self._get("SHADER_LOCAL_MEMORY_LOW_SIZE")
        check(cubin.stack_bytes <= top <= stack, "the stack lies outside local memory")
        dynamic = self._get("SHARED_MEMORY_SIZE") - cubin.shared_bytes
        check(dynamic >= 0, "too little shared memory")
        parameters = bank[cubin.parameter_offset :]
        steps = self._chip.max_steps
        return lambda: kernel.launch(self._space, grid, block, parameters, dynamic, steps)


@functools.cache
def _known_bits(version: tuple[int, int]) -> int:
    fields = qmd.LAYOUTS[version].values()
    return sum(x.bits(bank).mask for x in fields for bank in range(8 if x.stride else 1))
