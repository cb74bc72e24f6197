"""The device under test: what it claims, and how to run a hand-built kernel on it."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from tinycore.backend.contract import Compiler, Device, Program, Region
from tinycore.codegen.linearize import LinearKernel
from tinycore.codegen.pipeline import lower
from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.loops import end, load, make_range, store
from tinycore.ir.numbers import Array
from tinycore.ir.shape import param
from tinycore.runtime import selection
from tinycore.runtime.buffer import Buffer
from tinycore.runtime.programs import compile_kernel
from tinycore.schedule.kernel import Kernel, describe

_spare_indexes = itertools.count(10_000)


def lend_name(device: Device) -> str:
    """A new name under which tensors can use a device that no back end opened."""
    name = f"{selection.REFERENCE}:{next(_spare_indexes)}"
    selection._opened[name] = device
    return name


class Through(Compiler):
    """Renders and compiles as another compiler does, and applies no schedule."""

    def __init__(self, inner: Compiler) -> None:
        self.inner, self.target, self.fingerprint = inner, inner.target, inner.fingerprint

    def render(self, kernel: LinearKernel) -> str:
        self.source = self.inner.render(kernel)
        return self.source

    def compile(self, source: str) -> bytes:
        return self.inner.compile(source)


def _squares(count: int) -> Kernel:
    i = make_range(count, 0)
    x = load(param(1, dtypes.float32, [count]), i)
    return describe(end(store(param(0, dtypes.float32, [count]), i, x * x), i), 2, ())


class Subject:
    def __init__(self, name: str) -> None:
        self.name = name
        self.device = selection.open_device(name)
        self.target = self.device.compiler.target
        self.compiler = Through(self.device.compiler)

    def has(self, dtype: DType) -> bool:
        """The core makes any other type that a target lacks out of those that it has."""
        return dtype is not dtypes.float64 or dtype in self.target.dtypes

    @functools.cached_property
    def has_grid(self) -> bool:
        """A back end whose schedule never makes a grid need not be able to launch one."""
        if self.target.max_grid is not None or self.target.max_workgroup > 1:
            return True
        large = _squares(1 << 22)
        return bool(lower(large, self.target, self.device.compiler.schedule).grid)

    def compile(self, kernel: Kernel) -> Program:
        self.compiler.source = ""
        return compile_kernel(kernel, self.compiler)

    def upload(self, values: Array) -> Buffer:
        return Buffer.holding(self.name, np.ascontiguousarray(values).view(np.uint8).data)

    def download(self, region: Region, count: int, dtype: np.typing.DTypeLike = np.uint8) -> Array:
        values = np.full(count * np.dtype(dtype).itemsize, 0xA5, np.uint8)
        self.device.copy_out(values.data, region)
        return values.view(dtype)
