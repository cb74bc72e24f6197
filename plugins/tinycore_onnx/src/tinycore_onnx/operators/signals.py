"""Fourier transforms. A complex number is a last axis of its two parts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tinycore import Tensor
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import Array, dtype_for, from_front, numpy_type, shape_of

Complex = tuple[Tensor, Tensor]
_LONGEST_DIRECT = 64  # a longer transform is cut in two, if its length has factors


def _roots(rows: int, columns: int, length: int, sign: int, like: Tensor) -> Complex:
    turns = np.outer(np.arange(rows), np.arange(columns)) % length / length
    roots = np.exp(sign * 2j * np.pi * turns).round(15)
    return Tensor(roots.real, dtype=like.dtype), Tensor(roots.imag, dtype=like.dtype)


def _transform(x: Complex, sign: int) -> Complex:
    """Along the last axis, by Cooley and Tukey's factoring over products with small matrices."""
    *front, length = shape_of(x[0])
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= _LONGEST_DIRECT or rows == 1:
        cos, sin = _roots(length, length, length, sign, x[0])
        return x[0] @ cos - x[1] @ sin, x[0] @ sin + x[1] @ cos
    real, imaginary = (part.reshape(*front, rows, length // rows).transpose(-1, -2) for part in x)
    real, imaginary = _transform((real, imaginary), sign)
    cos, sin = _roots(length // rows, rows, length, sign, real)
    real, imaginary = real * cos - imaginary * sin, real * sin + imaginary * cos
    parts = _transform((real.transpose(-1, -2), imaginary.transpose(-1, -2)), sign)
    real, imaginary = (part.transpose(-1, -2).reshape(*front, length) for part in parts)
    return real, imaginary


@operator("DFT")
def fourier_transform(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Any = None,
) -> Tensor:
    axis = from_front((1 if node.opset < 20 else -2) if axis is None else axis, x.ndim)
    y, size = x.transpose(axis, -2), shape_of(x)[axis]
    to_real = bool(inverse and onesided)
    length = length or (2 * (size - 1) if to_real else size)
    y = y[..., : length // 2 + 1 if to_real else length, :].pad_to((*y.shape[:-2], length, 2))
    if to_real:  # each frequency but the first and the middle one stands for its mirror image too
        y = y * Tensor(np.where(2 * np.arange(length) % length, 2, 1)[:, None], dtype=x.dtype)
    real, imaginary = _transform((y[..., 0], y[..., 1]), 1 if inverse else -1)
    y = real[..., None] if to_real else real.stack(imaginary, dim=-1)
    y = y / length if inverse else y[..., : length // 2 + 1 if onesided else length, :]
    return y.transpose(axis, -2)


@operator("STFT")
def short_time_transform(
    signal: Tensor, step: int, window: Tensor | None = None, length: int = 0, *, onesided: int = 1
) -> Tensor:
    signal = signal if signal.ndim == 3 else signal[..., None]
    frames = signal.unfold(1, length or shape_of(signal[0] if window is None else window)[0], step)
    frames = frames if window is None else frames * window
    return fourier_transform(frames.transpose(-1, -2), axis=2, onesided=onesided)


@operator("MelWeightMatrix")
def mel_weights(
    bands: int, length: int, rate: int, lowest: float, highest: float, *, output_datatype: int = 1
) -> Array:
    """Triangles whose corners are evenly spaced in mels, and rounded down to frequency bins."""
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    corners, at = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    return np.where(at == peak, 1, slopes.clip(0)).astype(numpy_type(dtype_for(output_datatype)))
