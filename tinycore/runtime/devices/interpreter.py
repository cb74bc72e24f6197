"""Runs a lowered kernel with NumPy: many work items at once, each loop step by step.

Every value is an array of (work items, lanes), with 1 along an axis where it does not vary.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tinycore.backend.contract import DeviceError
from tinycore.backend.scratch import scratch_layout
from tinycore.codegen.linearize import LinearKernel, Loop
from tinycore.ir.dtype import dtype_named
from tinycore.ir.loops import buffer_of
from tinycore.ir.numbers import Array, decode, encode, numpy_type, storage_type
from tinycore.ir.ops import ELEMENTWISE, Ops
from tinycore.ir.semantics import apply, reduce_last_axis
from tinycore.ir.uop import UOp

_ELEMENTS_AT_ONCE = 1 << 18


def _widened(x: Array, lanes: int) -> Array:
    return np.broadcast_to(x, (len(x), lanes))


class _Batch:
    """Some work items of one launch."""

    def __init__(
        self,
        kernel: LinearKernel,
        buffers: Sequence[Array],
        scalars: Sequence[int | float],
        items: Array,
    ) -> None:
        self.kernel, self.buffers = kernel, buffers
        self.scalars = {x.arg[0]: value for x, value in zip(kernel.variables, scalars)}
        self.count = len(items)
        self.values: dict[UOp, Array] = {}
        self.scratch: dict[int, Array] = {}
        for loop in reversed(kernel.grid + kernel.workgroup):
            items, own = np.divmod(items, loop.src[0].arg)
            self.values[loop] = own.astype(numpy_type(loop.dtype))[:, None]

    def locate(self, node: UOp, lanes: int, active: Array) -> tuple[Array, Array, Array]:
        """(memory, positions, mask) of a LOAD or STORE, after checking that it is in bounds."""
        buffer, position = buffer_of(node.src[0]), self.values[node.src[1]]
        size, held = buffer.arg[1], storage_type(buffer.dtype)
        if node.src[1].dtype.lanes == 1:
            position = position + np.arange(lanes)
        position, mask = np.broadcast_arrays(position, self.values[node.src[-1]] & active)
        outside = (position < 0) | (position >= size)
        if outside.any():
            if (outside & mask).any():
                at = position[outside & mask][0]
                raise DeviceError(f"{self.kernel.name} reaches element {at} of a buffer of {size}")
            position = np.where(outside, 0, position)
        if buffer.op is Ops.PARAM:
            return self.buffers[buffer.arg[0]][: size * held.itemsize].view(held), position, mask
        if buffer.arg[0] not in self.scratch:
            self.scratch[buffer.arg[0]] = np.full(self.count * size * held.itemsize, 255, np.uint8)
        position = position + np.arange(self.count)[:, None] * size
        return self.scratch[buffer.arg[0]].view(held), position, mask

    def compute(self, node: UOp, active: Array) -> Array:
        op, dtype, held = node.op, node.dtype, numpy_type(node.dtype)
        if op in (Ops.CONST, Ops.VARIABLE):
            return np.full((1, 1), node.arg if op is Ops.CONST else self.scalars[node.arg[0]], held)
        if op is Ops.LOAD:
            memory, position, mask = self.locate(node, dtype.lanes, active)
            return np.where(mask, decode(memory[position], dtype), held.type(0))
        x = self.values[node.src[0]]
        if op in ELEMENTWISE:
            return apply(op, dtype, [self.values[src] for src in node.src], node.src[0].dtype)
        if op is Ops.RAMP:
            return x + (np.arange(dtype.lanes) * node.arg).astype(held)
        if op is Ops.SHUFFLE:
            both = np.broadcast_arrays(
                *(_widened(self.values[src], src.dtype.lanes) for src in node.src)
            )
            return np.concatenate(both, axis=1)[:, node.arg]
        if op is Ops.DOT:
            a, b = (
                decode(_widened(self.values[src], src.dtype.lanes), dtype_named(node.arg)).astype(
                    held
                )
                for src in node.src[:2]
            )
            with np.errstate(all="ignore"):
                products = (a * b).reshape(max(len(a), len(b)), dtype.lanes, -1)
                return self.values[node.src[2]] + products.sum(2, held)
        if op is Ops.HORIZONTAL:
            return reduce_last_axis(node.arg, dtype, _widened(x, node.src[0].dtype.lanes))
        assert op in (Ops.BROADCAST, Ops.RESULT), node
        return x

    def store(self, node: UOp, active: Array) -> None:
        dtype = node.src[2].dtype
        memory, position, mask = self.locate(node, dtype.lanes, active)
        position, mask, value = np.broadcast_arrays(
            position, mask, encode(self.values[node.src[2]], dtype)
        )
        memory[position[mask]] = value[mask]

    def loop(self, loop: Loop, active: Array) -> None:
        sizes = np.where(active, self.values[loop.range.src[0]], 0)
        for carry, _ in loop.updates:
            self.values[carry] = self.values[carry.src[0]]
        everyone = sizes.min()
        for step in range(sizes.max()):
            running = active if step < everyone else step < sizes
            self.values[loop.range] = np.full((1, 1), step, numpy_type(loop.range.dtype))
            self.run(loop.body, running)
            values = self.values
            values.update({c: np.where(running, values[new], values[c]) for c, new in loop.updates})

    def run(self, block: Iterable[UOp | Loop], active: Array) -> None:
        for item in block:
            if isinstance(item, Loop):
                self.loop(item, active)
            elif item.op is Ops.STORE:
                self.store(item, active)
            elif item.op not in (Ops.PARAM, Ops.SCRATCH, Ops.AFTER, Ops.PREFETCH):
                self.values[item] = self.compute(item, active)


def interpret(
    kernel: LinearKernel, buffers: Sequence[Array], scalars: Sequence[int | float]
) -> None:
    """Run all work items over `buffers`, which are arrays of bytes."""
    total = math.prod(loop.src[0].arg for loop in kernel.grid + kernel.workgroup)
    widest = max((node.dtype.lanes for node in kernel.instructions()), default=1)
    step = max(_ELEMENTS_AT_ONCE // (widest + scratch_layout(kernel).nbytes // 64), 1)
    for first in range(0, total, step):
        items = np.arange(first, min(first + step, total))
        _Batch(kernel, buffers, scalars, items).run(kernel.body, np.ones((1, 1), bool))
