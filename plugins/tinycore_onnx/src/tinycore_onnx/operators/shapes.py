"""Operators that make, measure and rearrange tensors. Most work alike on the host's arrays."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from tinycore import Tensor
from tinycore_onnx.errors import OnnxError
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import (
    Array,
    Data,
    Ints,
    Value,
    at_axis,
    dtype_for,
    from_front,
    shape_of,
)


@operator("Identity", fold=True)
def identity(x: Value) -> Value:
    return x


@operator("Shape")
def shape(x: Data, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size(x: Data) -> Array:
    return np.array(math.prod(x.shape), np.int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Array | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


@operator("Range")
def range_of(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, last, step = (x.item() for x in (start, limit, delta))
    count = max(
        int(
            -((first - last) // step) if isinstance(step, int) else math.ceil((last - first) / step)
        ),
        0,
    )
    return (first + np.arange(count) * step).astype(start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = shape_of(x)
    eye = Tensor.arange(rows)[:, None] + k == Tensor.arange(columns)
    return eye.cast(x.dtype if dtype is None else dtype_for(dtype))


@operator("Reshape", fold=True)
def reshape(x: Data, shape: Ints, *, allowzero: int = 0) -> Data:
    sizes = [x.shape[at] if size == 0 and not allowzero else size for at, size in enumerate(shape)]
    return x.reshape(tuple(sizes))


@operator("Flatten", fold=True)
def flatten(x: Data, *, axis: int = 1) -> Data:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", fold=True)
def squeeze(x: Data, axes: Ints | None = None) -> Data:
    ones = [at for at, size in enumerate(x.shape) if size == 1]
    gone = ones if axes is None else [from_front(axis, x.ndim) for axis in axes]
    return x.reshape(tuple([size for at, size in enumerate(x.shape) if at not in gone]))


@operator("Unsqueeze", fold=True)
def unsqueeze(x: Data, axes: Ints) -> Data:
    sizes = list(x.shape)
    for axis in sorted(from_front(axis, x.ndim + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return x.reshape(tuple(sizes))


@operator("Transpose", fold=True)
def transpose(x: Data, *, perm: Ints | None = None) -> Data:
    order = tuple(range(x.ndim))[::-1] if perm is None else tuple(perm)
    return x.permute(order) if isinstance(x, Tensor) else x.transpose(order)


@operator("Expand", fold=True)
def expand(x: Data, shape: Ints) -> Data:
    sizes = np.broadcast_shapes(x.shape, tuple(shape))
    return x.expand(sizes) if isinstance(x, Tensor) else np.broadcast_to(x, sizes)


@operator("Tile", fold=True, since=6)
def tile(x: Data, repeats: Ints) -> Data:
    return x.repeat(tuple(repeats)) if isinstance(x, Tensor) else np.tile(x, repeats)


@operator("Concat", fold=lambda *xs, axis=1: np.concatenate(xs, axis))
def concatenate(*xs: Tensor, axis: int = 1) -> Tensor:
    first, *others = [x for x in xs if x.shape[axis % x.ndim]] or xs[:1]
    return first.cat(*others, dim=axis)


@operator("Split", fold=True)
def split(
    x: Data, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, node: Any
) -> tuple[Data, ...]:
    length, count = x.shape[axis], num_outputs or len(node.outputs)
    if split and sum(split) != length:
        raise OnnxError(f"the parts {split} do not add up to {length}")
    ends = itertools.accumulate(split or [-(-length // count)] * count, initial=0)
    return tuple([x[at_axis(axis, x.ndim, slice(*pair))] for pair in itertools.pairwise(ends)])


@operator("Slice", fold=True)
def slice_of(
    x: Data, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Data:
    key = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes or range(x.ndim), steps or [1] * x.ndim):
        # Going backwards from before the front, Python takes nothing and ONNX the first element.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*key, ...)]


def _pad_positions(size: int, before: int, after: int, mode: str) -> Array:
    return np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload]


@operator("Pad", since=2)
def pad(
    x: Tensor, pads: Ints, value: Data = 0.0, axes: Ints | None = None, *, mode: str = "constant"
) -> Tensor:
    margins = [(0, 0)] * x.ndim
    for axis, *pair in zip(range(x.ndim) if axes is None else axes, pads, pads[len(pads) // 2 :]):
        margins[axis] = (pair[0], pair[1])
    added = [(max(before, 0), max(after, 0)) for before, after in margins]
    cut = [(min(before, 0), min(after, 0)) for before, after in margins]
    if mode == "constant":
        if not isinstance(value, Tensor):
            return x.pad(added, value=np.ravel(value)[0].item() if np.size(value) else 0).pad(cut)
        inside = Tensor.ones(x.shape, dtype="bool").pad(added)
        return inside.where(x.pad(added), value.reshape(())).pad(cut)
    if mode not in ("edge", "reflect", "wrap"):
        raise OnnxError(f"there is no padding mode {mode!r}")
    x = x.pad(cut)
    for axis, (before, after) in enumerate(added):
        if max(before, after) > 0:
            positions = _pad_positions(shape_of(x)[axis], before, after, mode)
            x = x[at_axis(axis, x.ndim, positions)]
    return x


@operator("Trilu")
def triangle(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


_BLOCKS = {"DCR": "(i j c)", "CRD": "(c i j)"}


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return x.rearrange(f"n {_BLOCKS[mode]} h w -> n c (h i) (w j)", i=blocksize, j=blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return x.rearrange(f"n c (h i) (w j) -> n {_BLOCKS[mode]} h w", i=blocksize, j=blocksize)
