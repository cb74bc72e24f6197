"""Sequences, which are lists, and optionals, which are a value or None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tinycore import Tensor
from tinycore_onnx.errors import OnnxError
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.operators.shapes import concatenate
from tinycore_onnx.values import Array, Data, Value, at_axis, to_tensor

_MOST_JOINED = 16  # by one kernel, which tests each element against every part


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    while len(parts) > _MOST_JOINED:
        starts = range(0, len(parts), _MOST_JOINED)
        parts = [
            concatenate(*parts[at : at + _MOST_JOINED], axis=axis).contiguous() for at in starts
        ]
    return concatenate(*parts, axis=axis)


def stacked(parts: Sequence[Data], axis: int) -> Tensor:
    return joined([to_tensor(x).unsqueeze(axis) for x in parts], axis)


@operator("SequenceEmpty", "SequenceConstruct")
def construct(*items: Data, dtype: int = 1) -> list[Data]:
    return list(items)


@operator("SequenceInsert")
def insert(items: list[Data], item: Data, position: int | None = None) -> list[Data]:
    at = len(items) if position is None else position
    return [*items[:at], item, *items[at:]]


@operator("SequenceErase")
def erase(items: list[Data], position: int = -1) -> list[Data]:
    items = list(items)
    del items[position]
    return items


@operator("SequenceAt")
def item_at(items: list[Data], position: int) -> Data:
    return items[position]


@operator("SequenceLength")
def length(items: list[Data]) -> Array:
    return np.array(len(items), np.int64)


@operator("ConcatFromSequence")
def join(items: list[Data], *, axis: int, new_axis: int = 0) -> Tensor:
    return stacked(items, axis) if new_axis else joined([to_tensor(x) for x in items], axis)


@operator("SplitToSequence")
def split(x: Tensor, sizes: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Data]:
    parts = x.split(1 if sizes is None else sizes.tolist(), axis)
    return [y[at_axis(axis, x.ndim, 0)] if sizes is None and not keepdims else y for y in parts]


@operator("Optional")
def optional(x: Value = None, *, type: Any = None) -> Value:
    return x


@operator("OptionalHasElement")
def has_element(x: Value = None) -> Array:
    return np.array(x is not None)


@operator("OptionalGetElement")
def get_element(x: Value = None) -> Value:
    if x is None:
        raise OnnxError("the optional is empty")
    return x
