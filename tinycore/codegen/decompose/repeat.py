"""Loops inside an expression, for work that is rare or has no fixed length."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tinycore.ir.dtype import dtypes, void
from tinycore.ir.loops import end, group
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.uop import UOp

NUMBERS_PER_LOOP = 2
"""A loop takes this many range and carry numbers, from its own on."""


def repeat(
    counts: UOp, starts: Sequence[UOp], step: Callable[..., Sequence[UOp]], number: int
) -> list[UOp]:
    """The values after `step` ran on them as often as the highest lane of `counts` says.

    Only what `step` computes from its arguments stays inside the loop.
    """
    assert len(starts) <= NUMBERS_PER_LOOP
    size = counts.cast(dtypes.int32)
    if size.dtype.lanes > 1:
        size = UOp(Ops.HORIZONTAL, dtypes.int32, (size,), Ops.MAX)
    loop = UOp(Ops.RANGE, dtypes.int32, (size,), (number, RangeKind.SERIAL))
    carries = [UOp(Ops.CARRY, x.dtype, (x, loop), number + i) for i, x in enumerate(starts)]
    updates = [UOp(Ops.UPDATE, void, pair) for pair in zip(carries, step(*carries))]
    finished = end(group(*updates), loop)
    return [UOp(Ops.RESULT, carry.dtype, (carry, finished)) for carry in carries]
