"""Building blocks of vector code: broadcasts, shuffles, and strides along a range."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tinycore.ir.loops import ranges_of
from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp, const
from tinycore.symbolic.affine import affine


def broadcast(x: UOp, lanes: int) -> UOp:
    if x.dtype.lanes == lanes:
        return x
    dtype = x.dtype.vec(lanes)
    return const(x.arg, dtype) if x.op is Ops.CONST else UOp(Ops.BROADCAST, dtype, (x,))


def shuffle(a: UOp, b: UOp, picks: Iterable[int]) -> UOp:
    picks = tuple(picks)
    if a.dtype.lanes == 1 and a is b:
        return broadcast(a, len(picks))
    if a.dtype.lanes == 1:
        a, b, picks = broadcast(a, 2), broadcast(b, 2), tuple([2 * pick for pick in picks])
    if picks == tuple(range(a.dtype.lanes)):
        return a
    return UOp(Ops.SHUFFLE, a.dtype.vec(len(picks)), (a, b), picks)


def pack(scalars: Sequence[UOp]) -> UOp:
    """The vector of `scalars`: a part of the one that they came from, if there is one."""
    first = scalars[0]
    if len(scalars) == 1:
        return first
    if all(x.op is Ops.SHUFFLE and x.src == first.src for x in scalars):
        return shuffle(first.src[0], first.src[1], [x.arg[0] for x in scalars])
    if first.op is Ops.CONST and all(x is first for x in scalars):
        return broadcast(first, len(scalars))
    return UOp(Ops.PACK, first.dtype.vec(len(scalars)), tuple(scalars))


def unpack(vector: UOp) -> list[UOp]:
    """The scalars of a vector."""
    if vector.op is Ops.PACK:
        return list(vector.src)
    if vector.op is Ops.CONST:
        return [const(vector.arg, vector.dtype.scalar)] * vector.dtype.lanes
    return [shuffle(vector, vector, (lane,)) for lane in range(vector.dtype.lanes)]


def stride_of(position: UOp, loop: UOp) -> int | None:
    """How far `position` moves with each step of `loop`, or None if that varies."""
    terms = affine(position).terms
    stride = terms.pop(loop, 0)
    return None if any(loop in ranges_of(atom) for atom in terms) else stride


def transpose(rows: Sequence[UOp]) -> list[UOp]:
    """Of a square whose side is a power of two: swap its off-diagonal blocks, at each scale."""
    rows, side = list(rows), len(rows)
    for step in (side >> level for level in range(1, side.bit_length())):
        upper = [side + j - step if j & step else j for j in range(side)]
        lower = [pick + step for pick in upper]
        for i in (i for i in range(side) if not i & step):
            pair = rows[i], rows[i + step]
            rows[i], rows[i + step] = shuffle(*pair, upper), shuffle(*pair, lower)
    return rows
