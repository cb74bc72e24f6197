"""Other libraries lay out a view by strides, and we by movement ops. These convert both ways."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tinycore.ir.numbers import Array
from tinycore.ir.ops import Ops
from tinycore.ir.shape import NO_TAP, expand, flip, permute, reshape, shape_of, sizes_of, spans_of
from tinycore.ir.uop import UOp
from tinycore.tensor.movement import sliding_windows
from tinycore.tensor.storage import DistinctStep, ViewStep, apply_steps, steps_between


class Strides:
    """How an array's elements lie in the memory from its lowest address to its highest."""

    def __init__(self, array: Array) -> None:
        self._shape, self._strides = array.shape, [x // array.itemsize for x in array.strides]
        moving = [i for i, size in enumerate(array.shape) if size > 1 and self._strides[i]]
        self._order = sorted(moving, key=lambda axis: -abs(self._strides[axis]))
        self._backwards = [axis for axis in moving if self._strides[axis] < 0]
        self.address: int = array.ctypes.data
        self.address += sum((array.shape[i] - 1) * array.strides[i] for i in self._backwards)
        self.count, self._is_dense, self._overlaps = 1, True, False
        for axis in reversed(self._order):
            stride = abs(self._strides[axis])
            self._is_dense &= stride == self.count
            self._overlaps |= stride < self.count
            self.count += (array.shape[axis] - 1) * stride
        self.base_shape = (self.count,)
        if array.flags.c_contiguous:
            self.base_shape = array.shape

    def steps(self, base: UOp) -> tuple[ViewStep, ...]:
        """From `base`, which has `base_shape`, to the array."""
        node, span = base, self.count
        for axis in () if self._is_dense else self._order:
            stride = abs(self._strides[axis])
            span -= (self._shape[axis] - 1) * stride
            node = sliding_windows(node, len(shape_of(node)) - 1, span, stride)
        order = [*self._order, *(i for i in range(len(self._shape)) if i not in self._order)]
        node = reshape(node, [self._shape[i] if i in self._order else 1 for i in order])
        node = flip(permute(node, [order.index(i) for i in range(len(order))]), self._backwards)
        steps = steps_between(base, node)
        if not self._overlaps:
            steps = tuple([DistinctStep(*step) for step in steps])
        return steps + steps_between(node, expand(node, self._shape))


def _window(array: Array, axis: int, length: int, step: int, tap: int, dilation: int) -> Array:
    shape, strides = list(array.shape), list(array.strides)
    if tap != NO_TAP:
        strides[tap] += dilation * strides[axis]
    shape[axis], strides[axis] = length, step * strides[axis]
    return as_strided(array, shape, strides)


def strided_view(array: Array, base: UOp, steps: Sequence[ViewStep]) -> Array | None:
    """What `steps` select from `array`, which stands for `base`, if strides can say it."""
    node, is_writable = base, array.flags.writeable
    for step in steps:
        if step.sizes:
            return None
        node = apply_steps(node, [step])
        shape: Any = shape_of(node)
        if step.op is Ops.RESHAPE:
            try:
                array = np.reshape(array, shape, copy=False)
            except ValueError:
                return None
        elif step.op is Ops.PERMUTE:
            array = array.transpose(step.arg)
        elif step.op is Ops.SHRINK:
            array = array[tuple([slice(at, at + length) for at, length in spans_of(node)])]
        elif step.op is Ops.FLIP:
            array = np.flip(array, step.arg)
        elif step.op is Ops.WINDOW:
            array = _window(array, *sizes_of(node))  # type: ignore[arg-type]
        elif step.op is Ops.EXPAND:
            array = as_strided(array, shape, np.broadcast_to(array, shape).strides)
            is_writable &= not step.repeats
        else:
            return None
    if not is_writable:
        array.flags.writeable = False
    return array
