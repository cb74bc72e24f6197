"""Takes a tensor graph as the user built it; leaves no sorts, long scans or idle movement."""

from __future__ import annotations

from tinycore.ir.dtype import dtypes, index
from tinycore.ir.ops import Ops
from tinycore.ir.pattern import PatternMatcher, UPat
from tinycore.ir.rewrite import graph_rewrite
from tinycore.ir.shape import expand, iota, pad, permute, reduce, reshape, shape_of, shrink
from tinycore.ir.uop import Size, UOp, alu, const
from tinycore.symbolic.bounds import highest

rules = PatternMatcher()

# Up to this length, comparing all pairs is faster than the passes of a radix sort.
_SHORT_ROW = 128
# Rounding errors grow with the number of terms that are added one after another.
_LONGEST_SUM = 4096


def prepare(sink: UOp) -> UOp:
    return graph_rewrite(sink, rules, name="prepare")


@rules.rule(UPat(Ops.RESHAPE, name="x"))
def merge_reshapes(x: UOp) -> UOp | None:
    return reshape(x.src[0].src[0], shape_of(x)) if x.src[0].op is Ops.RESHAPE else None


@rules.rule(UPat(Ops.PERMUTE, src=(UPat(Ops.PERMUTE, name="inner"),), name="x"))
def merge_permutes(x: UOp, inner: UOp) -> UOp:
    return permute(inner.src[0], [inner.arg[axis] for axis in x.arg])


@rules.rule(UPat(Ops.SCAN, src=(UPat.var("terms"),), name="x"))
def sum_in_blocks(x: UOp, terms: UOp) -> UOp | None:
    """A long running sum of floats: one in each block, plus that of the earlier blocks' totals."""
    (op, axis), shape = x.arg, shape_of(x)
    if op is not Ops.ADD or x.dtype.kind != "f" or highest(shape[axis]) <= _LONGEST_SUM:
        return None

    def with_axis(*sizes: Size) -> tuple[Size, ...]:
        return (*shape[:axis], *sizes, *shape[axis + 1 :])

    def spans(*own: tuple[Size, Size]) -> list[tuple[Size, Size]]:
        whole: list[tuple[Size, Size]] = [(0, size) for size in shape]
        return [*whole[:axis], *own, *whole[axis + 1 :]]

    block = min(1 << (highest(shape[axis]).bit_length() + 1) // 2, _LONGEST_SUM)
    count = -(-highest(shape[axis]) // block)
    blocks = reshape(pad(terms, spans((0, count * block))), with_axis(count, block))
    inner = UOp(Ops.SCAN, x.dtype, (blocks,), (op, axis + 1))
    totals = pad(shrink(inner, spans((0, count - 1), (block - 1, 1))), spans((1, count), (0, 1)))
    earlier = expand(UOp(Ops.SCAN, x.dtype, (totals,), x.arg), shape_of(inner))
    return shrink(reshape(inner + earlier, with_axis(count * block)), spans((0, shape[axis])))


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
