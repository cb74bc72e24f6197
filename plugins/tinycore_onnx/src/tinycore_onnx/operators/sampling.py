"""Reading between the elements: resizing, sampling on a grid, and deformable convolution."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinycore import Tensor
from tinycore_onnx.errors import OnnxError
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.operators.windows import Window
from tinycore_onnx.values import Array, Data, Ints, along, at_axis, shape_of, widened

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic(distance: Data, a: float) -> tuple[Data, Data]:
    """Keys' kernel: its piece for distances up to 1, and the one from 1 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


def _sources(mode: str, old: int, new: int, scale: float, crop: Sequence[float]) -> Array:
    """Where along the old axis each new element lies."""
    at, exact = np.arange(new, dtype=np.float64), old * scale
    centred = (at + 0.5) / scale - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + old / 2 * (1 - new / exact)
        case "pytorch_half_pixel":
            return centred if new > 1 else at
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (old - 1) / (new - 1) if new > 1 else at
        case "tf_crop_and_resize":
            share = at / (new - 1) if new > 1 else at + 0.5
            return (crop[0] + share * (crop[1] - crop[0])) * (old - 1)
    raise OnnxError(f"there is no coordinate_transformation_mode {mode!r}")


def _blend(
    x: Tensor, axis: int, sources: Array, cubic_a: float | None, stretch: float, exclude: bool
) -> Tensor:
    """A kernel that is stretched by more than 1 smooths, against aliasing."""
    size, reach = shape_of(x)[axis], math.ceil((1 if cubic_a is None else 2) * stretch)
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - sources) / stretch
    if cubic_a is None:
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.select([distance <= 1, distance < 2], _cubic(distance, cubic_a))
    if exclude:
        weights = weights * ((taps >= 0) & (taps < size))
    weights, taps = weights / weights.sum(0), taps.clip(0, size - 1).astype(np.int32)
    terms = (
        x[at_axis(axis, x.ndim, places)] * along(Tensor(factors, dtype=x.dtype), axis, x.ndim)
        for places, factors in zip(taps, weights)
    )
    return functools.reduce(Tensor.add, terms)


def _nearest(x: Tensor, axis: int, places: Array) -> Tensor:
    size = shape_of(x)[axis]
    places, factor = places.clip(0, size - 1).astype(np.int32), len(places) // size
    if np.array_equal(places, np.arange(size).repeat(factor)):
        return x.repeat_interleave(factor, axis)
    return x[at_axis(axis, x.ndim, places)]


@operator("Resize", "Upsample", since=7)
def resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    node: Any,
) -> Tensor:
    if is_old := node.opset < 11 or node.kind == "Upsample":
        scales, roi = roi if scales is None else scales, None
        coordinate_transformation_mode = "asymmetric"
    axes = axes or list(range(x.ndim))
    olds = np.array([shape_of(x)[axis] for axis in axes])
    if sizes:
        scales = sizes / olds
        if keep_aspect_ratio_policy != "stretch":
            scales[:] = scales.min() if keep_aspect_ratio_policy == "not_larger" else scales.max()
            sizes = [int(size + 0.5) for size in olds * scales]
    elif scales is None or len(scales) != len(axes):
        raise OnnxError("it needs scales or sizes, one for each axis")
    else:
        sizes = [int(size) for size in olds.astype(np.float32) * scales.astype(np.float32)]
    crops: Any = roi.reshape(2, -1).T if roi is not None and roi.size else [(0, 1)] * len(axes)
    y, inside = x if mode == "nearest" else widened(x), np.ones((), bool)
    for axis, old, new, scale, crop in zip(axes, olds.tolist(), sizes, scales.tolist(), crops):
        sources = _sources(coordinate_transformation_mode, old, new, scale, crop)
        if np.array_equal(sources, np.arange(old)):
            continue
        if mode == "nearest":
            rounding = ("floor" if scale >= 1 else "ceil") if is_old else nearest_mode
            y = _nearest(y, axis, _NEAREST[rounding](sources.round(9)))
        else:
            stretch = max(1 / scale, 1) if antialias else 1
            cubic_a = cubic_coeff_a if mode == "cubic" else None
            y = _blend(y, axis, sources, cubic_a, stretch, bool(exclude_outside))
        if coordinate_transformation_mode == "tf_crop_and_resize":
            inside = inside & along((sources >= 0) & (sources <= old - 1), axis, x.ndim)
    y = y if inside.all() else Tensor(inside).where(y, extrapolation_value)
    return y.cast(x.dtype)


