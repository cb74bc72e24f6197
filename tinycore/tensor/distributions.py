"""Numbers of several distributions, from the bits of the counter-based generator Threefry."""

from __future__ import annotations

import math
from typing import NamedTuple

from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.ops import Ops
from tinycore.ir.shape import Shape, iota, reshape
from tinycore.ir.uop import UOp, alu, const
from tinycore.symbolic.sizes import capacity, product
from tinycore.tensor.formulas import threefry

Words = tuple[UOp, UOp]
"""The low and the high half of 64 bits, as uint32."""


def split(x: UOp) -> Words:
    return x.cast(dtypes.uint32), (x >> 32).cast(dtypes.uint32)


def joined(words: Words) -> UOp:
    return words[0].cast(dtypes.uint64) | (words[1].cast(dtypes.uint64) << 32)


def _top(word: UOp, bits: int, dtype: DType) -> UOp:
    # By way of a signed type, which more hardware converts directly.
    return (word >> 32 - bits).cast(dtypes.int32).cast(dtype)


class Draw(NamedTuple):
    """Random bits for each element of a shape: its row-major number, encrypted with the key."""

    key: UOp
    shape: Shape

    def words(self, second: bool = False) -> Words:
        number = reshape(iota((product(self.shape),), 0), self.shape)
        if capacity(self.shape) > 1 << 32:
            low, high = split(number.cast(dtypes.uint64))
        else:
            low, high = number.cast(dtypes.uint32), const(0, dtypes.uint32)
        return threefry((low, high | 1 << 31 if second else high), split(self.key))

    def fraction(self, dtype: DType, second: bool = False) -> UOp:
        """Uniform from 0 to below 1, in steps that `dtype` holds exactly; float32 or wider."""
        bits, words = dtypes.finfo(dtype)[1] + 1, self.words(second)
        if dtype is dtypes.float64:
            return (joined(words) >> 64 - bits).cast(dtypes.int64).cast(dtype) * 2.0**-bits
        return _top(words[0], bits, dtypes.float32) * 2.0**-bits

    def below(self, limit: int) -> UOp:
        """uint64s under `limit`. The chances differ by a share of at most `limit / 2**64`."""
        bits = joined(self.words())
        return bits if limit == 1 << 64 else bits % limit

    def exponential(self) -> UOp:
        """float32s of mean 1 that are finite and above 0."""
        fraction = (_top(self.words()[0], 31, dtypes.float32) + 0.5) * 2.0**-31
        return -alu(Ops.LOG1P, -alu(Ops.MIN, fraction, 1 - 2.0**-24))

    def normal(self, dtype: DType) -> UOp:
        """Of mean 0 and variance 1, by Box and Muller's transform; float32 or wider."""
        if dtype is dtypes.float64:
            height, turn = 1 - self.fraction(dtype), self.fraction(dtype, second=True)
        else:
            low, high = self.words()
            height = (_top(low, 31, dtypes.float32) + 0.5) * 2.0**-31
            turn = _top(high, 24, dtypes.float32) * 2.0**-24
        return alu(Ops.SQRT, alu(Ops.LOG, height) * -2) * alu(Ops.COS, turn * math.tau)
