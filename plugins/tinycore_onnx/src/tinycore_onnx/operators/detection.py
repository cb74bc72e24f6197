"""Operators on boxes. The boxes decide how much work there is, so they are read on the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinycore import Tensor
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import Array, Ints, shape_of


@operator("NonMaxSuppression")
def suppress_overlaps(
    boxes: Array,
    scores: Array,
    most: int = 0,
    overlap_limit: float = 0.0,
    least_score: float = -math.inf,
    *,
    center_point_box: int = 0,
) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    areas, chosen = (high - low).prod(-1), []
    for image, kind in np.ndindex(scores.shape[:2]):
        left = np.argsort(-scores[image, kind], kind="stable")
        left = left[scores[image, kind, left] > least_score]
        for _ in range(min(most, len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((image, kind, best))
            start = np.maximum(low[image, left], low[image, best])
            shared = (np.minimum(high[image, left], high[image, best]) - start).clip(0).prod(-1)
            overlap = shared / (areas[image, left] + areas[image, best] - shared)
            left = left[~(overlap > overlap_limit)]
    return np.array(chosen, np.int64).reshape(-1, 3)


def _samples(start: float, length: float, bins: int, ratio: int, size: int) -> tuple[Array, Array]:
    """The positions and weights along one axis, as (bin, sample and its two neighbours)."""
    count = ratio or max(math.ceil(length / bins), 1)
    at = start + (np.arange(bins * count).reshape(bins, count) + 0.5) * length / (bins * count)
    inside, at = (at >= -1) & (at <= size), at.clip(0, size - 1)
    below = np.floor(at)
    places = np.hstack([below, np.minimum(below + 1, size - 1)]).astype(np.int32)
    return places, np.hstack([(1 - at + below) * inside, (at - below) * inside])


@operator("RoiAlign")
def align_regions(
    x: Tensor,
    regions: Array,
    images: Ints,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str | None = None,
    node: Any,
) -> Tensor:
    bins, sizes = (output_height, output_width), shape_of(x)[2:]
    centred = (
        coordinate_transformation_mode or (node.opset >= 16 and "half_pixel")
    ) == "half_pixel"
    if not images:
        return Tensor.zeros(0, x.shape[1], *bins, dtype=x.dtype)
    corners = (regions * spatial_scale - 0.5 * centred).reshape(-1, 2, 2)[..., ::-1]
    lengths = np.maximum(corners[:, 1] - corners[:, 0], -math.inf if centred else 1)
    places, weights = [], []
    for axis in range(2):
        found = [
            _samples(start, length, bins[axis], sampling_ratio, sizes[axis])
            for start, length in zip(corners[:, 0, axis], lengths[:, axis])
        ]
        # Regions with fewer samples repeat one: at no weight in a mean, and harmlessly in a maximum.
        most, spare = max(at.shape[1] for at, _ in found), "constant" if mode == "avg" else "edge"
        padded = [
            (
                np.pad(at, [(0, 0), (0, most - at.shape[1])], "edge"),
                np.pad(
                    share / (at.shape[1] / 2 if mode == "avg" else 1),
                    [(0, 0), (0, most - at.shape[1])],
                    spare,
                ),  # type: ignore[call-overload]
            )
            for at, share in found
        ]
        shape = (
            (len(images), 1, bins[0], 1, most, 1)
            if axis == 0
            else (len(images), 1, 1, bins[1], 1, most)
        )
        places.append(np.array([at for at, _ in padded]).reshape(shape))
        weights.append(
            Tensor(np.array([share for _, share in padded]).reshape(shape), dtype=x.dtype)
        )
    image, channel = (
        np.reshape(images, (-1, 1, 1, 1, 1, 1)),
        np.arange(shape_of(x)[1]).reshape(-1, 1, 1, 1, 1),
    )
    terms = x[image, channel, places[0], places[1]] * weights[0] * weights[1]
    return terms.sum((4, 5)) if mode == "avg" else terms.max((4, 5))
