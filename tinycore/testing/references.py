"""The layers that NumPy lacks, written in it as plainly as possible."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tinycore.ir.numbers import Array


def softmax(x: Array, axis: int = -1) -> Array:
    raised = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(raised / raised.sum(axis, keepdims=True))


def layer_norm(x: Array) -> Array:
    return np.asarray((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5))


def cross_entropy(logits: Array, classes: Array) -> float:
    return -np.log(np.take_along_axis(softmax(logits), classes[..., None], -1)).mean()


def attention(query: Array, key: Array, value: Array, is_causal: bool = False) -> Array:
    scores = query @ key.swapaxes(-1, -2) / np.sqrt(query.shape[-1])
    if is_causal:
        scores = np.where(np.tril(np.ones(scores.shape[-2:], bool)), scores, -np.inf)
    return np.asarray(softmax(scores) @ value)


def _windows(x: Array, shape: tuple[int, ...], stride: int) -> Array:
    return sliding_window_view(x, shape, (2, 3))[:, :, ::stride, ::stride]


def conv2d(x: Array, weight: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Array:
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    parts = zip(
        np.split(_windows(padded, weight.shape[2:], stride), groups, 1), np.split(weight, groups)
    )
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)


def max_pool2d(x: Array) -> Array:
    return np.asarray(_windows(x, (2, 2), 2).max((4, 5)))


def scatter(base: Array, places: Array, values: Array, add: bool = False) -> Array:
    """Along axis 0. The last write stays, and one out of range is dropped."""
    result = base.copy()
    for at in np.ndindex(places.shape):
        if 0 <= places[at] < len(base):
            to = (places[at], *at[1:])
            result[to] = values[at] + (result[to] if add else 0)
    return result
