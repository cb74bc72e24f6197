"""The GPU's address space, and the error for all that the simulator refuses."""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np

from tinycore.backend import DeviceError

Array = np.ndarray[Any, Any]


class SimulatorError(DeviceError):
    """Something that would fault, hang or be undefined on the hardware, or is unknown."""


class AddressSpace:
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._memory: dict[int, Array] = {}

    def map(self, address: int, memory: Array) -> None:
        bisect.insort(self._starts, address)
        self._memory[address] = memory

    def unmap(self, address: int) -> None:
        self._starts.remove(address)
        del self._memory[address]

    def view(self, address: int, nbytes: int) -> Array:
        """Bytes that lie within one mapping."""
        position = bisect.bisect_right(self._starts, address)
        start = self._starts[position - 1] if position else address
        found = self._memory[start][address - start :] if position else np.empty(0, np.uint8)
        if len(found) < nbytes:
            raise SimulatorError(f"the address {address + len(found):#x} is not mapped")
        return found[:nbytes]

    def words(self, address: int, count: int) -> Array:
        if address % 4:
            raise SimulatorError(f"{address:#x} is not the address of a word")
        return self.view(address, 4 * count).view(np.uint32)
