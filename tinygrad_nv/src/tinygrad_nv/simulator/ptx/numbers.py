"""PTX's types in NumPy, and how a number rounds into each of its float formats."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

_INTEGERS = {
    f"{kind}{8 * size}": f"{'i' if kind == 's' else 'u'}{size}"
    for kind in "bus"
    for size in (1, 2, 4, 8)
}
# A format that NumPy lacks is held as its bits.
_AS_BITS = {"e4m3": "u1", "e5m2": "u1", "bf16": "u2", "e4m3x2": "u2", "e5m2x2": "u2"}
_AS_BITS |= {"tf32": "u4", "f16x2": "u4", "bf16x2": "u4"}
_OTHERS = {"pred": "?", "f16": "f2", "f32": "f4", "f64": "f8"}
TYPES = {name: np.dtype(code) for name, code in (_INTEGERS | _AS_BITS | _OTHERS).items()}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

# The bits of the fraction, the least exponent of a normal number, and the largest number.
_FORMATS = {
    "e4m3": (3, -6, 448.0),
    "e5m2": (2, -14, 57344.0),
    "f16": (10, -14, 65504.0),
    "bf16": (7, -126, (2 - 2.0**-7) * 2.0**127),
    "tf32": (10, -126, (2 - 2.0**-10) * 2.0**127),
    "f32": (23, -126, (2 - 2.0**-23) * 2.0**127),
}
TO_WHOLE: dict[str, Any] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def bits_of(values: Array) -> Array:
    return values if values.dtype.kind == "b" else values.view(UNSIGNED[values.itemsize])


@functools.cache
def _byte_values(kind: str) -> Array:
    codes = np.arange(256)
    if kind == "e5m2":
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    exponent, fraction = codes >> 3 & 15, codes & 7
    size = np.ldexp(fraction / 8 + (exponent > 0), np.maximum(exponent, 1) - 7)
    return np.where(codes & 127 == 127, np.nan, np.where(codes > 127, -size, size)).astype("f4")


def decode(stored: Array, kind: str) -> Array:
    """The numbers that `stored` holds. Narrow floats come as float32."""
    if kind == "bf16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    if kind == "tf32":
        return (stored & np.uint32(0xFFFFE000)).view(np.float32)
    if kind in ("e4m3", "e5m2"):
        return _byte_values(kind)[stored]
    return stored.astype(np.float32) if kind == "f16" else stored


def _rounded(values: Array, kind: str, rounding: str, finite: bool) -> Array:
    fraction_bits, least, largest = _FORMATS[kind]
    wide = values.astype(np.float64)
    exponent = np.maximum(np.frexp(wide)[1] - 1, least) - fraction_bits
    rounded = np.ldexp(TO_WHOLE[rounding](np.ldexp(wide, -exponent)), exponent)
    inwards = {"rz": True, "rm": wide > 0, "rp": wide < 0}.get(rounding, False) & np.isfinite(wide)
    beyond = np.copysign(np.where(inwards | finite, largest, np.inf), wide)
    return np.where(np.abs(rounded) > largest, beyond, rounded).astype(np.float32)


def encode(values: Array, kind: str, rounding: str = "rn", finite: bool = False) -> Array:
    """`values` in a float format. Below 64 bits, every NaN becomes the one with all bits set."""
    if kind == "f64":
        return values.astype(np.float64, copy=False)
    if rounding != "rn" or finite or kind in _AS_BITS:
        values = _rounded(values, kind, rounding, finite)
    if kind in ("e4m3", "e5m2"):
        table = _byte_values(kind)[:128]
        codes = np.searchsorted(table[np.isfinite(table)], np.abs(values))
        stored = (codes + 128 * np.signbit(values)).astype(np.uint8)
    elif kind == "bf16":
        stored = (values.view(np.uint32) >> 16).astype(np.uint16)
    elif kind == "tf32":
        stored = values.view(np.uint32)
    else:
        stored = values.astype(TYPES[kind], copy=False)
    if np.count_nonzero(nan := values != values):
        canonical = (1 << 8 * stored.itemsize - 1) - 1
        return np.where(nan, canonical, bits_of(stored)).view(stored.dtype)
    return stored


def flush(values: Array, kind: str) -> Array:
    """With each subnormal number as a zero of its sign."""
    return np.where(np.abs(values) < 2.0 ** _FORMATS[kind][1], values * 0, values)


def saturate(values: Array) -> Array:
    """Clamped to [0, 1], a NaN giving 0."""
    return np.where(values > 0, np.minimum(values, 1), 0)


def split(packed: Array, parts: int) -> list[Array]:
    """The equal fields of each word, from the lowest."""
    size = packed.itemsize // parts
    return [(bits_of(packed) >> 8 * size * part).astype(UNSIGNED[size]) for part in range(parts)]


def join(*fields: Array) -> Array:
    size = fields[0].itemsize
    wide = UNSIGNED[size * len(fields)]
    shifted = (bits_of(x).astype(wide) << 8 * size * part for part, x in enumerate(fields))
    return functools.reduce(np.bitwise_or, shifted)
