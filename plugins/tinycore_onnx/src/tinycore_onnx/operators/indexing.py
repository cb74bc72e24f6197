"""Gathers, scatters and selections. An index from the device that is out of range reads 0."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinycore import Tensor, dtypes
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import Array, Data, along, at_axis, from_front, shape_of

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_front(indices: Tensor, size: int) -> Tensor:
    return (indices < 0).where(indices + size, indices)


def _positions(x: Tensor, axis: int) -> Tensor:
    return along(Tensor.arange(x.shape[axis]), axis, x.ndim)


@operator("Gather", fold=lambda x, indices, axis=0: np.take(x, indices, axis))
def gather(x: Tensor, indices: Data, *, axis: int = 0) -> Tensor:
    is_number = isinstance(indices, np.ndarray) and indices.ndim == 0
    return x[at_axis(axis, x.ndim, int(indices) if is_number else indices)]


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(x: Tensor, indices: Tensor) -> Tensor:
    return (x[None] if x.ndim == 1 else x)[..., indices.reshape(-1)]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_front(indices, shape_of(x)[axis]))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    chosen = [indices[..., at] for at in range(shape_of(indices)[-1])]
    return x[(*(_positions(chosen[0], axis) for axis in range(batch_dims)), *chosen)]


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_front(indices, shape_of(x)[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction == "mean" and not x.is_floating_point():
        counts = x.ones_like().scatter(axis, indices, updates.ones_like(), "add")
        return x.scatter(axis, indices, updates, "add") // counts
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    *front, depth = shape_of(indices)
    sizes, width = shape_of(x)[:depth], math.prod(shape_of(x)[depth:])
    rows, count = Tensor.zeros(front, dtype=dtypes.int64), math.prod(sizes)
    inside = rows == 0
    for at, size in enumerate(sizes):
        position = _from_front(indices[..., at], size)
        rows, inside = rows * size + position, inside & (position >= 0) & (position < size)
    rows = inside.where(rows, count).reshape(math.prod(front), 1).expand(-1, width)
    flat = x.reshape(count, width)
    return scatter_elements(flat, rows, updates.reshape(rows.shape), reduction=reduction).reshape(
        x.shape
    )


@operator("TensorScatter")
def update_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    places = _positions(update, axis) + (0 if starts is None else along(starts, 0, cache.ndim))
    places = places % cache.shape[axis] if mode == "circular" else places
    return cache.scatter(axis, places.expand(update.shape), update)


@operator("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = _from_front(indices.long(), depth).unsqueeze(axis)
    return (classes == along(Tensor.arange(depth), axis, classes.ndim)).where(values[1], values[0])


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    time, lengths = _positions(x, time_axis), along(lengths, batch_axis, x.ndim)
    return x.gather(time_axis, (time < lengths).where(lengths - 1 - time, time).expand(x.shape))


@operator("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    values, positions = x.topk(k, axis, bool(largest))
    return values, positions.long()


@operator("NonZero")
def nonzero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)


@operator("Compress")
def compress(x: Tensor, condition: Array, *, axis: int | None = None) -> Tensor:
    chosen = np.flatnonzero(condition)
    return x.reshape(-1)[chosen] if axis is None else x[at_axis(axis, x.ndim, chosen)]


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Any, ...]:
    if axis is None:
        x = x.ravel()
    axis = from_front(axis or 0, x.ndim)
    _, first, inverse, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    found = (first[order], np.argsort(order)[inverse.ravel()], counts[order])
    return np.take(x, first[order], axis), *(y.astype(np.int64) for y in found)
