"""Numbers held as the sum of two floats, for nearly twice the precision (Dekker, 1971).

Nothing here relies on a fused multiply-add.
"""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from tinycore.codegen.decompose.constants import pieces
from tinycore.codegen.decompose.floats import bits_of, mantissa_bits, muladd
from tinycore.ir.uop import UOp, const


@dataclass(frozen=True)
class Pair:
    high: UOp
    low: UOp

    def times(self, other: Pair | UOp) -> Pair:
        factor = other.high if isinstance(other, Pair) else other
        product = exact_product(self.high, factor)
        low = muladd(self.low, factor, product.low)
        if isinstance(other, Pair):
            low = muladd(self.high, other.low, low)
        return Pair(product.high, low)

    def plus_smaller(self, other: Pair | UOp) -> Pair:
        """The sum, where `self` is 0 or has at least the exponent of `other`."""
        total = ordered_sum(self.high, other.high if isinstance(other, Pair) else other)
        low = self.low + other.low if isinstance(other, Pair) else self.low
        return ordered_sum(total.high, total.low + low)


def constant_pair(value: Fraction, like: UOp) -> Pair:
    precision = mantissa_bits(like) + 1
    return Pair(*(const(piece, like.dtype) for piece in pieces(value, precision, precision)))


def ordered_sum(larger: UOp, smaller: UOp) -> Pair:
    total = larger + smaller
    return Pair(total, smaller - (total - larger))


def _halves(x: UOp) -> tuple[UOp, UOp]:
    high = (bits_of(x) & -1 << mantissa_bits(x) // 2 + 1).bitcast(x.dtype)
    return high, x - high


def exact_product(a: UOp, b: UOp) -> Pair:
    product = a * b
    error = -product
    for left in _halves(a):
        for right in _halves(b):
            error = muladd(left, right, error)
    return Pair(product, error)
