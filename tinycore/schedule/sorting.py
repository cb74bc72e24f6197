"""Pieces of sorts and scans, as tensor graphs, for `prepare.py` and `parallel.py`."""

from __future__ import annotations

from tinycore.ir.dtype import dtypes, index
from tinycore.ir.ops import Ops
from tinycore.ir.semantics import identity
from tinycore.ir.shape import expand, iota, pad, reduce, reshape, shape_of, shrink
from tinycore.ir.uop import Size, UOp, alu, const
from tinycore.symbolic.bounds import highest

DISTINCT = Ops.STORE
"""The arg of a SCATTER that sets, and in which no two writes meet."""
SHORT_ROW = 128
"""Up to this length, comparing all pairs is faster on one thread than a radix sort."""
# Rounding errors grow with the number of terms that are added one after another.
_LONGEST_SCAN = 4096


def in_blocks(scan: UOp) -> UOp | None:
    """A long scan as one in each block, joined with that of the earlier blocks' totals."""
    (op, axis), shape, (terms,) = scan.arg, shape_of(scan), scan.src
    if highest(shape[axis]) <= _LONGEST_SCAN:
        return None

    def with_axis(*sizes: Size) -> tuple[Size, ...]:
        return (*shape[:axis], *sizes, *shape[axis + 1 :])

    def spans(*own: tuple[Size, Size]) -> list[tuple[Size, Size]]:
        whole: list[tuple[Size, Size]] = [(0, size) for size in shape]
        return [*whole[:axis], *own, *whole[axis + 1 :]]

    block = min(1 << (highest(shape[axis]).bit_length() + 1) // 2, _LONGEST_SCAN)
    count = -(-highest(shape[axis]) // block)
    blocks = reshape(pad(terms, spans((0, count * block))), with_axis(count, block))
    inner = UOp(Ops.SCAN, scan.dtype, (blocks,), (op, axis + 1))
    totals = pad(shrink(inner, spans((0, count - 1), (block - 1, 1))), spans((1, count), (0, 1)))
    if op is not Ops.ADD:
        totals = (iota(shape_of(totals), axis) > 0).where(totals, identity(op, scan.dtype))
    earlier = expand(UOp(Ops.SCAN, scan.dtype, (totals,), scan.arg), shape_of(inner))
    joined = reshape(alu(op, inner, earlier), with_axis(count * block))
    return shrink(joined, spans((0, shape[axis])))


def moved_to(values: UOp, places: UOp, how: Ops | None = None) -> UOp:
    shape = shape_of(values)
    blank = UOp(Ops.CONTIGUOUS, values.dtype, (expand(const(0, values.dtype), shape),))
    rows = [iota(shape, axis) for axis in range(len(shape) - 1)]
    return UOp(Ops.SCATTER, values.dtype, (blank, values, *rows, places.cast(index)), how)


def rank_by_comparison(keys: UOp) -> UOp:
    *rows, length = shape_of(keys)
    pairs = (*rows, length, length)
    own = expand(reshape(keys, (*rows, length, 1)), pairs)
    other = expand(reshape(keys, (*rows, 1, length)), pairs)
    earlier = iota(pairs, len(rows) + 1) < iota(pairs, len(rows))
    before = (other < own) | (alu(Ops.CMPEQ, other, own) & earlier)
    return reshape(reduce(before.cast(dtypes.int32), Ops.ADD, [len(rows) + 1]), shape_of(keys))
