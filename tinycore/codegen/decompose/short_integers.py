"""Does the arithmetic of 8 and 16-bit integers in int32, for a target that has none of its own.

Such a type stays on the nodes that only move it, and is cast to and from int32 and nothing else.
"""

from __future__ import annotations

from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.graph import rebuild
from tinycore.ir.ops import ELEMENTWISE, Ops
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp, const
from tinycore.symbolic.bounds import bounds

_COMPUTING = ELEMENTWISE | {Ops.HORIZONTAL, Ops.RAMP}


def is_too_short(dtype: DType, target: Target) -> bool:
    return dtype.kind in "iu" and dtype.bits < 32 and dtype.scalar not in target.dtypes


def _widened(x: UOp) -> UOp:
    if x.op is Ops.CONST:
        return const(x.arg, dtypes.int32.vec(x.dtype.lanes))
    if x.op is Ops.CAST:
        low, high = bounds(x.src[0])
        if x.dtype.min <= low and high <= x.dtype.max:
            return x.src[0].cast(dtypes.int32)
    return x.cast(dtypes.int32)


def lower_short_integers(graph: UOp, target: Target) -> UOp:
    def build(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op not in _COMPUTING:
            return node.with_src(src)
        kinds = {x.dtype.kind for x in (node, *src)}
        if node.op is Ops.BITCAST and "f" in kinds:
            return node.with_src(src)
        wraps = is_too_short(node.dtype, target)
        wide = dtypes.int32.vec(node.dtype.lanes) if wraps else node.dtype
        operands = tuple([_widened(x) if is_too_short(x.dtype, target) else x for x in src])
        if node.op is Ops.CAST or (node.op is Ops.BITCAST and node.dtype.bits < 32):
            return operands[0].cast(wide).cast(node.dtype)
        return UOp(node.op, wide, operands, node.arg).cast(node.dtype)

    return rebuild(graph, build)
