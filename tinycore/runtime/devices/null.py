"""`NULL` compiles every kernel and runs nothing; it reads as zeros. `NULL+X` has X's compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinycore.backend.contract import Backend, Compiler, Device, Program, Region
from tinycore.backend.device_spec import DeviceSpec
from tinycore.backend.hooks import hookimpl
from tinycore.runtime import plugins
from tinycore.runtime.devices.python import ReferenceCompiler, refuse_variants
from tinycore.runtime.origins import Forgotten, Remembered


class NullDevice(Device):
    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler

    def allocate(self, nbytes: int) -> Any:
        """There is no memory."""

    def free(self, handle: Any, nbytes: int) -> None:
        """There is no memory."""

    def copy_in(self, destination: Region, source: memoryview) -> None:
        """Nothing is kept."""

    def copy_out(self, destination: memoryview, source: Region) -> None:
        destination[:] = bytes(destination.nbytes)

    def copy(self, destination: Region, source: Region, nbytes: int) -> None:
        """Nothing is kept."""

    def load(self, program: Program) -> Program:
        return program

    def launch(
        self, loaded: Program, buffers: Sequence[Region], scalars: Sequence[int | float]
    ) -> None:
        """Nothing is run."""


class RememberingDevice(NullDevice):
    """`NULL+X`. It too reads as zeros, but an export can work out what its buffers would hold."""

    def allocate(self, nbytes: int) -> Remembered:
        return Remembered(nbytes)

    def map(self, memory: memoryview) -> Remembered:
        return Remembered(memory.nbytes, memory.cast("B"))

    def copy_in(self, destination: Region, source: memoryview) -> None:
        is_whole = source.nbytes == destination.handle.nbytes
        destination.handle.origin = memoryview(bytes(source)) if is_whole else Forgotten()

    def copy(self, destination: Region, source: Region, nbytes: int) -> None:
        is_whole = nbytes == destination.handle.nbytes == source.handle.nbytes
        destination.handle.origin = source.handle.origin if is_whole else Forgotten()


class NullBackend(Backend):
    name = "NULL"
    contract_version = 1
    priority = -1

    def probe(self) -> list[str]:
        return ["compiles, and runs nothing"]

    def compiler(self, spec: DeviceSpec) -> Compiler:
        if spec.name != self.name:
            return plugins.backend(spec.name).compiler(spec)
        refuse_variants(spec)
        return ReferenceCompiler()

    def open(self, spec: DeviceSpec) -> Device:
        return (RememberingDevice if spec.interface else NullDevice)(self.compiler(spec))


@hookimpl
def tinycore_backends() -> list[Backend]:
    return [NullBackend()]
