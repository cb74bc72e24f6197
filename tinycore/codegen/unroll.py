"""Takes a kernel with UNROLL ranges; leaves copies side by side, which share their inner loops."""

from __future__ import annotations

import functools

from tinycore.codegen.carries import accumulate
from tinycore.ir.graph import toposort
from tinycore.ir.loops import end, group, kind_of, ranges_of
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.uop import UOp, const
from tinycore.symbolic.simplify import simplify


def _unroll(graph: UOp, lane: UOp) -> UOp:
    count = lane.src[0].arg
    same: dict[UOp, UOp] = {}  # nodes that do not vary
    copies = {lane: [const(i) for i in range(count)]}

    def copy(node: UOp, i: int) -> UOp:
        return copies[node][i] if node in copies else same[node]

    for node in toposort(graph):
        if node is lane:
            continue
        if node.op in (Ops.END, Ops.FOLD) and (node.src[1] is lane or node.src[0] in copies):
            bodies = [copy(node.src[0], i) for i in range(count)]
            if node.op is Ops.END and node.src[1] is lane:
                same[node] = group(*bodies)
                continue
            if node.src[1] is lane:
                same[node] = functools.reduce(functools.partial(accumulate, node.arg), bodies)
                continue
            if node.op is Ops.END:
                copies[node] = [end(group(*bodies), same[node.src[1]])] * count
                continue
        if lane in ranges_of(node):
            copies[node] = [
                node.with_src(tuple([copy(src, i) for src in node.src])) for i in range(count)
            ]
        else:
            same[node] = node.with_src(tuple([same[src] for src in node.src]))
    return same[graph]


def unroll(graph: UOp) -> UOp:
    for node in toposort(graph):
        if node.op is Ops.RANGE and kind_of(node) is RangeKind.UNROLL:
            graph = _unroll(graph, node)
    return simplify(graph)