def _taps(at: Tensor, mode: str) -> list[tuple[Tensor, Tensor | float]]:
    """The whole positions around `at`, each with its weight."""
    if mode == "nearest":
        return [(at.round(), 1.0)]
    below = at.floor()
    share = at - below
    if mode == "linear":
        return [(below, 1 - share), (below + 1, share)]
    return [(below + i, _cubic((share - i).abs(), -0.75)[i in (-1, 2)]) for i in range(-1, 3)]


def _reflected(at: Tensor, size: int, align_corners: int) -> Tensor:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    return low + span - ((at - low) % (2 * span) - span).abs() if span else at * 0


def _sample(
    x: Tensor, coordinates: Sequence[Tensor], mode: str, padding: str = "zeros", corners: int = 0
) -> Tensor:
    """`x` is (batch, channels, *sizes), and each coordinate is (batch, points)."""
    batch, channels, *sizes = shape_of(x)
    flat, total = x.reshape(batch, channels, -1), None
    for corner in itertools.product(*(_taps(at, mode) for at in coordinates)):
        place: Any = 0
        weight: Any = 1.0
        inside: Any = True
        for (at, share), size in zip(corner, sizes):
            if padding == "zeros":
                inside = (at >= 0) & (at < size) & inside
            elif padding == "reflection":
                at = _reflected(at, size, corners)
            place, weight = at.clamp(0, size - 1).long() + place * size, share * weight
        place = inside.where(place, -1) if padding == "zeros" else place
        term = flat.gather(2, place[:, None].expand(-1, channels, -1))
        term = term * (weight[:, None] if isinstance(weight, Tensor) else weight)
        total = term if total is None else total + term
    assert total is not None
    return total


@operator("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    points, coordinates = widened(grid).reshape(grid.shape[0], -1, grid.shape[-1]), []
    for axis, size in enumerate(shape_of(x)[2:]):
        share = (points[..., -1 - axis] + 1) / 2
        coordinates.append(share * (size - 1) if align_corners else share * size - 0.5)
    y = _sample(widened(x), coordinates, mode.removeprefix("bi"), padding_mode, align_corners)
    return y.reshape(*x.shape[:2], *grid.shape[1:-1]).cast(x.dtype)


@operator("DeformConv")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    (batch, _, *sizes), (_, _, *counts) = shape_of(x), shape_of(offset)
    window, rank = Window.over(sizes, shape_of(weight)[2:], strides, dilations, pads), len(sizes)
    planes, grid = batch * offset_group, np.indices((*window.taps, *counts)).reshape(2 * rank, -1)
    shifts = widened(offset).reshape(planes, -1, rank, math.prod(counts))
    coordinates = [
        shifts[:, :, axis].reshape(planes, -1)
        + Tensor(grid[axis] * dilation + grid[rank + axis] * step - before, dtype=shifts.dtype)
        for axis, (step, dilation, (before, _)) in enumerate(zip(*window[1:]))
    ]
    seen = _sample(x.reshape(planes, -1, *sizes), coordinates, "linear").cast(x.dtype)
    seen = seen if mask is None else seen * mask.reshape(planes, 1, -1)
    filters = weight.reshape(group, shape_of(weight)[0] // group, -1)
    y = (filters @ seen.reshape(batch, group, -1, math.prod(counts))).reshape(batch, -1, *counts)
    return y if bias is None else y + along(bias, 1, y.ndim)
