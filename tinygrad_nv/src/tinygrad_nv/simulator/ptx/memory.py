"""Global memory: host arrays mapped at device addresses, and checked accesses to them."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_nv.simulator.ptx.errors import AddressFault, MisalignedAddress, SimulatorError
from tinygrad_nv.simulator.ptx.numbers import Array

_CELLS = {width: np.dtype(f"u{width}" if width <= 8 else f"V{width}") for width in (1, 2, 4, 8, 16)}


def cells(data: Array, width: int) -> Array:
    """Bytes as items of `width` bytes, so that one index moves a whole vector."""
    return data[: len(data) // width * width].view(_CELLS[width])


def check_alignment(addresses: Array, width: int, space: str) -> None:
    if width > 1 and int(np.bitwise_or.reduce(addresses)) % width:
        address = int(addresses[addresses % width != 0][0])
        raise MisalignedAddress(f"{space} address {address:#x} is not aligned to {width} bytes")


def check_bounds(addresses: Array, width: int, size: int, space: str) -> None:
    if (highest := int(addresses.max())) + width > size:
        raise AddressFault(f"{space} address {highest:#x} is outside the {size} bytes there are")
    check_alignment(addresses, width, space)


class AddressSpace:
    """What a GPU can reach. An access must lie within one mapping."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._mappings: dict[int, Array] = {}

    def map(self, address: int, memory: Any) -> None:
        """Make `memory`, any contiguous buffer, appear at `address`. It is not copied."""
        data = np.frombuffer(memory, np.uint8)
        before = bisect.bisect_left(self._starts, address + max(len(data), 1))
        if before:
            start = self._starts[before - 1]
            if start + max(len(self._mappings[start]), 1) > address:
                raise SimulatorError(f"a mapping at {address:#x} overlaps the one at {start:#x}")
        self._mappings[address] = data
        bisect.insort(self._starts, address)

    def unmap(self, address: int) -> None:
        if address not in self._mappings:
            raise AddressFault(f"no mapping starts at {address:#x}")
        self._starts.remove(address)
        del self._mappings[address]

    def _find(self, address: int, nbytes: int) -> tuple[int, Array]:
        if after := bisect.bisect_right(self._starts, address):
            start = self._starts[after - 1]
            if address + nbytes <= start + len(data := self._mappings[start]):
                return start, data
        raise AddressFault(f"the {nbytes} bytes at global address {address:#x} are not mapped")

    def view(self, address: int, nbytes: int) -> Array:
        """The bytes at `address` themselves."""
        start, data = self._find(address, nbytes)
        return data[address - start : address - start + nbytes]

    def _pieces(self, addresses: Array, width: int) -> Iterator[tuple[Any, Array, Array]]:
        """For each mapping touched: which of `addresses` do, its cells, and the cell of each."""
        check_alignment(addresses, width, "global")
        lowest, highest = int(addresses.min()), int(addresses.max())
        while True:
            start, data = self._find(lowest, width)
            last, skipped = start + len(data) - width, -start % width
            whole = highest <= last and lowest == int(addresses.min())
            which = slice(None) if whole else (addresses >= lowest) & (addresses <= last)
            positions = addresses[which] - (start + skipped) >> width.bit_length() - 1
            yield which, cells(data[skipped:], width), positions.view(np.int64)
            if highest <= last:
                return
            lowest = int(addresses[addresses > last].min())

    def load(self, addresses: Array, width: int) -> Array:
        """One cell of `width` bytes from each address."""
        loaded = np.empty(len(addresses), _CELLS[width])
        for which, memory, positions in self._pieces(addresses, width):
            loaded[which] = memory.take(positions)
        return loaded

    def store(self, addresses: Array, values: Array) -> None:
        for which, memory, positions in self._pieces(addresses, values.itemsize):
            memory[positions] = values[which]
