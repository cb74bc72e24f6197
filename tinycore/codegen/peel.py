"""Takes a scheduled kernel; leaves one range to each END and FOLD, with the chosen loops peeled.

Peeling cuts a loop into a head, a middle and a tail, such that every comparison that is linear in
the loop's index holds throughout the middle. That takes remainder and padding masks out of it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tinycore.ir.graph import rebuild, substitute, toposort
from tinycore.ir.loops import close_like, group, kind_of, make_range, ranges_of, size_of
from tinycore.ir.ops import LANE_KINDS, Ops
from tinycore.ir.uop import TRUE, Size, UOp, alu, as_node
from tinycore.schedule.reshape_loops import CLOSERS
from tinycore.symbolic.affine import affine, build
from tinycore.symbolic.bounds import bounds
from tinycore.symbolic.masks import as_limit
from tinycore.symbolic.simplify import simplify
from tinycore.symbolic.sizes import canonical, clamp, maximum, minimum


def _one_range_each(node: UOp, src: tuple[UOp, ...]) -> UOp:
    if node.op not in CLOSERS:
        return node.with_src(src)
    body, *loops = src
    if node.op is Ops.END:
        loops.sort(key=lambda loop: kind_of(loop) in LANE_KINDS)
    for loop in reversed(loops):
        body = close_like(node, body, loop)
    return body


def _limit_on(loop: UOp, condition: UOp, outside: frozenset[UOp]) -> tuple[int, UOp] | None:
    """(k, room) if `condition` holds, whatever the inner ranges are, wherever `k * loop < room`."""
    if (limit := as_limit(condition)) is None:
        return None
    terms, constant = affine(limit[0])
    k = terms.pop(loop, 0)
    if k == 0 or any(loop in ranges_of(atom) for atom in terms):
        return None
    inner = {atom: j for atom, j in terms.items() if not ranges_of(atom) <= outside}
    outer = {atom: j for atom, j in terms.items() if atom not in inner}
    return k, limit[1] - constant - bounds(build(inner))[1] - build(outer)


def _peel(closer: UOp) -> UOp:
    body, loop = closer.src
    size = size_of(loop)
    outside = frozenset(x for x in ranges_of(closer) if kind_of(x) not in LANE_KINDS)
    start: Size = 0
    stop: Size = size
    holding = {}
    for node in toposort(body):
        if (limit := _limit_on(loop, node, outside)) is not None:
            k, room = limit
            holding[node] = TRUE
            if k > 0:
                stop = minimum(stop, canonical((room + k - 1) // k))
            else:
                start = maximum(start, canonical(-room // -k + 1))
    if not holding:
        return closer
    start = clamp(start, 0, size)
    stop = maximum(stop, 0)
    if isinstance(start, int) and isinstance(stop, int) and stop < start:
        # The conditions exclude each other, as in a `cat`. Bounds still settle them piece by piece.
        start, stop, holding = stop, start, {}
    stop = maximum(stop, start)
    pieces = []
    for low, high, known in ((0, start, {}), (start, stop, holding), (stop, size, {})):
        if (length := canonical(high - low)) != 0:
            part = make_range(maximum(length, 0), *loop.arg)
            steady = substitute(body, known)
            pieces.append(close_like(closer, substitute(steady, {loop: as_node(low) + part}), part))
    if closer.op is Ops.END:
        return group(*pieces)
    return functools.reduce(lambda a, b: alu(closer.arg, a, b), pieces)


def peel(graph: UOp, numbers: Sequence[int]) -> UOp:
    def visit(node: UOp, src: tuple[UOp, ...]) -> UOp:
        node = node.with_src(src)
        return _peel(node) if node.op in CLOSERS and node.src[1].arg[0] in numbers else node

    graph = rebuild(graph, _one_range_each)
    return simplify(rebuild(graph, visit)) if numbers else graph
