"""The device MYDEVICE: kernels are rendered as C, built by the system's compiler, and called."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinycore.backend import (
    Backend,
    Compiler,
    CRenderer,
    Device,
    DeviceError,
    DeviceSpec,
    DType,
    LinearKernel,
    Program,
    Region,
    Target,
    dtypes,
    hookimpl,
    source_fingerprint,
)

# The IR says where a multiply and an add may fuse, and lets one buffer be read as several types.
FLAGS = ["-std=c11", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"]
C_TYPES: dict[DType, Any] = {
    dtypes.int32: ctypes.c_int32,
    dtypes.int64: ctypes.c_int64,
    dtypes.float32: ctypes.c_float,
    dtypes.float64: ctypes.c_double,
}


def run_c_compiler(*arguments: str, source: str = "") -> str:
    """Run the compiler that `CC` names, and return what it prints."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *arguments]
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError as error:
        raise DeviceError(f"cannot run {command[0]}: install a C compiler, or set CC") from error
    if done.returncode:
        raise DeviceError(f"{shlex.join(command)} failed:\n{done.stderr}")
    return done.stdout


class MydeviceCompiler(Compiler):
    """Turns kernels into shared libraries. With no `schedule`, each is plain scalar loops."""

    def __init__(self) -> None:
        # The core rewrites every op and type that the target does not list into those that it does.
        self.target = Target(arch=run_c_compiler("-dumpmachine").strip())
        self.fingerprint = source_fingerprint(Path(__file__).parent) + run_c_compiler("--version")

    def render(self, kernel: LinearKernel) -> str:
        return CRenderer(kernel).render()

    def compile(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            run_c_compiler(*FLAGS, "-x", "c", "-", "-lm", "-o", str(library), source=source)
            return library.read_bytes()


def address(region: Region) -> int:
    """Where a region starts in the host's memory."""
    return region.handle.ctypes.data + region.offset


class MydeviceDevice(Device):
    """A handle is a NumPy array of bytes. All work is done before its call returns."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler

    def allocate(self, nbytes: int) -> Any:
        try:
            return np.empty(max(nbytes, 1), np.uint8)
        except ValueError:  # what NumPy raises for a size that no address can reach
            raise MemoryError(f"cannot allocate {nbytes} bytes") from None

    def free(self, handle: Any, nbytes: int) -> None:
        """NumPy frees an array when it is dropped."""

    def copy_in(self, destination: Region, source: memoryview) -> None:
        handle, offset = destination
        handle[offset : offset + source.nbytes] = np.frombuffer(source, np.uint8)

    def copy_out(self, destination: memoryview, source: Region) -> None:
        handle, offset = source
        np.frombuffer(destination, np.uint8)[:] = handle[offset : offset + destination.nbytes]

    def load(self, program: Program) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, f"{program.name}.so")
            library.write_bytes(program.binary)
            function = ctypes.CDLL(str(library))[program.name]
        scalars = [C_TYPES[dtype] for dtype in program.scalar_types]
        function.argtypes = [*[ctypes.c_void_p] * program.buffer_count, *scalars]
        function.restype = None
        return function

    def launch(
        self, loaded: Any, buffers: Sequence[Region], scalars: Sequence[int | float]
    ) -> None:
        loaded(*map(address, buffers), *scalars)


class MydeviceBackend(Backend):
    """What tinycore finds through the entry point in pyproject.toml."""

    name = "MYDEVICE"
    contract_version = 1
    priority = 1  # above the reference device, and below the CPU's 10

    def probe(self) -> list[str]:
        return [f"the host, through {run_c_compiler('--version').splitlines()[0]}"]

    def compiler(self, spec: DeviceSpec) -> Compiler:
        if spec.renderer or spec.arch or spec.interface not in ("", "NULL", "PYTHON"):
            raise DeviceError(f"{spec}: {self.name} has no interfaces, renderers or architectures")
        return MydeviceCompiler()

    def open(self, spec: DeviceSpec) -> Device:
        return MydeviceDevice(self.compiler(spec))


@hookimpl
def tinycore_backends() -> list[Backend]:
    """The back ends that this package offers."""
    return [MydeviceBackend()]
