"""Operators on boxes. The boxes decide how much work there is, so they are read on the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinycore import Tensor
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import Array, Ints, along, shape_of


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


def _samples(
    starts: Array, lengths: Array, bins: int, ratio: int, size: int, averages: bool
) -> tuple[Array, Array]:
    """Positions and weights along one axis, as (region, bin, each sample's two neighbours).

    A region with fewer samples than another repeats its last, which has no weight in a mean.
    """
    starts, lengths = starts[:, None, None], lengths[:, None, None]
    counts = np.maximum(ratio + 0 * lengths if ratio else np.ceil(lengths / bins), 1)
    sample = np.arange(counts.max())
    within = (np.minimum(sample, counts - 1) + 0.5) / counts
    at = starts + (np.arange(bins)[:, None] + within) * lengths / bins
    share = ((at >= -1) & (at <= size)) * ((sample < counts) / counts if averages else 1)
    below, above = np.divmod(at.clip(0, size - 1), 1)
    places = np.dstack([below, np.minimum(below + 1, size - 1)]).astype(np.int32)
    return places, np.dstack([(1 - above) * share, above * share])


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
    bins, (_, channels, *sizes) = (output_height, output_width), shape_of(x)
    if not images:
        return Tensor.zeros(0, channels, *bins, dtype=x.dtype)
    usual = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    centred = (coordinate_transformation_mode or usual) == "half_pixel"
    starts, ends = (regions * spatial_scale - 0.5 * centred).T.reshape(2, 2, -1)[:, ::-1]
    lengths = np.maximum(ends - starts, -math.inf if centred else 1)
    (rows, row_weights), (columns, column_weights) = (
        _samples(start, length, count, sampling_ratio, size, mode == "avg")
        for start, length, count, size in zip(starts, lengths, bins, sizes)
    )
    # The axes are region, channel, the two of bins, and the two of samples.
    down, across = np.s_[:, None, :, None, :, None], np.s_[:, None, None, :, None, :]
    planes = along(np.array(images), 0, 6), along(np.arange(channels), 1, 6)
    terms = x[*planes, rows[down], columns[across]] * Tensor(row_weights[down], dtype=x.dtype)
    terms = terms * Tensor(column_weights[across], dtype=x.dtype)
    return terms.sum((4, 5)) if mode == "avg" else terms.max((4, 5))
