"""Takes `index` arithmetic; leaves int32 where the bounds prove that it fits, and int64 elsewhere.

A sum is added up from its outermost term in, so that each partial sum can leave the inner loops.
"""

from __future__ import annotations

from tinycore.ir.dtype import DType, dtypes, index
from tinycore.ir.graph import rebuild, toposort
from tinycore.ir.loops import ranges_of
from tinycore.ir.ops import COMPARISONS, ELEMENTWISE, Ops
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp, const
from tinycore.symbolic.bounds import bounds


def _loop_depths(graph: UOp) -> dict[int, int]:
    """By range number; an inner range has a greater depth than those around it."""
    ends = [node for node in reversed(toposort(graph)) if node.op is Ops.END]
    return {node.src[1].arg[0]: depth for depth, node in enumerate(ends)}


def _spell_out_sums(graph: UOp) -> UOp:
    depths = _loop_depths(graph)

    def depth(atom: UOp) -> int:
        return max((depths.get(loop.arg[0], -1) for loop in ranges_of(atom)), default=-1)

    def visit(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is Ops.CMPLT and src[0].op is Ops.NEG and src[1].op is Ops.CONST:
            if src[0].dtype is index:
                return const(-src[1].arg) < src[0].src[0]  # negating data could overflow
        if node.op is not Ops.AFFINE:
            return node.with_src(src)
        coefficients, constant = node.arg
        total = None
        for atom, k in sorted(zip(src, coefficients), key=lambda term: depth(term[0])):
            term = atom if k == 1 else -atom if k == -1 else atom * k
            total = term if total is None else total + term
        assert total is not None
        return total + constant if constant else total

    return rebuild(graph, visit)


def _as(x: UOp, dtype: DType) -> UOp:
    return const(x.arg, dtype.vec(x.dtype.lanes)) if x.op is Ops.CONST else x.cast(dtype)


def choose_index_widths(graph: UOp, target: Target) -> UOp:
    def width(node: UOp) -> DType:
        involved = [x for x in (node, *node.src) if x.dtype.scalar is index]
        if target.index_bits == 64 and all(x.dtype.lanes == 1 for x in involved):
            return dtypes.int64
        fits = all(bounds(x)[0] >= -(2**31) and bounds(x)[1] < 2**31 for x in involved)
        return dtypes.int32 if fits else dtypes.int64

    def visit(node: UOp, src: tuple[UOp, ...]) -> UOp:
        is_index = node.dtype.scalar is index
        if not is_index and (node.op not in COMPARISONS or node.src[0].dtype.scalar is not index):
            return src[0].cast(node.dtype) if node.op is Ops.CAST else node.with_src(src)
        dtype = width(node)
        if node.op is Ops.CAST:
            return src[0].cast(dtype)
        if node.op in ELEMENTWISE or node.op in (Ops.RANGE, Ops.RAMP, Ops.BROADCAST, Ops.SHUFFLE):
            src = tuple(
                _as(new, dtype) if old.dtype.scalar is index else new
                for old, new in zip(node.src, src)
            )
        if node.op is Ops.CONST:
            return const(node.arg, dtype.vec(node.dtype.lanes))
        return UOp(node.op, dtype.vec(node.dtype.lanes) if is_index else node.dtype, src, node.arg)

    return rebuild(_spell_out_sums(graph), visit)
