"""Takes an unrolled kernel; leaves neighbouring scalar accesses as one aligned vector access.

A GPU computes on scalars, but moves 16 bytes as cheaply as 4. Accesses join if they have the same
buffer and mask, and their positions differ by constants.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tinycore.codegen.lanes import pack, shuffle
from tinycore.ir.graph import rebuild, toposort
from tinycore.ir.loops import buffer_of, group, kind_of, ranges_of
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp
from tinycore.symbolic.affine import affine, build, combine


def _is_scalar_access(node: UOp, op: Ops) -> bool:
    if node.op is not op or buffer_of(node.src[0]).op is Ops.SCRATCH:
        return False
    moved = (node if op is Ops.LOAD else node.src[2]).dtype
    in_lanes = any(kind_of(loop) is RangeKind.VECTOR for loop in ranges_of(node))
    return moved.lanes == 1 and moved.kind != "b" and not in_lanes


def runs_of(nodes: Iterable[UOp], op: Ops, most_bytes: int) -> Iterator[list[UOp]]:
    """The LOADs or STOREs among `nodes` that make up each vector, in the order of its lanes."""
    families: defaultdict[tuple[UOp, ...], dict[int, UOp]] = defaultdict(dict)
    for node in nodes:
        if _is_scalar_access(node, op):
            terms, offset = affine(node.src[1])
            families[node.src[0], build(terms), node.src[-1]][offset] = node
    for (buffer, start, _), members in families.items():
        width = math.gcd(
            min(most_bytes // buffer.dtype.itemsize, 16), *affine(start).terms.values()
        )
        while width > 1:
            for first in [offset for offset in members if offset % width == 0]:
                if all(first + lane in members for lane in range(width)):
                    yield [members.pop(first + lane) for lane in range(width)]
            width //= 2


def coalesce(graph: UOp, target: Target) -> UOp:
    if not target.access_bytes:
        return graph
    loads = {
        node: (lane, len(run))
        for run in runs_of(toposort(graph), Ops.LOAD, target.access_bytes)
        for lane, node in enumerate(run)
    }

    def visit(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node in loads:
            lane, width = loads[node]
            start = combine([(src[1], 1)], -lane)
            vector = UOp(Ops.LOAD, node.dtype.vec(width), (src[0], start, src[2]))
            return shuffle(vector, vector, (lane,))
        if node.op is Ops.PACK:
            return pack(src)
        if node.op is not Ops.GROUP:
            return node.with_src(src)
        joined: dict[UOp, UOp] = {}
        for run in runs_of(src, Ops.STORE, target.access_bytes):
            buffer, start, _, mask = run[0].src
            whole = run[0].with_src((buffer, start, pack([x.src[2] for x in run]), mask))
            joined |= dict.fromkeys(run, whole)
        return group(*(joined.get(effect, effect) for effect in src))

    return rebuild(graph, visit)
