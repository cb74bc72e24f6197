"""PyTorch's tensors as tinycore's and back, over the same memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tinycore import DType, Tensor, dtypes

DEVICE = "CPU"
_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES: dict[torch.dtype, DType] = {getattr(torch, x): getattr(dtypes, x) for x in _NAMES.split()}


def obstacle(example: Any) -> str | None:
    """Why tinycore cannot hold a value like `example`, if it cannot."""
    if not isinstance(example, torch.Tensor) or not all(type(x) is int for x in example.shape):
        return "sizes or numbers that depend on data"
    if example.device.type != "cpu":
        return f"tensors on {example.device.type}"
    if example.layout is not torch.strided:
        return f"the layout {example.layout}"
    return None if example.dtype in DTYPES else f"the dtype {example.dtype}"


class Layout(NamedTuple):
    """Where a tensor's elements lie, from its first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @staticmethod
    def of(example: torch.Tensor) -> Layout:
        return Layout(tuple(example.shape), example.stride(), DTYPES[example.dtype])

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory. One that takes no room stays where it is."""
        moving = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        by_stride = iter(sorted(moving, key=lambda axis: -self.strides[axis]))
        return [next(by_stride) if axis in moving else axis for axis in range(len(self.shape))]

    @property
    def span(self) -> int:
        """How many elements there are from the first to the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    def dense(self) -> Layout:
        """With the same order of axes, and neither gaps nor repeats."""
        strides, step = list(self.strides), 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1:
                strides[axis], step = step, step * self.shape[axis]
        return self._replace(strides=tuple(strides))

    def view(self, flat: Tensor) -> Tensor:
        """The tensor whose `span` elements of memory are `flat`."""
        if not self.span:
            return flat.reshape(self.shape)
        sizes = tuple([size if stride else 1 for size, stride in zip(self.shape, self.strides)])
        stored, order, rest = self._replace(shape=sizes), self.order, self.span
        if stored.dense() != stored:
            for axis in (axis for axis in order if sizes[axis] > 1):
                rest -= (sizes[axis] - 1) * self.strides[axis]
                flat = flat.unfold(-1, rest, self.strides[axis])
        ordered = flat.reshape([sizes[axis] for axis in order])
        return ordered.permute([order.index(i) for i in range(len(order))]).expand(self.shape)


class Inlet:
    """One input of a compiled function. A weight keeps its address, so it is wrapped only once."""

    def __init__(self, example: torch.Tensor) -> None:
        self.layout = Layout.of(example)
        self._last: tuple[int, Tensor | None] = 0, None

    def wrap(self, given: torch.Tensor, copies: list[torch.Tensor]) -> Tensor:
        """The flat memory of `given`, valid while the caller holds that and `copies`."""
        layout = self.layout
        if given.stride() != layout.strides or given.is_neg():
            given = self._as_traced(given.resolve_neg())
            copies.append(given)
        address, (last_address, flat) = given.data_ptr(), self._last
        if flat is None or address != last_address:
            flat = Tensor.from_blob(address, (layout.span,), dtype=layout.dtype, device=DEVICE)
            self._last = address, flat
        return flat

    def _as_traced(self, given: torch.Tensor) -> torch.Tensor:
        """Some of PyTorch's kernels give other strides than they did when they were traced."""
        shape, strides, _ = self.layout
        if all(n == 1 or a == b for n, a, b in zip(shape, strides, given.stride())):
            return given
        once = tuple([slice(None if stride else 1) for stride in strides])
        copy = torch.empty_strided(shape, strides, dtype=given.dtype)
        copy[once] = given[once]
        return copy


class Outlet:
    """One result of a compiled function, stored as PyTorch would store it."""

    def __init__(self, example: torch.Tensor) -> None:
        self._layout = Layout.of(example).dense()

    def store(self, result: Tensor) -> Tensor:
        return result.permute(self._layout.order).clone()

    def hand_over(self, stored: Tensor) -> torch.Tensor:
        shape, strides, _ = self._layout
        result = torch.from_dlpack(stored.__dlpack__(copy=False))
        if result.stride() != strides or result.shape != shape:
            result.as_strided_(shape, strides)
        return result
