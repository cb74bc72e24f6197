"""Building blocks for functions of float32 and float64: bits, rounding, scaling, polynomials."""

from __future__ import annotations

from collections.abc import Sequence

from tinycore.ir.dtype import integer_type
from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp, alu, const


def mantissa_bits(x: UOp) -> int:
    assert x.dtype.format is not None
    return x.dtype.format.mantissa_bits


def bias(x: UOp) -> int:
    assert x.dtype.format is not None
    return x.dtype.format.bias


def bits_of(x: UOp) -> UOp:
    return x.bitcast(integer_type(x.dtype.bits, signed=True))


def muladd(a: UOp | float, b: UOp | float, c: UOp | float) -> UOp:
    """`a * b + c`. It may be rounded once or twice, and every use has to be right both ways."""
    return alu(Ops.MULADD, a, b, c)


def polynomial(x: UOp, coefficients: Sequence[float]) -> UOp:
    """Horner's rule, with the constant term given first."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = muladd(total, x, coefficient)
    return total


def absolute(x: UOp) -> UOp:
    return alu(Ops.ABS, x)


def equal(a: UOp, b: UOp | float) -> UOp:
    return alu(Ops.CMPEQ, a, b)


def at_most(x: UOp, limit: float) -> UOp:
    """A NaN passes through, as it does in `clamp`."""
    return (x > limit).where(limit, x)


def clamp(x: UOp, low: float, high: float) -> UOp:
    return at_most((x < low).where(low, x), high)


def sign_bit(x: UOp) -> UOp:
    return bits_of(x) & 1 << x.dtype.bits - 1


def times_sign(value: UOp, x: UOp) -> UOp:
    """`value`, negated where the sign bit of `x` is set."""
    return (bits_of(value) ^ sign_bit(x)).bitcast(value.dtype)


def round_product(x: UOp, factor: float, offset: int = 0) -> tuple[UOp, UOp]:
    """The whole number n nearest to `x * factor`, and an integer whose low bits are `n + offset`.

    In a sum with 1.5 * 2**mantissa_bits the last place is 1, so the addition does the rounding.
    """
    anchor = 1.5 * 2.0 ** mantissa_bits(x) + offset
    total = x + anchor if factor == 1 else muladd(x, factor, anchor)
    return total - anchor, bits_of(total)


def power_of_two(biased: UOp, like: UOp) -> UOp:
    """The float whose exponent field is the low bits of `biased`."""
    return (biased << mantissa_bits(like)).bitcast(like.dtype)


def scale(x: UOp, twice_biased: UOp) -> UOp:
    """`x * 2**n`, given `n + 2 * bias`. In two steps it reaches subnormals and infinity."""
    half = twice_biased.bitcast(integer_type(x.dtype.bits, signed=False)) >> 1
    rest = twice_biased.bitcast(half.dtype) - half
    return x * power_of_two(half, x) * power_of_two(rest, x)


def normalized_bits(x: UOp, minus: int = 0) -> UOp:
    """The bits of a positive `x`, less `minus`, as if its exponent field could be negative."""
    width = mantissa_bits(x)
    raised = bits_of(x * 2.0**width) - (minus + (width << width))
    return (x < 2.0 ** (1 - bias(x))).where(raised, bits_of(x) - minus)
