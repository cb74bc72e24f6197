"""Tensors that lie in a file: how they are made, and what they do that others do not.

Other tensors and processes see the file, so a write to it, and a copy out of it, happen at once.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.numbers import storage_type
from tinycore.ir.ops import Ops
from tinycore.ir.shape import Shape, shape_of, spans_of
from tinycore.ir.uop import UOp
from tinycore.runtime.buffer import Buffer
from tinycore.runtime.devices.disk import FileBuffer
from tinycore.runtime.devices.file_memory import map_file
from tinycore.runtime.selection import DiskName, canonical_name
from tinycore.symbolic.sizes import evaluate
from tinycore.tensor.arguments import ShapeError
from tinycore.tensor.creation import ShapeLike
from tinycore.tensor.custom import CustomKernels
from tinycore.tensor.host import DTypeLike, to_dtype
from tinycore.tensor.realize import realize
from tinycore.tensor.storage import Storage, apply_steps
from tinycore.tensor.trace import JitError, active_trace
from tinycore.tensor.value import Value

_PREFIX = "DISK:"
# By id. A copy of a read-only tensor shares its buffer, so the buffer's type does not tell.
_in_files: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


def _spells_a_file(device: object) -> bool:
    if not isinstance(device, str) or isinstance(device, DiskName):
        return False
    return device[: len(_PREFIX)].upper() == _PREFIX


def _mapped(device: str, nbytes: int | None) -> memoryview:
    if active_trace.get() is not None:
        raise JitError(f"a replay could not open {device}; do that outside the jitted function")
    if device == _PREFIX.removesuffix(":"):
        raise ValueError("the DISK device needs a file, as in DISK:/tmp/data or DISK:shm:name")
    return map_file(device.removeprefix(_PREFIX), nbytes)


def _read_only(device: str) -> PermissionError:
    return PermissionError(f"cannot write to {device}: the file is read-only")


def _first_element(base: Storage, view: Storage) -> int | None:
    """Where the elements of `view` start in `base`, if they follow one another there."""
    first, node = 0, base._value.node
    for step in view._steps_from_root:
        shape, node = shape_of(node), apply_steps(node, [step])
        if step.sizes or step.op not in (Ops.RESHAPE, Ops.SHRINK):
            return None
        if step.op is Ops.SHRINK:
            start = count = 0
            for size, (offset, length) in zip(shape, spans_of(node)):
                if count > 1 and length != size:
                    return None
                start = start * evaluate(size) + evaluate(offset)
                count = max(count, evaluate(length))
            first += start
    return first


class Disk(CustomKernels):
    __slots__ = ()

    def __init__(
        self,
        data: Any,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        """Copy a number, nested lists, bytes, an array, a tensor, or a bound Variable's value.

        A `Path` gives the file's bytes, as uint8 or `dtype`: in place on DISK, unless a device is
        named.
        """
        if isinstance(data, os.PathLike):
            self._open(canonical_name(_PREFIX + os.path.abspath(data)), to_dtype(dtype or "uint8"))
            if device is not None and (moved := self.to(device)) is not self:
                self._take(moved)
        elif device is not None and _spells_a_file(device):
            self._take(type(self)(data, canonical_name(device), dtype)._saved_to(device))
        else:
            return super().__init__(data, device, dtype, requires_grad)
        if requires_grad is not None:
            self.requires_grad = requires_grad

    def _take(self, other: Self) -> None:
        self._start(other._value)
        if _in_files.pop(id(other), None) is not None:
            _in_files[id(self)] = self

    def _lie_in(self, device: str, memory: memoryview, shape: Shape, dtype: DType) -> Self:
        _in_files[id(self)] = self
        return self._start(Value(shape, dtype, device, buffer=FileBuffer(device, memory)))

    def _open(self, device: str, dtype: DType) -> None:
        memory = _mapped(device, None)
        if memory.nbytes % dtype.itemsize:
            raise ValueError(f"{device} has {memory.nbytes} bytes, not a whole number of {dtype}")
        self._lie_in(device, memory, (memory.nbytes // dtype.itemsize,), dtype)

    def _saved_to(self, device: str) -> Self:
        stored, name = self._stored(), canonical_name(device)
        memory = _mapped(name, stored.nbytes)
        if memory.readonly:
            raise _read_only(name)
        memory[:] = stored.reshape(-1).view(np.uint8).data
        return self.__new__(type(self))._lie_in(name, memory, stored.shape, self._dtype)

    @property
    def _file(self) -> FileBuffer | None:
        """The part of a file that this tensor's base lies in."""
        if type(self._device) is not DiskName or id(self._root) not in _in_files:
            return None
        buffer = self._root._value.buffer or self._root._value.home
        return buffer if isinstance(buffer, FileBuffer) else None

    def _bytes_in_file(self) -> memoryview | None:
        """This tensor's bytes, if they are one stretch of a file."""
        if (file := self._file) is None or (first := _first_element(self._root, self)) is None:
            return None
        self._flush()
        count = math.prod(map(evaluate, self._shape))
        return file.memory[first * self._dtype.itemsize : (first + count) * self._dtype.itemsize]

    def _flush(self) -> Self:
        # This comes after the write's own frames are gone. They refer to the old contents, and
        # keeping those readable would copy the whole file.
        if self._file is not None:
            realize([self._root._value])
        return self

    def _change(self, node: UOp, others: Sequence[Storage], keep_history: bool) -> None:
        if (file := self._file) is not None and file.readonly:
            raise _read_only(self._device)
        super()._change(node, others, keep_history)

    def _stored(self) -> np.ndarray[Any, Any]:
        if active_trace.get() is not None or (memory := self._bytes_in_file()) is None:
            return super()._stored()
        flat = np.frombuffer(memory, storage_type(self._dtype))
        return flat.reshape([evaluate(size) for size in self._shape]).copy()

    @classmethod
    def empty(
        cls,
        *shape: ShapeLike,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """A tensor to be written later. Until then it reads as zeros.

        On `"DISK:PATH"` it is the start of that file, which is created or grown if need be.
        """
        blank = super().empty(*shape, device=device, dtype=dtype, requires_grad=requires_grad)
        if not _spells_a_file(device):
            return blank
        if any(isinstance(size, UOp) for size in blank._shape):
            raise ShapeError(f"a tensor in a file has a fixed shape, not {blank._shape}")
        nbytes = math.prod(map(evaluate, blank._shape)) * blank._dtype.itemsize
        blank._lie_in(blank._device, _mapped(blank._device, nbytes), blank._shape, blank._dtype)
        if requires_grad is not None:
            blank.requires_grad = requires_grad
        return blank

    def to(self, device: str | None) -> Self:
        """This tensor if it is on `device`, and otherwise a copy there.

        A copy to `"DISK:PATH"` is written over the start of that file.
        """
        if _spells_a_file(device) and device is not None and canonical_name(device) != self._device:
            return self._saved_to(device)
        if self._file is None or (name := canonical_name(device)) == self._device:
            return super().to(device)
        is_followed = active_trace.get() is not None or self.requires_grad
        if is_followed or (memory := self._bytes_in_file()) is None:
            return super().to(device).realize()
        buffer = Buffer.holding(name, memory)
        return self._holding(Value(self._shape, self._dtype, name, buffer=buffer))

    def bitcast(self, dtype: DTypeLike) -> Self:
        """The little-endian bytes read as `dtype`. Another width changes the last axis's size.

        Of one stretch of a file, the result lies in the file too.
        """
        copy = super().bitcast(dtype)
        if copy is self or copy._dtype is dtypes.bool or (memory := self._bytes_in_file()) is None:
            return copy
        if active_trace.get() is not None:
            raise JitError(f"bitcast a tensor in {self._device} outside the jitted function")
        return self.__new__(type(self))._lie_in(self._device, memory, copy._shape, copy._dtype)

    def assign(self, x: Any) -> Self:
        return super().assign(x)._flush()

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, Disk) and self._file is not None:
            value = value.to(self._device)
        super().__setitem__(key, value)
        self._flush()

    def _update(self, result: Self) -> Self:
        if self._file is not None:
            result.realize()  # while it is lazy, it too refers to the old contents
        return super()._update(result)._flush()

    assign.__doc__, __setitem__.__doc__ = (
        CustomKernels.assign.__doc__,
        CustomKernels.__setitem__.__doc__,
    )
