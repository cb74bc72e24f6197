"""The schedule of every nest but a tiled contraction: which loop, if any, runs along the lanes."""

from __future__ import annotations

from tinycore.backend import (
    TRANSCENDENTAL,
    LoopNest,
    Ops,
    RangeKind,
    UOp,
    extent,
    kind_of,
    own_nodes,
    ranges_of,
    size_of,
    stride_of,
)
from tinygrad_qcom.dsp.compiler.registers import LANES, register_count
from tinygrad_qcom.dsp.compiler.renderer import is_in_hvx

_FREE = {Ops.CONST, Ops.PARAM, Ops.SCRATCH, Ops.AFTER, Ops.RANGE, Ops.END, Ops.GROUP, Ops.AFFINE}
_ACCESSES = (Ops.LOAD, Ops.STORE)
# Rough costs, in scalar instructions: of an op on a register, and of a lane taken on its own.
_REGISTER_COST, _LANE_COST, _HORIZONTAL_COST = 3, 5, 40
_SMALL_FOLD = 12  # terms that are written out in full
_SUM_BLOCK = 256  # floats that one accumulator takes, so that rounding errors stay small
_SHORT_BODY = 48  # nodes up to which a body is repeated over several registers


def _trips(node: UOp) -> int:
    return extent([*ranges_of(node), *(node.src[1:] if node.op is Ops.FOLD else ())])


def _moves_with(node: UOp, axis: UOp) -> bool:
    return axis in ranges_of(node) or (node.op is Ops.FOLD and axis in node.src[1:])


def takes_lanes_apart(node: UOp, axis: UOp) -> bool:
    """Whether `node`, with `axis` along the lanes, would be done one lane at a time."""
    if not _moves_with(node, axis):
        return False
    if node.op in _ACCESSES:
        strides = (1,) if node.op is Ops.STORE else (-1, 0, 1, 2)
        is_long = node.src[0].dtype.itemsize == 8  # which is two gathers of words
        return is_long or stride_of(node.src[1], axis) not in strides
    return node.op not in _FREE and not is_in_hvx(node)


def _cost(nodes: list[UOp], axis: UOp | None) -> float:
    total = 0.0
    for node in nodes:
        cost = 20.0 if node.op in TRANSCENDENTAL else 1.0
        if axis is not None and takes_lanes_apart(node, axis):
            cost *= _LANE_COST
        elif axis is not None and _moves_with(node, axis):
            cost *= _REGISTER_COST * register_count(extent([axis])) / extent([axis])
        total += cost * _trips(node)
        if node.op is Ops.FOLD and axis in node.src[1:]:
            total += _HORIZONTAL_COST * extent(list(ranges_of(node)))
    return total


def _lanes(axis: UOp, nodes: list[UOp]) -> int:
    """Enough for a whole register of the narrowest type in memory, if few are then idle."""
    size = extent([axis])
    moving = [x for x in nodes if x.op in _ACCESSES and axis in ranges_of(x)]
    narrowest = min((x.src[0].dtype.itemsize for x in moving), default=4)
    light = len(nodes) <= _SHORT_BODY and not any(takes_lanes_apart(x, axis) for x in nodes)
    count = max(4 // narrowest, 1) if light else 1
    while count > 1 and -register_count(size) % count * 8 > register_count(size):
        count //= 2
    return min(count * LANES, 1 << (size - 1).bit_length())


def tidy_fold(
    nest: LoopNest, total: UOp, skipped: UOp | None = None, most: int = _SMALL_FOLD
) -> None:
    """Write out the short inner loops of a fold, and block a long sum of floats."""
    written_out = 1
    for loop in (x for x in reversed(total.src[1:]) if x is not skipped):
        written_out *= extent([loop])
        if isinstance(size_of(loop), int) and written_out <= most:
            if not nest.bounds_another(loop):
                nest.unroll(loop, extent([loop]))
        elif total.arg is Ops.ADD and total.dtype.kind == "f":
            while loop.op is Ops.RANGE and extent([loop]) > 2 * _SUM_BLOCK:
                loop, _ = nest.split(loop, _SUM_BLOCK)


def schedule_loops(nest: LoopNest, root: UOp) -> None:
    nodes = [node for node in own_nodes(root) if node.op not in _FREE]
    outputs = list(root.src[1:]) if root.op is Ops.END else []
    folds = [node for node in nodes if node.op is Ops.FOLD]
    loops = [*outputs, *(loop for total in folds for loop in total.src[1:])]
    if any(kind_of(loop) is not RangeKind.LOOP for loop in loops):
        return
    axes = [loop for loop in reversed(loops) if not nest.bounds_another(loop)]
    axis = min([None, *axes], key=lambda axis: _cost(nodes, axis))
    for total in folds:
        tidy_fold(nest, total, axis)
    if axis is None:
        return
    if axis in outputs and all(len(ranges_of(loop)) == 1 for loop in outputs):
        # Outermost, what is gathered for it alone, such as a depthwise filter, is gathered once.
        others = [loop for loop in outputs if loop is not axis]
        gathers = [x for x in nodes if x.op is Ops.LOAD and takes_lanes_apart(x, axis)]
        hoists = any(ranges_of(x).isdisjoint(others) for x in gathers)
        nest.reorder([axis, *others] if hoists else [*others, axis])
    nest.peel(nest.vectorize(axis, _lanes(axis, nodes))[0])
