"""`HIP+AMD`: the same kernels through ROCm's runtime, on its default stream."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import struct
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import numpy as np

from tinycore.backend import (
    ArgumentLayout,
    CachingAllocator,
    Compiler,
    Device,
    DeviceError,
    Program,
    Region,
)
from tinygrad_amd.compiler.code_object import read_code_object
from tinygrad_amd.compiler.rocm import rocm_library
from tinygrad_amd.driver.program import three_axes

_OUT = POINTER(c_void_p)
PROTOTYPES: dict[str, list[Any]] = {
    "hipGetDeviceCount": [POINTER(c_int)],
    "hipGetDeviceProperties": [c_void_p, c_int],
    "hipSetDevice": [c_int],
    "hipDeviceSynchronize": [],
    "hipMalloc": [_OUT, c_size_t],
    "hipFree": [c_void_p],
    "hipMemcpyHtoD": [c_void_p, c_void_p, c_size_t],
    "hipMemcpyDtoH": [c_void_p, c_void_p, c_size_t],
    "hipMemcpyDtoDAsync": [c_void_p, c_void_p, c_size_t, c_void_p],
    "hipModuleLoadData": [_OUT, c_void_p],
    "hipModuleUnload": [c_void_p],
    "hipModuleGetFunction": [_OUT, c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _OUT, _OUT],
    "hipEventCreate": [_OUT],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventSynchronize": [c_void_p],
    "hipEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
}
ERROR_OUT_OF_MEMORY, ERROR_NO_DEVICE = 2, 100
LAUNCH_PARAM_BUFFER_POINTER, LAUNCH_PARAM_BUFFER_SIZE, LAUNCH_PARAM_END = 1, 2, 3
PROPERTIES_BYTES = 16 << 10


class Runtime:
    """libamdhip64, with its errors raised."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._process = library, os.getpid()
        for name, parameters in PROTOTYPES.items():
            getattr(library, name).argtypes = parameters
        library.hipGetErrorName.restype = c_char_p

    def __call__(self, name: str, *arguments: object) -> None:
        if os.getpid() != self._process:
            raise DeviceError("HIP cannot be used after fork; use the start method 'spawn'")
        if status := getattr(self._library, name)(*arguments):
            kind = MemoryError if status == ERROR_OUT_OF_MEMORY else DeviceError
            hint = "; see `rocminfo`, and that you are in the group render"
            error = self._library.hipGetErrorName(status).decode()
            raise kind(f"{name} failed with {error}{hint * (status == ERROR_NO_DEVICE)}")

    def make(self, name: str, *arguments: object) -> int:
        """The result of a function that returns it through its first parameter."""
        self(name, byref(result := c_void_p()), *arguments)
        return result.value or 0

    def architectures(self) -> list[str]:
        """Of each GPU. The layout of its properties changes by release, so they are searched."""
        self("hipGetDeviceCount", byref(count := c_int()))
        found = []
        for index in range(count.value):
            properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
            self("hipGetDeviceProperties", properties, index)
            names = re.findall(rb"gfx[0-9a-f]{3,4}", properties.raw)
            found.append(names[-1].decode() if names else "unknown")
        if not found:
            raise DeviceError("ROCm finds no GPU; see `rocminfo`")
        return found


@functools.cache
def runtime() -> Runtime:
    return Runtime(rocm_library("amdhip64"))


class _Function:
    def __init__(self, hip: Runtime, program: Program) -> None:
        self.name, self.binary = program.name, program.binary
        self.module = hip.make("hipModuleLoadData", self.binary)
        entry = read_code_object(program.binary).name.encode()
        self.handle = hip.make("hipModuleGetFunction", self.module, entry)
        self.sizes = *three_axes(program.grid), *three_axes(program.workgroup)
        self.types = [np.dtype(x.name) for x in program.scalar_types]
        self.layout = ArgumentLayout.natural(program)


def _host(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


class HIPDevice(Device):
    """Handles are addresses."""

    def __init__(self, hip: Runtime, index: int, compiler: Compiler) -> None:
        self._hip, self._index, self.compiler = hip, index, compiler
        self._dropped: list[tuple[str, int]] = []
        self._cache = CachingAllocator(self._allocate, self._drop_memory, 1 << 30)
        self._last_kernel = ""
        self._events = [self._current().make("hipEventCreate") for _ in range(2)]

    def _current(self) -> Runtime:
        """The runtime, with this as the calling thread's GPU."""
        self._hip("hipSetDevice", self._index)
        return self._hip

    def _drop_memory(self, address: int) -> None:
        self._dropped.append(("hipFree", address))  # finalizers must not change the current GPU

    def _allocate(self, nbytes: int) -> int:
        if self._dropped:
            self.synchronize()
        return self._current().make("hipMalloc", nbytes)

    def allocate(self, nbytes: int) -> int:
        return self._cache.allocate(nbytes)

    def free(self, handle: int, nbytes: int) -> None:
        self._cache.free(handle, nbytes)

    def _wait(self, name: str, *arguments: object) -> None:
        try:
            self._current()(name, *arguments)
        except DeviceError as error:
            if not self._last_kernel:
                raise
            raise DeviceError(f"{error}, in {self._last_kernel} or before it") from error

    def synchronize(self) -> None:
        count = len(self._dropped)
        self._wait("hipDeviceSynchronize")
        for _ in range(count):
            self._hip(*self._dropped.pop(0))

    def copy_in(self, destination: Region, source: memoryview) -> None:
        self._wait("hipMemcpyHtoD", sum(destination), _host(source), source.nbytes)

    def copy_out(self, destination: memoryview, source: Region) -> None:
        self._wait("hipMemcpyDtoH", _host(destination), sum(source), destination.nbytes)

    def copy(self, destination: Region, source: Region, nbytes: int) -> None:
        self._current()("hipMemcpyDtoDAsync", sum(destination), sum(source), nbytes, None)

    def load(self, program: Program) -> _Function:
        function = _Function(self._current(), program)
        weakref.finalize(function, self._dropped.append, ("hipModuleUnload", function.module))
        return function

    def launch(
        self, loaded: _Function, buffers: Sequence[Region], scalars: Sequence[int | float]
    ) -> None:
        values = [struct.pack("<Q", sum(region)) for region in buffers]
        with np.errstate(over="ignore"):
            values += [kind.type(x).tobytes() for kind, x in zip(loaded.types, scalars)]
        block = bytearray(loaded.layout.nbytes)
        for offset, value in zip(loaded.layout.offsets, values):
            block[offset : offset + len(value)] = value
        size = c_size_t(len(block))
        extra = (c_void_p * 5)(
            LAUNCH_PARAM_BUFFER_POINTER,
            _host(memoryview(block)),
            LAUNCH_PARAM_BUFFER_SIZE,
            ctypes.addressof(size),
            LAUNCH_PARAM_END,
        )
        self._last_kernel = loaded.name
        self._wait("hipModuleLaunchKernel", loaded.handle, *loaded.sizes, 0, None, None, extra)

    def timed_launch(
        self, loaded: _Function, buffers: Sequence[Region], scalars: Sequence[int | float]
    ) -> float:
        start, end = self._events
        self._current()("hipEventRecord", start, None)
        self.launch(loaded, buffers, scalars)
        self._hip("hipEventRecord", end, None)
        self._wait("hipEventSynchronize", end)
        self._hip("hipEventElapsedTime", byref(milliseconds := c_float()), start, end)
        return milliseconds.value / 1e3
