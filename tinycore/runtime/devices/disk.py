"""`DISK:PATH` and `DISK:shm:NAME`: a file or shared memory, mapped into this process.

Only a FileBuffer lies in the file. What is computed from one lies in ordinary memory, and the
kernels run on a device that can work on the host's memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinycore.backend.contract import (
    Backend,
    Compiler,
    Device,
    DeviceError,
    MapsHostMemory,
    Program,
    Region,
)
from tinycore.backend.device_spec import DeviceSpec
from tinycore.backend.hooks import hookimpl
from tinycore.runtime.buffer import Buffer
from tinycore.runtime.selection import REFERENCE, canonical_name, open_device


class HostMemory(NamedTuple):
    """A handle of the DISK device."""

    view: memoryview
    for_kernels: Any


def _kernel_device() -> Device:
    try:
        default = canonical_name()
        if not default.startswith("DISK") and isinstance(open_device(default), MapsHostMemory):
            return open_device(default)
    except DeviceError:
        pass  # the default device was not asked for, and a file can be read without it
    return open_device(REFERENCE)


def _bytes_at(region: Region, nbytes: int) -> memoryview:
    return region.handle.view[region.offset : region.offset + nbytes]


class DiskDevice(Device):
    def __init__(self) -> None:
        self._worker = _kernel_device()
        self.compiler = self._worker.compiler

    def handle_for(self, memory: memoryview) -> HostMemory:
        assert isinstance(self._worker, MapsHostMemory)
        mapped = self._worker.map(memory if memory.nbytes else memoryview(bytearray(1)))
        return HostMemory(memory, mapped)

    def allocate(self, nbytes: int) -> HostMemory:
        try:
            return self.handle_for(np.empty(nbytes, np.uint8).data)
        except ValueError:
            raise MemoryError(f"cannot allocate {nbytes} bytes") from None

    def free(self, handle: HostMemory, nbytes: int) -> None:
        """NumPy frees it when it is dropped."""

    def copy_in(self, destination: Region, source: memoryview) -> None:
        _bytes_at(destination, source.nbytes)[:] = source.cast("B")

    def copy_out(self, destination: memoryview, source: Region) -> None:
        destination.cast("B")[:] = _bytes_at(source, destination.nbytes)

    def copy(self, destination: Region, source: Region, nbytes: int) -> None:
        self.copy_in(destination, _bytes_at(source, nbytes))

    def load(self, program: Program) -> Any:
        return self._worker.load(program)

    def launch(
        self, loaded: Any, buffers: Sequence[Region], scalars: Sequence[int | float]
    ) -> None:
        regions = [Region(handle.for_kernels, offset) for handle, offset in buffers]
        self._worker.launch(loaded, regions, scalars)
        self._worker.synchronize()


class FileBuffer(Buffer):
    """Mapped `memory` of the file that `device` names."""

    __slots__ = ("memory",)

    def __init__(self, device: str, memory: memoryview) -> None:
        self._owner = None
        disk = open_device(device)
        assert isinstance(disk, DiskDevice)
        super().__init__(device, memory.nbytes, Region(disk.handle_for(memory)), memory.readonly)
        self.memory = memory


class DiskBackend(Backend):
    name = "DISK"
    contract_version = 1
    priority = -1

    def probe(self) -> list[str]:
        return ["a file as DISK:PATH, or shared memory as DISK:shm:NAME"]

    def compiler(self, spec: DeviceSpec) -> Compiler:
        return _kernel_device().compiler

    def open(self, spec: DeviceSpec) -> Device:
        if not spec.path:
            raise DeviceError("the DISK device needs a file, as in DISK:/tmp/data or DISK:shm:name")
        return DiskDevice()


@hookimpl
def tinycore_backends() -> list[Backend]:
    return [DiskBackend()]
