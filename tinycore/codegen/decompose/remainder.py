"""FMOD, exactly: long division of the significands, half a word of quotient at a time."""

from __future__ import annotations

import math

from tinycore.codegen.decompose.floats import (
    absolute,
    bias,
    mantissa_bits,
    normalized_bits,
    power_of_two,
    round_product,
    scale,
    times_sign,
)
from tinycore.codegen.decompose.repeat import repeat
from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp, alu, const


def _unpack(x: UOp) -> tuple[UOp, UOp]:
    """The biased exponent and the whole significand."""
    bits, width = normalized_bits(x), mantissa_bits(x)
    return bits >> width, bits & (1 << width) - 1 | 1 << width


def fmod(x: UOp, y: UOp, number: int) -> UOp:
    size, modulus = absolute(x), absolute(y)
    is_defined = (size < math.inf) & (modulus > 0)
    (high, dividend), (low, divisor) = _unpack(size), _unpack(modulus)
    gap = (is_defined & (modulus <= size)).where(high - low, 0)
    stride = x.dtype.bits // 2
    zero = round_product(const(0, x.dtype), 1)[1]

    def step(rest: UOp, remaining: UOp) -> tuple[UOp, UOp]:
        # A float quotient is off by less than 1, so the true difference is below the divisor in
        # size, and the wrapped products give it.
        shift = alu(Ops.MIN, remaining, stride) & 2 * stride - 1
        estimate = rest.cast(x.dtype) * power_of_two(shift + bias(x), x) / divisor.cast(x.dtype)
        quotient = round_product(estimate, 1)[1] - zero
        return (rest << shift) - quotient * divisor, remaining - shift

    rest = repeat(gap // stride + 1, (dividend, gap), step, number)[0]
    rest = (rest < 0).where(rest + divisor, rest)
    result = scale(rest.cast(x.dtype), low + (bias(x) - mantissa_bits(x)))
    return is_defined.where((size < modulus).where(x, times_sign(result, x)), math.nan)
