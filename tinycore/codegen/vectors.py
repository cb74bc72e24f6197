"""Takes a kernel with VECTOR ranges; leaves whole vectors."""

from __future__ import annotations

from tinycore.codegen.lanes import broadcast, stride_of
from tinycore.codegen.vector_memory import Access
from tinycore.ir.dtype import index
from tinycore.ir.graph import toposort
from tinycore.ir.loops import kind_of, ranges_of
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.uop import UOp, const
from tinycore.symbolic.affine import affine, build
from tinycore.symbolic.masks import as_limit
from tinycore.symbolic.simplify import simplify


def _lane_of(node: UOp) -> UOp | None:
    lanes = [loop for loop in ranges_of(node) if kind_of(loop) is RangeKind.VECTOR]
    if len(lanes) > 1:
        raise ValueError(f"{node!r} depends on two vector ranges")
    return lanes[0] if lanes else None


class _Vectorizer:
    def __init__(self, graph: UOp) -> None:
        self.loads = {node for node in toposort(graph) if node.op is Ops.LOAD}
        self.new: dict[UOp, UOp] = {}

    def of(self, node: UOp) -> UOp:
        for below in toposort(node, lambda x: [src for src in x.src if src not in self.new]):
            if below not in self.new:
                self.new[below] = self.convert(below)
        return self.new[node]

    def sum(self, node: UOp, lane: UOp) -> UOp:
        lanes = lane.src[0].arg
        terms, constant = affine(node)
        step = terms.pop(lane, 0)
        varying = {atom: terms.pop(atom) for atom in list(terms) if lane in ranges_of(atom)}
        first = self.of(build(terms, constant))
        total = UOp(Ops.RAMP, index.vec(lanes), (first,), step) if step else broadcast(first, lanes)
        for atom, k in varying.items():
            term = self.new[atom]
            total = total + (term if k == 1 else term * k)
        return total

    def comparison(self, x: UOp, limit: int, lane: UOp) -> UOp | None:
        """`i + lane < n` is `lane < n - i`: a scalar subtraction, and constant lanes."""
        lanes, (terms, constant) = lane.src[0].arg, affine(x)
        if list(terms.values()) == [-1] and constant == 0 and lane not in terms:
            return const(-limit, index.vec(lanes)) < self.new[next(iter(terms))]  # cannot overflow
        if not (step := stride_of(x, lane)):
            return None
        ramp = UOp(Ops.RAMP, index.vec(lanes), (const(0),), step)
        del terms[lane]
        return ramp < broadcast(self.of(simplify(limit - build(terms, constant))), lanes)

    def convert(self, node: UOp) -> UOp:
        src = tuple([self.new[below] for below in node.src])
        if node.op in (Ops.END, Ops.FOLD) and kind_of(node.src[1]) is RangeKind.VECTOR:
            if node.op is Ops.END:
                return src[0]
            return UOp(
                Ops.HORIZONTAL, node.dtype, (broadcast(src[0], src[1].dtype.lanes),), node.arg
            )
        lane = _lane_of(node)
        if lane is None or node.op in (Ops.END, Ops.GROUP):
            return node.with_src(src)
        lanes = lane.src[0].arg
        if node is lane:
            return UOp(Ops.RAMP, index.vec(lanes), (const(0),), 1)
        if node.op is Ops.AFFINE:
            return self.sum(node, lane)
        if node.op is Ops.LOAD:
            return Access(node, lane, self.of).load(self.loads)
        if node.op is Ops.STORE:
            return Access(node, lane, self.of).store()
        if (limit := as_limit(node)) and (compared := self.comparison(*limit, lane)) is not None:
            return compared
        if node.op is Ops.CARRY:
            start, loop, *others = src
            scalars = [x for x in others if x.dtype.lanes == 1]
            src = (broadcast(start, lanes), loop, *scalars)
        elif node.op is not Ops.RESULT:
            src = tuple([broadcast(below, lanes) for below in src])
        dtype = node.dtype if node.op is Ops.UPDATE else node.dtype.vec(lanes)
        return UOp(node.op, dtype, src, node.arg)


def vectorize(graph: UOp) -> UOp:
    return _Vectorizer(graph).of(graph)
