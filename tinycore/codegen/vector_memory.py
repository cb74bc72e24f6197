"""The loads and stores of a vector range.

Lanes that are neighbours in memory keep a scalar position. A short or negative stride becomes
contiguous loads and a shuffle, and so does a square of loads that is contiguous the other way.
Anything else is a gather or a scatter. Masks on lanes are avoided where possible, since masked
instructions are slow or missing on most processors.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from tinycore.codegen.lanes import broadcast, shuffle, stride_of, transpose
from tinycore.ir.loops import buffer_of, group, ranges_of
from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp, const
from tinycore.symbolic.affine import affine, build, combine
from tinycore.symbolic.bounds import bounds
from tinycore.symbolic.masks import as_limit, clauses, conjoin

Convert = Callable[[UOp], UOp]
"""From a scalar node to its vectorized form."""


class Access:
    """One LOAD or STORE. Only the lanes from `first` to below `stop` can be on."""

    def __init__(self, node: UOp, lane: UOp, convert: Convert) -> None:
        self.node, self.lane, self.convert = node, lane, convert
        self.buffer, self.position, self.mask = convert(node.src[0]), node.src[1], node.src[-1]
        self.lanes: int = lane.src[0].arg
        self.stride = stride_of(self.position, lane)
        self.first, self.stop = 0, self.lanes
        uniform, self.varies = [], False
        for clause in clauses(self.mask):
            x, limit = as_limit(clause) or (None, 0)
            if x is lane:
                self.stop = min(self.stop, limit)
            elif x is build({lane: -1}):
                self.first = max(self.first, 1 - limit)
            elif lane in ranges_of(clause):
                self.varies = True
            else:
                uniform.append(clause)
        self.uniform = convert(conjoin(*uniform))
        """The part of the mask that all lanes share."""
        self.masks_lanes = lane in ranges_of(self.mask)

    def _start(self, offset: int) -> UOp:
        """The position of lane 0, plus `offset`."""
        terms, constant = affine(self.position)
        terms.pop(self.lane, None)
        return self.convert(build(terms, constant + offset))

    def _run(self, offset: int, count: int, mask: UOp) -> UOp:
        return UOp(Ops.LOAD, self.node.dtype.vec(count), (self.buffer, self._start(offset), mask))

    def _is_inside(self) -> bool:
        low, high = bounds(self.position)
        return low >= 0 and high < buffer_of(self.buffer).arg[1]

    def _elements(self, offsets: list[int]) -> UOp:
        """Two runs of a power of two, which may overlap, cover these and nothing outside them."""
        low, high = min(offsets), max(offsets)
        if offsets == list(range(low, high + 1)):
            width = len(offsets)
        else:
            width = 1 << (high - low + 1).bit_length() - 1
        second = high - width + 1
        picks = [at - low if at < low + width else width + at - second for at in offsets]
        runs = self._run(low, width, self.uniform), self._run(second, width, self.uniform)
        return shuffle(*runs, picks)

    def _short_stride(self, stride: int, first: int, stop: int) -> UOp:
        return self._elements([min(max(i, first), stop - 1) * stride for i in range(self.lanes)])

    def _masked_short_stride(self, stride: int) -> UOp:
        """Contiguous masked loads, each with the mask spread out to where its lanes are."""
        mask, lanes = self.convert(self.mask), self.lanes
        low = min(0, stride * (lanes - 1))
        runs = []
        for start in range(low, low + abs(stride) * lanes, lanes):
            at = range(start, start + lanes)
            picks = [lanes if i % stride or i // stride >= lanes else i // stride for i in at]
            runs.append(self._run(start, lanes, shuffle(mask, const(False, mask.dtype), picks)))
        return shuffle(runs[0], runs[-1], [i * stride - low for i in range(lanes)])

    def _from_square(self, loads: Container[UOp]) -> UOp | None:
        """If the loads at the next positions are wanted too, read rows and transpose them."""

        def is_wanted(offset: int) -> bool:
            return (
                self.node.with_src(
                    (self.node.src[0], combine([(self.position, 1)], offset), self.mask)
                )
                in loads
            )

        if self.stride is None or self.varies or self.lanes & self.lanes - 1:
            return None
        before = after = 0
        while is_wanted(-before - 1):
            before += 1
        while is_wanted(after + 1):
            after += 1
        count = min(before + after + 1, self.lanes)
        if count < 3:
            return None
        column = max(before % self.lanes, count - 1 - after)  # the last square overlaps another
        rows = [
            self._elements(
                [i * self.stride - column + min(j, count - 1) for j in range(self.lanes)]
            )
            if self.first <= i < self.stop
            else const(0, self.node.dtype.vec(self.lanes))
            for i in range(self.lanes)
        ]
        return transpose(rows)[column]

    def load(self, loads: Container[UOp]) -> UOp:
        stride, mask = self.stride, self.convert(self.mask)
        if self.first >= self.stop:
            return const(0, self.node.dtype.vec(self.lanes))
        if stride in (-1, 0, 1, 2):
            if self._is_inside():
                value = self._short_stride(stride, 0, self.lanes)
            elif not self.varies:
                value = self._short_stride(stride, self.first, self.stop)
            elif stride:
                return self._masked_short_stride(stride)
            else:
                return self._gather(mask)
            if self.varies:
                return mask.where(value, 0)
            on = [i if self.first <= i < self.stop else self.lanes + i for i in range(self.lanes)]
            return shuffle(value, const(0, value.dtype), on)
        square = self._from_square(loads)
        return self._gather(mask) if square is None else square

    def _gather(self, mask: UOp) -> UOp:
        positions = broadcast(self.convert(self.position), self.lanes)
        return UOp(Ops.LOAD, self.node.dtype.vec(self.lanes), (self.buffer, positions, mask))

    def store(self) -> UOp:
        value = broadcast(self.convert(self.node.src[2]), self.lanes)
        if self.stride != 1:
            where = broadcast(self.convert(self.position), self.lanes)
            return self.node.with_src((self.buffer, where, value, self.convert(self.mask)))
        if self.varies or not self.masks_lanes:
            return self.node.with_src((self.buffer, self._start(0), value, self.convert(self.mask)))
        if self.first >= self.stop:
            return group()
        width = 1 << (self.stop - self.first).bit_length() - 1
        pieces = {
            at: shuffle(value, value, range(at, at + width))
            for at in (self.first, self.stop - width)
        }
        return group(
            *(
                self.node.with_src((self.buffer, self._start(at), piece, self.uniform))
                for at, piece in pieces.items()
            )
        )
