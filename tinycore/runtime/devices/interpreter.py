"""Runs a lowered kernel with NumPy: many work items at once, each loop step by step.

Every value is an array of (work items, lanes), with 1 along an axis where it does not vary. Work
items go in lockstep, which would hide a missing barrier, so `races.py` watches their accesses.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tinycore.backend.contract import DeviceError
from tinycore.backend.scratch import scratch_layout, shared_layout
from tinycore.codegen.linearize import LinearKernel, Loop
from tinycore.ir.dtype import dtype_named, dtypes
from tinycore.ir.image import LANES, image_of
from tinycore.ir.loops import buffer_of
from tinycore.ir.numbers import Array, decode, encode, numpy_type, storage_type
from tinycore.ir.ops import ELEMENTWISE, Ops
from tinycore.ir.semantics import apply, reduce_last_axis
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp
from tinycore.runtime.devices.races import Accesses
from tinycore.runtime.devices.subgroups import load_matrices, multiply_fragments

_ELEMENTS_AT_ONCE = 1 << 18
_NO_VALUE = frozenset({Ops.PARAM, Ops.SCRATCH, Ops.SHARED, Ops.IMAGE, Ops.AFTER, Ops.PREFETCH})


def _widened(x: Array, lanes: int) -> Array:
    return x if x.shape[1] == lanes else np.broadcast_to(x, (len(x), lanes))


def _count(loops: Iterable[UOp]) -> int:
    return math.prod(loop.src[0].arg for loop in loops)


class _Batch:
    """Some whole workgroups of one launch."""

    def __init__(
        self,
        kernel: LinearKernel,
        buffers: Sequence[Array],
        scalars: Sequence[int | float],
        items: Array,
        target: Target | None,
        watched: dict[int, Accesses],
    ) -> None:
        self.kernel, self.buffers, self.target, self.watched = kernel, buffers, target, watched
        self.items = items[:, None]
        self.group_size = _count(kernel.workgroup)
        self.shared: dict[int, tuple[Array, Accesses]] = {}
        self.fetches: list[list[tuple[int, Array, Array]]] = [[]]  # by batch, the oldest first
        self.scalars = {x.arg[0]: value for x, value in zip(kernel.variables, scalars)}
        self.count = len(items)
        self.values: dict[UOp, Array] = {}
        self.scratch: dict[int, Array] = {}
        for loop in reversed(kernel.grid + kernel.workgroup):
            items, own = np.divmod(items, loop.src[0].arg)
            self.values[loop] = own.astype(numpy_type(loop.dtype))[:, None]

    def locate(
        self, pointer: UOp, position: Array, lanes: int, mask: Array, writes: bool
    ) -> tuple[Array, Array, Array]:
        """(memory, positions, mask) of an access, after checking its bounds and for races."""
        buffer, name = buffer_of(pointer), self.kernel.name
        (number, size), held = buffer.arg, storage_type(buffer.dtype)
        if position.shape[1] < lanes:
            if self.must_align and (position % lanes * mask).any():
                raise DeviceError(f"{name} has an access of {lanes} elements that is not aligned")
            position = position + np.arange(lanes)
        position, mask = np.broadcast_arrays(position, mask)
        outside = (position < 0) | (position >= size)
        if outside.any():
            if (outside & mask).any():
                at = position[outside & mask][0]
                raise DeviceError(f"{name} reaches element {at} of a buffer of {size}")
            position = np.where(outside, 0, position)
        if buffer.op is Ops.PARAM:
            if number in self.watched:
                self.watched[number].record(self.items, position, mask, writes)
            return self.buffers[number][: size * held.itemsize].view(held), position, mask
        owners = np.arange(self.count)[:, None] // (
            self.group_size if buffer.op is Ops.SHARED else 1
        )
        position, total = position + owners * size, (int(owners[-1, 0]) + 1) * size
        if buffer.op is Ops.SCRATCH:
            if number not in self.scratch:
                self.scratch[number] = np.full(total * held.itemsize, 255, np.uint8)
            return self.scratch[number].view(held), position, mask
        if number not in self.shared:
            memory = np.full(total * held.itemsize, 255, np.uint8).view(held)
            self.shared[number] = memory, Accesses(f"{name}, shared buffer {number}", total, size)
        memory, accesses = self.shared[number]
        accesses.record(self.items, position, mask, writes)
        return memory, position, mask

    @property
    def must_align(self) -> bool:
        target = self.target
        return target is not None and target.access_bytes > 0 and not target.vector_bytes

    def positions(self, node: UOp) -> Array:
        return _widened(self.values[node], node.dtype.lanes)

    def read(self, pointer: UOp, position: UOp, lanes: int, mask: Array) -> Array:
        """The elements as they are stored. Where the mask is off they are zero."""
        memory, at, mask = self.locate(pointer, self.positions(position), lanes, mask, False)
        return np.where(mask, memory[at], memory.dtype.type(0))

    def texel(self, node: UOp, mask: Array) -> tuple[Array, Array, Array]:
        """As `locate`, for the texel of a READ_IMAGE or WRITE_IMAGE."""
        image, writes = image_of(node.src[0]), node.op is Ops.WRITE_IMAGE
        x, y = (self.values[at].astype(np.int64) for at in node.src[1:3])
        inside = (x >= 0) & (x < image.width) & (y >= 0) & (y < image.height)
        if writes and (mask & ~inside).any():
            raise DeviceError(f"{self.kernel.name} writes a texel outside its image")
        first = y * (image.pitch // image.dtype.itemsize) + x * LANES
        return self.locate(node.src[0], first + np.arange(LANES), LANES, mask & inside, writes)

    def write_image(self, node: UOp, active: Array) -> None:
        memory, position, mask = self.texel(node, self.values[node.src[4]] & active)
        dtype = image_of(node.src[0]).dtype
        rounded = apply(Ops.CAST, dtype, [self.values[node.src[3]]], dtypes.float32)
        position, mask, value = np.broadcast_arrays(position, mask, encode(rounded, dtype))
        memory[position[mask]] = value[mask].view(memory.dtype)

    def of_all(self, node: UOp) -> Array:
        return np.broadcast_to(self.values[node], (self.count, node.dtype.lanes))

    def require_whole_groups(self, node: UOp, active: Array) -> None:
        reached = np.broadcast_to(active, (self.count, 1)).reshape(-1, self.group_size)
        if (reached.any(1) != reached.all(1)).any():
            raise DeviceError(f"in {self.kernel.name}, only some work items reach a {node.op}")

    def across_lanes(self, node: UOp, active: Array) -> Array:
        self.require_whole_groups(node, active)
        lanes = self.target.subgroup if self.target else self.group_size
        if node.op is Ops.EXCHANGE:
            if node.arg >= lanes or self.group_size % (1 << node.arg.bit_length()):
                raise DeviceError(f"{self.kernel.name} exchanges with a lane outside its subgroup")
            return self.of_all(node.src[0])[np.arange(self.count) ^ node.arg]
        if node.op is Ops.LOAD_MATRIX:
            nbytes = node.dtype.lanes * node.dtype.itemsize
            gives_row = active & (self.items % 32 < 2 * nbytes)
            rows = self.read(node.src[0], node.src[1], 16 // node.dtype.itemsize, gives_row)
            return decode(load_matrices(rows, nbytes // 4, node.arg), node.dtype)
        cores = [x for x in (self.target.tensor_cores if self.target else ()) if x.name == node.arg]
        if not cores or self.group_size % cores[0].lanes:
            raise DeviceError(f"{self.kernel.name} cannot use the tensor core {node.arg!r}")
        factors = (encode(self.of_all(src), src.dtype) for src in node.src[:2])
        left, right = (
            decode(np.ascontiguousarray(x).view(storage_type(cores[0].factor)), cores[0].factor)
            for x in factors
        )
        return multiply_fragments(cores[0], left, right, self.of_all(node.src[2]))

    def fetch(self, node: UOp, active: Array) -> None:
        values = self.read(node.src[2], node.src[3], node.arg, self.values[node.src[4]] & active)
        _, position, mask = self.locate(
            node.src[0], self.values[node.src[1]], node.arg, active, True
        )
        position, mask, values = np.broadcast_arrays(position, mask, values)
        number = buffer_of(node.src[0]).arg[0]
        self.shared[number][1].unfinished[position[mask]] = True
        self.fetches[-1].append((number, position[mask], values[mask]))

    def barrier(self, node: UOp, active: Array) -> None:
        self.require_whole_groups(node, active)
        if node.arg is not None:
            while len(self.fetches) > node.arg:
                for number, position, values in self.fetches.pop(0):
                    memory, accesses = self.shared[number]
                    memory[position], accesses.unfinished[position] = values, False
            self.fetches.append([])
        for _, accesses in self.shared.values():
            accesses.forget(np.broadcast_to(active, (self.count, 1))[:: self.group_size, 0])

    def compute(self, node: UOp, active: Array) -> Array:
        op, dtype, held = node.op, node.dtype, numpy_type(node.dtype)
        if op in (Ops.CONST, Ops.VARIABLE):
            return np.full((1, 1), node.arg if op is Ops.CONST else self.scalars[node.arg[0]], held)
        if op is Ops.LOAD:
            mask = self.values[node.src[2]] & active
            return decode(self.read(node.src[0], node.src[1], dtype.lanes, mask), dtype)
        if op is Ops.READ_IMAGE:
            memory, position, mask = self.texel(node, active)
            floats = memory[position].view(image_of(node.src[0]).dtype.name)
            return np.where(mask, floats, 0).astype(held)
        if op in (Ops.EXCHANGE, Ops.LOAD_MATRIX, Ops.MMA):
            return self.across_lanes(node, active)
        if op is Ops.PACK:
            return np.concatenate(np.broadcast_arrays(*(self.values[x] for x in node.src)), axis=1)
        x = self.values[node.src[0]]
        if op in ELEMENTWISE:
            return apply(op, dtype, [self.values[src] for src in node.src], node.src[0].dtype)
        if op is Ops.RAMP:
            return x + (np.arange(dtype.lanes) * node.arg).astype(held)
        if op is Ops.SHUFFLE and len(node.arg) == 1 and node.arg[0] < node.src[0].dtype.lanes:
            return _widened(x, node.src[0].dtype.lanes)[:, node.arg]
        if op is Ops.SHUFFLE:
            both = np.broadcast_arrays(
                *(_widened(self.values[src], src.dtype.lanes) for src in node.src)
            )
            return np.concatenate(both, axis=1)[:, node.arg]
        if op is Ops.DOT and isinstance(node.arg, tuple):
            a, b = (
                self.values[src][..., None].copy().view(name).astype(held)
                for src, name in zip(node.src, node.arg)
            )
            return self.values[node.src[2]] + (a * b).sum(2, held)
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
        mask, position = self.values[node.src[3]] & active, self.positions(node.src[1])
        memory, position, mask = self.locate(node.src[0], position, dtype.lanes, mask, True)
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
            elif item.op is Ops.WRITE_IMAGE:
                self.write_image(item, active)
            elif item.op is Ops.FETCH:
                self.fetch(item, active)
            elif item.op is Ops.BARRIER:
                self.barrier(item, active)
            elif item.op not in _NO_VALUE:
                self.values[item] = self.compute(item, active)


def interpret(
    kernel: LinearKernel,
    buffers: Sequence[Array],
    scalars: Sequence[int | float],
    target: Target | None = None,
) -> None:
    """Run all work items over `buffers`, which are arrays of bytes."""
    total, group_size = _count(kernel.grid + kernel.workgroup), _count(kernel.workgroup)
    nodes = list(kernel.instructions())
    written = {buffer_of(node.src[0]) for node in nodes if node.op in (Ops.STORE, Ops.WRITE_IMAGE)}
    watched = {
        buffer.arg[0]: Accesses(f"{kernel.name}, buffer {buffer.arg[0]}", *[buffer.arg[1]] * 2)
        for buffer in written
        if buffer.op is Ops.PARAM and kernel.workgroup
    }
    nbytes = scratch_layout(kernel).nbytes + shared_layout(kernel).nbytes // group_size
    widest = max((node.dtype.lanes for node in nodes), default=1)
    step = max(_ELEMENTS_AT_ONCE // (widest + nbytes // 64) // group_size, 1) * group_size
    for first in range(0, total, step):
        items = np.arange(first, min(first + step, total))
        batch = _Batch(kernel, buffers, scalars, items, target, watched)
        batch.run(kernel.body, np.ones((1, 1), bool))
