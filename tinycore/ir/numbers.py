"""How each dtype is held in NumPy and in bytes, and how a number rounds into it.

Float types that NumPy lacks are held as float32 values that they can represent.
"""

from __future__ import annotations

import functools
import math
import struct
from typing import Any

import numpy as np

from tinycore.ir.dtype import DType, FloatFormat, Scalar, dtypes, index

Array = np.ndarray[Any, Any]
_NOT_IN_NUMPY = (*dtypes.fp8s, dtypes.bfloat16)


@functools.cache
def numpy_type(dtype: DType) -> np.dtype[Any]:
    """The NumPy type that holds values of `dtype`."""
    if dtype.scalar in _NOT_IN_NUMPY:
        return np.dtype(np.float32)
    return np.dtype(np.int64 if dtype.scalar is index else dtype.scalar.name)


@functools.cache
def storage_type(dtype: DType) -> np.dtype[Any]:
    """The NumPy type with the bytes of `dtype`."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.scalar in _NOT_IN_NUMPY else numpy_type(dtype)


@functools.cache
def _values_by_code(format: FloatFormat) -> Array:
    """The value of every bit pattern of an 8-bit float."""
    codes = np.arange(128)
    exponent = codes >> format.mantissa_bits
    fraction = (codes & (1 << format.mantissa_bits) - 1) / (1 << format.mantissa_bits)
    values = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - format.bias)
    beyond = np.where((fraction == 0) & (format.specials == "ieee"), np.inf, np.nan)
    values = np.where(values > format.largest, beyond, values)
    table = np.concatenate([values, -values]).astype(np.float32)
    if format.specials == "fnuz":
        table[128] = np.nan
    return table


def decode(stored: Array, dtype: DType) -> Array:
    """The values whose bytes are `stored`."""
    if dtype.scalar is dtypes.bfloat16:
        return np.asarray(stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if dtype.scalar in dtypes.fp8s and dtype.format is not None:
        return np.asarray(_values_by_code(dtype.format)[stored])
    return stored


def encode(values: Array, dtype: DType) -> Array:
    """The bytes of `values`, which `dtype` can represent exactly."""
    if dtype.scalar is dtypes.bfloat16:
        return np.asarray(values.view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    if dtype.scalar in dtypes.fp8s and dtype.format is not None:
        table = _values_by_code(dtype.format)[:128]
        codes = np.searchsorted(table[~np.isnan(table)], np.abs(values)) + 128 * np.signbit(values)
        nan = 128 if dtype.format.specials == "fnuz" else 127
        return np.where(np.isnan(values), nan, codes).astype(np.uint8)
    return values


def _round_to_format(values: Array, format: FloatFormat) -> Array:
    wide = values.astype(np.float64)
    exponent = np.maximum(np.frexp(wide)[1] - 1, 1 - format.bias) - format.mantissa_bits
    rounded = np.ldexp(np.rint(np.ldexp(wide, -exponent)), exponent)
    beyond = np.copysign(np.inf, wide) if format.specials == "ieee" else np.nan
    rounded = np.where(np.abs(rounded) > format.largest, beyond, rounded)
    return np.asarray(rounded + 0.0 if format.specials == "fnuz" else rounded, np.float32)


def _saturate(values: Array, dtype: DType) -> Array:
    wide = np.nan_to_num(values.astype(np.float64), nan=0.0, posinf=np.inf, neginf=-np.inf)
    above, below = wide >= float(dtype.max + 1), wide <= float(dtype.min)
    held = numpy_type(dtype)
    inside = np.where(above | below, 0, wide).astype(held)
    return np.where(above, held.type(dtype.max), np.where(below, held.type(dtype.min), inside))


def saturation_type(dtype: DType) -> DType:
    """The integer type at whose limits a float stops on its way to the integer type `dtype`."""
    scalar = dtype.scalar
    return dtypes.int32 if scalar.bits < 32 else dtypes.int64 if scalar is dtypes.uint32 else scalar


def convert(values: Array, dtype: DType) -> Array:
    """What CAST means.

    A float becomes an integer by truncation, with NaN as 0: it saturates in `saturation_type`
    and wraps from there. Anything reaches a float narrower than float32 by way of float32, and
    rounds to the nearest, ties to even. Overflow gives infinity, or NaN in a type that has none.
    """
    with np.errstate(all="ignore"):
        if dtype.kind in "iu" and values.dtype.kind == "f":
            values = _saturate(values, saturation_type(dtype))
        if dtype.format is not None and dtype.bits < 32:
            values = values.astype(np.float32)
            if dtype.scalar in _NOT_IN_NUMPY:
                return _round_to_format(values, dtype.format)
        return values.astype(numpy_type(dtype), copy=False)


def convert_scalar(value: Scalar, dtype: DType) -> Scalar:
    """The Python number that `value` becomes in `dtype`."""
    if dtype.kind == "b":
        return bool(value)
    if dtype.kind != "f" and not isinstance(value, float):
        if dtype.scalar is index:
            return int(value)
        return (int(value) - int(dtype.min)) % (1 << dtype.bits) + int(dtype.min)
    if dtype.kind == "f" and dtype.bits == 64:
        return float(value)
    if dtype.kind == "f" and dtype.bits == 32 and (abs(value) < 3e38 or math.isinf(value)):
        return struct.unpack("f", struct.pack("f", value))[0]
    return convert(np.array(float(value)), dtype).item()
