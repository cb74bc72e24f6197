"""Takes a kernel with VECTOR ranges; leaves whole vectors.

A load or store whose lanes are neighbours in memory keeps a scalar position. A short or negative
stride becomes wider loads and a shuffle. Anything else is a gather or a scatter.
"""

from __future__ import annotations

from collections.abc import Iterable

from tinycore.ir.dtype import index
from tinycore.ir.graph import toposort
from tinycore.ir.loops import buffer_of, group, kind_of, ranges_of
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.uop import UOp, const
from tinycore.symbolic.affine import affine, build
from tinycore.symbolic.bounds import bounds
from tinycore.symbolic.masks import as_limit, clauses, conjoin
from tinycore.symbolic.simplify import simplify


def broadcast(x: UOp, lanes: int) -> UOp:
    if x.dtype.lanes == lanes:
        return x
    dtype = x.dtype.vec(lanes)
    return const(x.arg, dtype) if x.op is Ops.CONST else UOp(Ops.BROADCAST, dtype, (x,))


def shuffle(a: UOp, b: UOp, picks: Iterable[int]) -> UOp:
    picks = tuple(picks)
    if picks == tuple(range(a.dtype.lanes)):
        return a
    return UOp(Ops.SHUFFLE, a.dtype.vec(len(picks)), (a, b), picks)


def stride_of(position: UOp, loop: UOp) -> int | None:
    """How far `position` moves with each step of `loop`, or None if that varies."""
    terms = affine(position).terms
    stride = terms.pop(loop, 0)
    return None if any(loop in ranges_of(atom) for atom in terms) else stride


def _lane_of(node: UOp) -> UOp | None:
    lanes = [loop for loop in ranges_of(node) if kind_of(loop) is RangeKind.VECTOR]
    if len(lanes) > 1:
        raise ValueError(f"{node!r} depends on two vector ranges")
    return lanes[0] if lanes else None


def _active_lanes(mask: UOp, lane: UOp) -> tuple[int, int, UOp]:
    """(first, stop, rest): only these lanes can be on, and they are where `rest` holds."""
    first, stop, rest = 0, lane.src[0].arg, []
    for clause in clauses(mask):
        limit = as_limit(clause)
        if limit is not None and limit[0] is lane:
            stop = min(stop, limit[1])
        elif limit is not None and limit[0] is build({lane: -1}):
            first = max(first, 1 - limit[1])
        else:
            rest.append(clause)
    return first, stop, conjoin(*rest)


class _Vectorizer:
    def __init__(self) -> None:
        self.new: dict[UOp, UOp] = {}

    def of(self, node: UOp) -> UOp:
        for below in toposort(node, lambda x: [src for src in x.src if src not in self.new]):
            if below not in self.new:
                self.new[below] = self.convert(below)
        return self.new[node]

    def first_position(self, position: UOp, lane: UOp, offset: int = 0) -> UOp:
        terms, constant = affine(position)
        terms.pop(lane, None)
        return self.of(build(terms, constant + offset))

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
        """`i + lane < n` is `lane < n - i`: one scalar subtraction, and small numbers in the lanes."""
        lanes, (terms, constant) = lane.src[0].arg, affine(x)
        if list(terms.values()) == [-1] and constant == 0 and lane not in terms:
            return const(-limit, index.vec(lanes)) < self.new[next(iter(terms))]  # cannot overflow
        if not (step := stride_of(x, lane)):
            return None
        ramp = UOp(Ops.RAMP, index.vec(lanes), (const(0),), step)
        del terms[lane]
        return ramp < broadcast(self.of(simplify(limit - build(terms, constant))), lanes)

    def load(self, node: UOp, lane: UOp) -> UOp:
        _, position, mask = node.src
        buffer, lanes, stride = self.new[node.src[0]], lane.src[0].arg, stride_of(position, lane)
        uniform = lane not in ranges_of(mask)

        def run(offset: int, mask: UOp) -> UOp:
            first = self.first_position(position, lane, offset)
            return UOp(Ops.LOAD, node.dtype.vec(lanes), (buffer, first, mask))

        if stride == 1:
            return run(0, self.new[mask])
        if stride == 0:
            rest = conjoin(*(x for x in clauses(mask) if lane not in ranges_of(x)))
            low, high = bounds(position)
            if uniform or (low >= 0 and high < buffer_of(buffer).arg[1]):
                one = broadcast(node.with_src((buffer, self.new[position], self.of(rest))), lanes)
                return one if uniform else self.new[mask].where(one, 0)
        backwards = range(lanes - 1, -1, -1)
        if stride == -1:
            on = self.new[mask] if uniform else shuffle(self.new[mask], self.new[mask], backwards)
            loaded = run(1 - lanes, on)
            return shuffle(loaded, loaded, backwards)
        if stride == 2:
            # The second run starts one early, so that it ends at the last element wanted.
            halves = []
            for offset in (0, lanes - 1):
                on = self.new[mask]
                if not uniform:
                    at = range(offset, offset + lanes)
                    on = shuffle(
                        on, const(False, on.dtype), [lanes if i % 2 else i // 2 for i in at]
                    )
                halves.append(run(offset, on))
            return shuffle(halves[0], halves[1], [2 * i + (2 * i >= lanes) for i in range(lanes)])
        positions = broadcast(self.new[position], lanes)
        return UOp(Ops.LOAD, node.dtype.vec(lanes), (buffer, positions, self.new[mask]))

    def store(self, node: UOp, lane: UOp) -> UOp:
        _, position, _, mask = node.src
        buffer, lanes = self.new[node.src[0]], lane.src[0].arg
        value = broadcast(self.new[node.src[2]], lanes)
        if stride_of(position, lane) != 1:
            return node.with_src(
                (buffer, broadcast(self.new[position], lanes), value, self.new[mask])
            )
        first, stop, rest = _active_lanes(mask, lane)
        if lane in ranges_of(rest) or stop - first == lanes:
            start = self.first_position(position, lane)
            return node.with_src((buffer, start, value, self.new[mask]))
        # A mask that is known now becomes a few narrower stores; masked ones are slow.
        pieces = []
        while first < stop:
            width = 1 << (stop - first).bit_length() - 1
            piece = shuffle(value, value, range(first, first + width))
            start = self.first_position(position, lane, first)
            pieces.append(node.with_src((buffer, start, piece, self.of(rest))))
            first += width
        return group(*pieces)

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
        if node.op in (Ops.LOAD, Ops.STORE):
            return (self.load if node.op is Ops.LOAD else self.store)(node, lane)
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
    return _Vectorizer().of(graph)
