"""Convolutions and pools, in any number of dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinycore import Tensor
from tinycore_onnx.errors import OnnxError
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import Ints, along, shape_of, widened


def _halves(total: int, extra_last: bool) -> tuple[int, int]:
    less = total // 2
    return (less, total - less) if extra_last else (total - less, less)


class Window(NamedTuple):
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    margins: list[tuple[int, int]]

    @staticmethod
    def over(
        sizes: Sequence[int],
        taps: Sequence[int],
        strides: Ints | None,
        dilations: Ints | None,
        pads: Ints | None,
        auto_pad: str = "NOTSET",
    ) -> Window:
        ones, pads = [1] * len(taps), pads or [0] * 2 * len(taps)
        margins = list(zip(pads, pads[len(taps) :]))
        window = Window(tuple(taps), tuple(strides or ones), tuple(dilations or ones), margins)
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            margins[:] = (
                _halves(max((size - 1) // step * step + reach - size, 0), auto_pad == "SAME_UPPER")
                for size, step, reach in zip(sizes, window.strides, window.reaches)
            )
        elif auto_pad == "VALID":
            margins[:] = [(0, 0)] * len(taps)
        elif auto_pad not in ("NOTSET", ""):
            raise OnnxError(f"there is no auto_pad {auto_pad!r}")
        return window

    @property
    def reaches(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations)]

    @property
    def keywords(self) -> dict[str, Any]:
        """For tinycore's convolutions and pools, whose padding starts at the last axis."""
        padding = [amount for pair in reversed(self.margins) for amount in pair]
        return {"stride": self.strides, "dilation": self.dilations, "padding": padding}


@operator("tinycore.ChannelsLast")
def with_channels_last(x: Tensor) -> Tensor:
    """The same tensor, in a buffer whose innermost axis is the channels."""
    if x.ndim < 3:
        return x
    return x.permute(0, *range(2, x.ndim), 1).contiguous().permute(0, -1, *range(1, x.ndim - 1))


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
) -> Tensor:
    window = Window.over(shape_of(x)[2:], shape_of(weight)[2:], strides, dilations, pads, auto_pad)
    return x.conv2d(weight, bias, group, **window.keywords)


@operator("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Tensor:
    sizes = shape_of(x)[2:]
    window = Window.over(sizes, shape_of(weight)[2:], strides, dilations, pads)
    extras = output_padding or [0] * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (output_shape or [a * b for a, b in zip(sizes, window.strides)])[-len(sizes) :]
        for axis, reach in enumerate(window.reaches):
            total = (sizes[axis] - 1) * window.strides[axis] + extras[axis] + reach - wanted[axis]
            window.margins[axis] = (
                (0, total) if total < 0 else _halves(total, auto_pad == "SAME_UPPER")
            )
    return x.conv_transpose2d(weight, bias, group, output_padding=extras, **window.keywords)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
    node: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    batch, channels, *sizes = shape_of(x)
    window = Window.over(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    keywords = window.keywords | {"ceil_mode": bool(ceil_mode) and auto_pad in ("NOTSET", "")}
    if not any(node.outputs[1:]):
        return x.max_pool2d(window.taps, **keywords)
    y, places = x.max_pool2d(window.taps, return_indices=True, **keywords)
    if storage_order:
        places = Tensor(np.arange(math.prod(sizes)).reshape(sizes[::-1]).T.ravel())[places]
    planes = Tensor.arange(batch * channels).long().reshape(batch, channels, *[1] * len(sizes))
    return y, places + planes * math.prod(sizes)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    window = Window.over(shape_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    keywords = window.keywords | {"ceil_mode": bool(ceil_mode) and auto_pad in ("NOTSET", "")}
    return x.avg_pool2d(window.taps, count_include_pad=bool(count_include_pad), **keywords)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: float = 2,
) -> Tensor:
    window = Window.over(shape_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode:  # with the overhang as padding, every mean is over a whole window
        for axis, (before, after) in enumerate(window.margins):
            size, step = shape_of(x)[2 + axis], window.strides[axis]
            room = size + before + after - window.reaches[axis]
            if room + -room % step < size + before:
                window.margins[axis] = (before, after + -room % step)
    mean = (widened(x).abs() ** p).avg_pool2d(window.taps, **window.keywords)
    return ((mean * math.prod(window.taps)) ** (1 / p)).cast(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(tuple(range(2, x.ndim)), keepdim=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    total = (widened(x).abs() ** p).sum(tuple(range(2, x.ndim)), keepdim=True)
    return (total ** (1 / p)).cast(x.dtype)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window = Window.over((), kernel_shape, strides, None, pads)
    geometry = zip(shape_of(x)[2:], window.strides, window.taps, window.margins)
    shape = (
        *shape_of(x)[:2],
        *((n - 1) * step + taps - sum(pair) for n, step, taps, pair in geometry),
    )
    blank = Tensor.zeros(math.prod(output_shape or shape), dtype=x.dtype)
    return blank.scatter(0, places.reshape(-1), x.reshape(-1)).reshape(output_shape or shape)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    sizes: Ints,
    taps: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window, places = Window.over(sizes, taps, strides, dilations, pads), np.zeros((), np.int64)
    rank, inside = len(sizes), np.ones((), bool)
    for axis, (before, after) in enumerate(window.margins):
        starts = np.arange(
            -before, sizes[axis] + after - window.reaches[axis] + 1, window.strides[axis]
        )
        offsets = np.arange(taps[axis]) * window.dilations[axis]
        at = along(offsets, axis, 2 * rank) + along(starts, rank + axis, 2 * rank)
        places, inside = places * sizes[axis] + at, inside & (at >= 0) & (at < sizes[axis])
    columns = x.reshape(x.shape[0], -1, places.size)
    targets = Tensor(np.where(inside, places, math.prod(sizes)).ravel()).expand(columns.shape)
    blank = Tensor.zeros(*columns.shape[:2], math.prod(sizes), dtype=x.dtype)
    return blank.scatter(2, targets, columns, "add").reshape(*columns.shape[:2], *sizes)
