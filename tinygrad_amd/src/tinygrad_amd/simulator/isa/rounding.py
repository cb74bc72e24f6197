"""Float arithmetic that NumPy lacks: a multiply-add rounded once, and the steps of a division."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from tinygrad_amd.simulator.isa.memory import Array

# By the bytes of a float: the exponent by which a division is scaled, and the gap that needs it.
_DIVISION_SCALES = {4: (64, 96), 8: (128, 768)}


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """An inexact sum gets an odd last bit, so that rounding it again does no harm."""
    total, error = _two_sum(a, b)
    moves = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """Dekker's, for factors near 1."""
    a_high, b_high = (x * 134217729.0 - (x * 134217729.0 - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _fused_doubles(a: Array, b: Array, c: Array, scale: Array | int) -> Array:
    """The method of Boldo and Melquiond, on operands brought near 1."""
    (a_part, a_power), (b_part, b_power), (c_part, c_power) = map(np.frexp, (a, b, c))
    power = a_power + b_power
    gap = np.where(c == 0, 0, c_power - power)
    product, product_error = _two_product(a_part, b_part)
    total, error = _two_sum(np.ldexp(c_part, gap.clip(-200, 200)), product)
    near_one = total + _sum_to_odd(error, product_error)
    ordinary = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    usual = ordinary & np.isfinite(c) & (gap < 200)
    other = np.ldexp(np.where(ordinary, c, a * b + c), scale)
    result = np.where(usual, np.ldexp(near_one, power + scale), other)
    # A subnormal result would be rounded twice.
    subnormal = usual & (np.abs(result) < np.finfo(np.float64).tiny) & (result != 0)
    if subnormal.any():
        columns = (np.broadcast_to(x, result.shape)[subnormal].tolist() for x in (a, b, c, scale))
        result[subnormal] = [
            float((Fraction(x) * Fraction(y) + Fraction(z)) * Fraction(2) ** n)
            for x, y, z, n in zip(*columns)
        ]
    return result


def fused(a: Array, b: Array, c: Array) -> Array:
    if a.itemsize == 8:
        return _fused_doubles(a, b, c, 0)
    product = a.astype(np.float64) * b
    total = product + c
    result = total.astype(a.dtype)
    # The second rounding can err only where the first left no more than a tie's bits.
    doubtful = total.view(np.uint64).astype(np.uint32) << 4 == 0
    if (doubtful & (result != total)).any():
        return _sum_to_odd(product, c.astype(np.float64)).astype(a.dtype)
    return result


def _exponent(x: Array) -> Array:
    fraction_bits = np.finfo(x.dtype).nmant
    return (np.abs(x).view(f"u{x.itemsize}") >> fraction_bits).astype(np.int32)


def scale_for_division(x: Array, divisor: Array, dividend: Array) -> tuple[Array, Array]:
    """Moves `x`, which is one of the others, away from the ends of the exponent's range.

    The second result is true where only one of the two moves, so that the quotient must move back.
    """
    (step, wide_gap), limits = _DIVISION_SCALES[x.itemsize], np.finfo(x.dtype)
    gap = _exponent(dividend) - _exponent(divisor)
    huge_quotient = gap >= wide_gap
    tiny_divisor = np.abs(divisor) < limits.tiny
    tiny_reciprocal = np.abs(divisor) > 1 / limits.tiny
    tiny_quotient = np.abs(dividend / divisor) < limits.tiny
    cases = [
        (huge_quotient, step * (x == divisor), True),
        (tiny_divisor, step, False),
        (tiny_reciprocal & tiny_quotient, -step * (x == divisor), True),
        (tiny_reciprocal, -step, False),
        (tiny_quotient, step * (x == dividend), True),
        (_exponent(dividend) <= limits.nmant + (x.itemsize == 8), step, False),
    ]
    conditions, powers, flags = zip(*cases)
    has_zero = (divisor == 0) | (dividend == 0)
    scaled = np.ldexp(x, np.select(conditions, powers).astype(np.int32))
    return np.where(has_zero, np.nan, scaled), np.select(conditions, flags, False) & ~has_zero


def fused_and_scaled_back(a: Array, b: Array, c: Array, scaled: Array) -> Array:
    step = _DIVISION_SCALES[a.itemsize][0]
    power = np.where(scaled, np.where(np.abs(c) >= 2, step, -step), 0)
    if a.itemsize == 8:
        return _fused_doubles(a, b, c, power)
    return np.ldexp(_sum_to_odd(a.astype(np.float64) * b, c.astype(np.float64)), power)


def finish_division(quotient: Array, divisor: Array, dividend: Array) -> Array:
    """Gives the special cases their results, and the quotient its sign."""
    limits, plain = np.finfo(quotient.dtype), dividend / divisor
    special = ~np.isfinite(divisor) | ~np.isfinite(dividend) | (divisor == 0) | (dividend == 0)
    size = np.where(np.isnan(quotient), np.inf, quotient)
    if quotient.itemsize > 2:
        underflows = _exponent(dividend) - _exponent(divisor) < limits.minexp - limits.nmant - 1
        size = np.where(underflows, 0, size)
    return np.where(special, plain, np.copysign(size, plain))
