"""The arithmetic of 64-bit integers, in pairs of uint32."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp, alu, const

# A float quotient is short by less than this many bits' share, and never too large, even if
# conversions truncate and division is off by 2.5 ULP.
_BITS_PER_STEP = 18


def signed(word: UOp) -> UOp:
    return _reread(word, dtypes.int32)


def unsigned(word: UOp) -> UOp:
    return _reread(word, dtypes.uint32)


def _reread(word: UOp, dtype: DType) -> UOp:
    if word.op is Ops.CONST:
        return const(word.arg, dtype.vec(word.dtype.lanes))
    return (word.src[0] if word.op is Ops.BITCAST else word).bitcast(dtype)


def high_product(a: UOp, b: UOp) -> UOp:
    """The upper word of the product of two unsigned words, of any width."""
    half = a.dtype.bits // 2
    mask = (1 << half) - 1
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    first = a_high * b_low + (a_low * b_low >> half)
    second = a_low * b_high + (first & mask)
    return a_high * b_high + (first >> half) + (second >> half)


class Words(NamedTuple):
    """An integer modulo 2**64. Methods read it as unsigned unless they are told otherwise."""

    low: UOp
    high: UOp

    @staticmethod
    def of(number: int, lanes: int) -> Words:
        word = dtypes.uint32.vec(lanes)
        return Words(const(number, word), const(number >> 32, word))

    @staticmethod
    def extend(word: UOp, is_signed: bool) -> Words:
        low = unsigned(word)
        return Words(low, unsigned(signed(word) >> 31) if is_signed else const(0, low.dtype))

    def like(self, number: int) -> Words:
        return Words.of(number, self.low.dtype.lanes)

    def each(self, function: Callable[..., UOp], *others: Words) -> Words:
        return Words(*map(function, self, *others))

    def unless(self, condition: UOp, other: Words) -> Words:
        return other.each(condition.where, self)

    def plus(self, other: Words) -> Words:
        low = self.low + other.low
        return Words(low, self.high + other.high + (low < self.low).cast(dtypes.uint32))

    def minus(self, other: Words) -> Words:
        borrow = (self.low < other.low).cast(dtypes.uint32)
        return Words(self.low - other.low, self.high - other.high - borrow)

    def times(self, other: Words) -> Words:
        crossed = self.low * other.high + self.high * other.low
        return Words(self.low * other.low, high_product(self.low, other.low) + crossed)

    def is_negative(self) -> UOp:
        return signed(self.high) < 0

    def negated_if(self, condition: UOp) -> Words:
        return self.unless(condition, self.like(0).minus(self))

    def equals(self, other: Words) -> UOp:
        return alu(Ops.CMPEQ, self.low, other.low) & alu(Ops.CMPEQ, self.high, other.high)

    def is_below(self, other: Words, is_signed: bool = False) -> UOp:
        above = signed(self.high) < signed(other.high) if is_signed else self.high < other.high
        return alu(Ops.CMPEQ, self.high, other.high).where(self.low < other.low, above)

    def shifted_left(self, amount: UOp) -> Words:
        """`amount` is a uint32 below 64, as it is in `shifted_right`."""
        by, back = _shift_amounts(amount)
        near = Words(self.low << by, self.high << by | self.low >> 1 >> back)
        return near._or_far(amount, Words(const(0, by.dtype), near.low))

    def shifted_right(self, amount: UOp, is_signed: bool) -> Words:
        by, back = _shift_amounts(amount)
        high = unsigned(signed(self.high) >> signed(by)) if is_signed else self.high >> by
        near = Words(self.low >> by | self.high << 1 << back, high)
        return near._or_far(amount, Words(high, Words.extend(self.high, is_signed).high))

    def _or_far(self, amount: UOp, far: Words) -> Words:
        if amount.op is Ops.CONST:
            return far if amount.arg >= 32 else self
        return self.unless(amount >= 32, far)

    def divided_by(self, divisor: Words, largest_quotient: int) -> tuple[Words, Words]:
        """The quotient and the remainder. Each step takes off a float estimate of what is left."""

        def estimate(x: Words) -> UOp:
            return x.high.cast(dtypes.float32) * 2.0**32 + x.low.cast(dtypes.float32)

        inverse = (1 - 2.0 ** -(_BITS_PER_STEP + 1)) / estimate(divisor)
        quotient, rest = self.like(0), self
        for _ in range(largest_quotient.bit_length() // _BITS_PER_STEP + 1):
            part = _truncated(estimate(rest) * inverse)
            quotient, rest = quotient.plus(part), rest.minus(part.times(divisor))
        is_done = rest.is_below(divisor)
        return (
            quotient.plus(self.like(1)).unless(is_done, quotient),
            rest.minus(divisor).unless(is_done, rest),
        )

    def to_float(self, dtype: DType) -> UOp:
        """A float32 or float64. Two parts that convert exactly are added, so it rounds once."""
        low, high = self
        if dtype.bits == 64:
            return high.cast(dtype) * 2.0**32 + low.cast(dtype)
        # From 2**48 on, the last 16 bits can only break a tie.
        is_huge = high >= 1 << 16
        sticky = alu(Ops.CMPNE, low & 0xFFFF, 0).cast(dtypes.uint32)
        upper = is_huge.where(high >> 8, high << 8 | low >> 24)
        lower = is_huge.where(high << 16 | low >> 16 | sticky, low) & 0xFFFFFF
        total = signed(upper).cast(dtype) * 2.0**24 + signed(lower).cast(dtype)
        return is_huge.where(total * 2.0**16, total)

    @staticmethod
    def from_float(x: UOp, dtype: DType) -> Words:
        """What CAST means, from float32 or float64 to the 64-bit `dtype`."""
        magnitude = _truncated(alu(Ops.ABS, x))
        value = magnitude.negated_if(x < 0) if dtype.kind == "i" else magnitude
        value = value.unless(x >= float(dtype.max + 1), value.like(int(dtype.max)))
        return value.unless(x <= float(dtype.min), value.like(int(dtype.min)))


def _shift_amounts(amount: UOp) -> tuple[UOp, UOp]:
    """The shift within a word, and 31 less that."""
    if amount.op is Ops.CONST:
        return const(amount.arg & 31, amount.dtype), const(~amount.arg & 31, amount.dtype)
    return amount & 31, ~amount & 31


def _truncated(x: UOp) -> Words:
    """The whole part of a float from 0 to below 2**64. NaN gives 0."""

    def word(whole: UOp) -> UOp:
        return unsigned((whole < 2.0**31).where(whole, whole - 2.0**32).cast(dtypes.int32))

    high = alu(Ops.TRUNC, x * 2.0**-32)
    return Words(word(alu(Ops.TRUNC, x - high * 2.0**32)), word(high))
