"""Compares what a device gave with what was expected, and shows where they differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinycore.ir.dtype import DType
from tinycore.ir.numbers import Array
from tinycore.testing.checks import Failure

_ROWS_SHOWN = 6


class Tolerance(NamedTuple):
    """Integers are always exact. A NaN matches any NaN, and an infinity only itself."""

    relative: float = 0.0
    absolute: float = 0.0
    signed_zeros: bool = True


EXACT = Tolerance()


def smallest_normal(dtype: DType) -> float:
    return 2.0 ** (1 - dtype.format.bias) if dtype.format else 0.0


def within_ulps(count: float, dtype: DType) -> Tolerance:
    relative = count * 2.0 ** -(dtype.format.mantissa_bits if dtype.format else 0)
    return Tolerance(relative, relative * smallest_normal(dtype))


def scaled_to(expected: Array, relative: float) -> Tolerance:
    """For sums, whose error goes with their terms, however small the result is."""
    finite = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    return Tolerance(relative, relative * float(finite.max(initial=0)), signed_zeros=False)


def wrong_places(got: Array, expected: Array, tolerance: Tolerance = EXACT) -> Array:
    if expected.dtype.kind != "f":
        return np.asarray(got != expected)
    with np.errstate(all="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        limit = tolerance.absolute + tolerance.relative * np.abs(expected)
        near = np.isfinite(expected) & (np.abs(got - expected) <= limit)
    right = near | (got == expected) | (np.isnan(got) & np.isnan(expected))
    if tolerance.signed_zeros:
        right &= (got != 0) | (expected != 0) | (np.signbit(got) == np.signbit(expected))
    return ~right


def show(wrong: Array, got: Array, expected: Array, operands: Sequence[Array] = ()) -> str:
    lines = [f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong:"]
    for place in map(tuple, np.argwhere(wrong)[:_ROWS_SHOWN]):
        given = f" from {', '.join(str(x[place]) for x in operands)}" * bool(operands)
        at = ", ".join(map(str, place))
        lines.append(f"  [{at}] got {got[place]!s}, expected {expected[place]!s}{given}")
    return "\n".join(lines)


def expect(what: str, got: Array, expected: Array, tolerance: Tolerance = EXACT) -> None:
    got, expected = np.atleast_1d(got, expected)
    if got.shape != expected.shape:
        raise Failure(f"{what}: got the shape {got.shape}, expected {expected.shape}")
    if (wrong := wrong_places(got, expected, tolerance)).any():
        raise Failure(f"{what}: {show(wrong, got, expected)}")
