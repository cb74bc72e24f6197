"""Takes a tensor graph as the user built it; leaves no sorts, long scans or idle movement."""

from __future__ import annotations

from tinycore.ir.dtype import dtypes
from tinycore.ir.ops import Ops
from tinycore.ir.pattern import PatternMatcher, UPat
from tinycore.ir.rewrite import graph_rewrite
from tinycore.ir.shape import iota, permute, reshape, shape_of
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp
from tinycore.schedule import parallel
from tinycore.schedule.sorting import SHORT_ROW, in_blocks, moved_to, rank_by_comparison
from tinycore.symbolic.bounds import highest

rules = PatternMatcher()


def prepare(sink: UOp, target: Target) -> UOp:
    return graph_rewrite(sink, _for_workgroups if target.shared_bytes else rules, name="prepare")


@rules.rule(UPat(Ops.RESHAPE, name="x"))
def merge_reshapes(x: UOp) -> UOp | None:
    return reshape(x.src[0].src[0], shape_of(x)) if x.src[0].op is Ops.RESHAPE else None


@rules.rule(UPat(Ops.PERMUTE, src=(UPat(Ops.PERMUTE, name="inner"),), name="x"))
def merge_permutes(x: UOp, inner: UOp) -> UOp:
    return permute(inner.src[0], [inner.arg[axis] for axis in x.arg])


@rules.rule(UPat(Ops.SCAN, name="x"))
def sum_in_blocks(x: UOp) -> UOp | None:
    return in_blocks(x) if x.arg[0] is Ops.ADD and x.dtype.kind == "f" else None


@rules.rule(UPat(Ops.ARGSORT, src=(UPat.var("keys"),), name="x"))
def sort_by_digits(x: UOp, keys: UOp) -> UOp:
    """A least-significant-digit radix sort: a stable counting sort for each digit in turn."""
    shape = shape_of(keys)
    order = iota(shape, len(shape) - 1).cast(x.dtype)
    length = highest(shape[-1])
    if length <= SHORT_ROW:
        return moved_to(order, rank_by_comparison(keys))
    width = 11 if length >= 1 << 14 and keys.dtype.bits >= 32 else 8
    for shift in range(0, keys.dtype.bits, width):
        digits = (keys >> shift).cast(dtypes.int32) & (1 << width) - 1
        places = UOp(Ops.RANK, x.dtype, (digits,), 1 << width)
        keys, order = moved_to(keys, places), moved_to(order, places)
    return order


_for_workgroups = parallel.rules + rules
