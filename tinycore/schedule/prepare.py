"""Takes a tensor graph as the user built it; leaves it without sorts and without idle movement."""

from __future__ import annotations

from tinycore.ir.dtype import dtypes, index
from tinycore.ir.ops import Ops
from tinycore.ir.pattern import PatternMatcher, UPat
from tinycore.ir.rewrite import graph_rewrite
from tinycore.ir.shape import expand, iota, permute, reduce, reshape, shape_of
from tinycore.ir.uop import UOp, alu, const
from tinycore.symbolic.bounds import highest

rules = PatternMatcher()

# Up to this length, comparing all pairs is faster than the passes of a radix sort.
_SHORT_ROW = 128


def prepare(sink: UOp) -> UOp:
    return graph_rewrite(sink, rules, name="prepare")


@rules.rule(UPat(Ops.RESHAPE, name="x"))
def merge_reshapes(x: UOp) -> UOp | None:
    return reshape(x.src[0].src[0], shape_of(x)) if x.src[0].op is Ops.RESHAPE else None


@rules.rule(UPat(Ops.PERMUTE, src=(UPat(Ops.PERMUTE, name="inner"),), name="x"))
def merge_permutes(x: UOp, inner: UOp) -> UOp:
    return permute(inner.src[0], [inner.arg[axis] for axis in x.arg])


def _moved_to(values: UOp, places: UOp) -> UOp:
    shape = shape_of(values)
    blank = UOp(Ops.CONTIGUOUS, values.dtype, (expand(const(0, values.dtype), shape),))
    rows = [iota(shape, axis) for axis in range(len(shape) - 1)]
    return UOp(Ops.SCATTER, values.dtype, (blank, values, *rows, places.cast(index)))


def _rank_by_comparison(keys: UOp) -> UOp:
    *rows, length = shape_of(keys)
    pairs = (*rows, length, length)
    own = expand(reshape(keys, (*rows, length, 1)), pairs)
    other = expand(reshape(keys, (*rows, 1, length)), pairs)
    earlier = iota(pairs, len(rows) + 1) < iota(pairs, len(rows))
    before = (other < own) | (alu(Ops.CMPEQ, other, own) & earlier)
    return reshape(reduce(before.cast(dtypes.int32), Ops.ADD, [len(rows) + 1]), shape_of(keys))


@rules.rule(UPat(Ops.ARGSORT, src=(UPat.var("keys"),), name="x"))
def sort_by_digits(x: UOp, keys: UOp) -> UOp:
    """A least-significant-digit radix sort: a stable counting sort for each digit in turn."""
    shape = shape_of(keys)
    order = iota(shape, len(shape) - 1).cast(x.dtype)
    length = highest(shape[-1])
    if length <= _SHORT_ROW:
        return _moved_to(order, _rank_by_comparison(keys))
    width = 11 if length >= 1 << 14 and keys.dtype.bits >= 32 else 8
    for shift in range(0, keys.dtype.bits, width):
        digits = (keys >> shift).cast(dtypes.int32) & (1 << width) - 1
        places = UOp(Ops.RANK, x.dtype, (digits,), 1 << width)
        keys, order = _moved_to(keys, places), _moved_to(order, places)
    return order
