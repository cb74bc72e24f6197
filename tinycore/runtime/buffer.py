"""A block of device memory that is freed when it is dropped."""

from __future__ import annotations

import itertools

from tinycore.backend.contract import MapsHostMemory, Region
from tinycore.runtime.counters import GlobalCounters
from tinycore.runtime.selection import open_device

_serials = itertools.count()


class Buffer:
    """`readonly` memory is never written, so any number of tensors can share it."""

    __slots__ = ("_owner", "device", "nbytes", "readonly", "region", "serial", "writes")

    def __init__(
        self, device: str, nbytes: int, mapped: Region | None = None, readonly: bool = False
    ) -> None:
        self._owner = None
        self.device, self.nbytes, self.readonly = device, nbytes, readonly
        self.serial = next(_serials)
        self.writes = 0
        """Goes up whenever the contents change, so that a packed copy can tell it is stale."""
        if mapped is None:
            owner = open_device(device)
            mapped = Region(owner.allocate(nbytes))
            self._owner = owner
            GlobalCounters.mem_used += nbytes
        self.region = mapped

    def __del__(self, counters: type[GlobalCounters] = GlobalCounters) -> None:
        if self._owner is not None:
            counters.mem_used -= self.nbytes
            self._owner.free(self.region.handle, self.nbytes)

    @property
    def is_volatile(self) -> bool:
        """Whether another library or process may write it, unseen by `writes`."""
        return self._owner is None and not self.readonly

    @staticmethod
    def holding(device: str, memory: memoryview, constant: bool = False) -> Buffer:
        """A buffer with the bytes of `memory`. If those never change, it may be mapped, not copied."""
        owner = open_device(device)
        if constant and memory.nbytes and isinstance(owner, MapsHostMemory):
            return Buffer(device, memory.nbytes, Region(owner.map(memory)), readonly=True)
        buffer = Buffer(device, memory.nbytes)
        if memory.nbytes:
            owner.copy_in(buffer.region, memory)
        return buffer

    def read_into(self, memory: memoryview) -> None:
        if memory.nbytes:
            open_device(self.device).copy_out(memory, self.region)

    def copy_from(self, source: Buffer) -> None:
        self.writes += 1
        if not self.nbytes:
            return
        if source.device == self.device:
            open_device(self.device).copy(self.region, source.region, self.nbytes)
        else:
            staging = memoryview(bytearray(self.nbytes))
            source.read_into(staging)
            open_device(self.device).copy_in(self.region, staging)
