"""How a kernel's outer loops are shared out among threads."""

from __future__ import annotations

from collections.abc import Sequence

from tinycore.backend import LoopNest, Ops, Target, UOp, extent, ranges_of

_CYCLES_PER_ITEM = 6000  # below this, handing work to another thread costs more than it saves
_ITEMS_PER_THREAD = 4  # so that a thread that is slowed down holds the others up less


def work_items(cycles: float, target: Target) -> int:
    """How many work items a kernel of this cost should have."""
    threads, affordable = target.parallelism, int(cycles // _CYCLES_PER_ITEM)
    if threads == 1 or affordable < threads:
        return max(min(affordable, threads), 1)
    return threads * min(max(affordable // (4 * threads), 1), _ITEMS_PER_THREAD)


def share_out(nest: LoopNest, loops: Sequence[UOp], items: int) -> list[UOp]:
    """Cut the leading `loops` into about `items` work items. Returns the loops within one."""
    left = []
    for loop in map(nest.current, loops):
        if items > 1 and loop.op is Ops.RANGE and len(ranges_of(loop)) == 1:
            size = extent([loop])
            # A short loop that does not divide the items, such as 3 for 2, is cut further in too.
            uneven = items < size < 2 * items
            parts, items = (size, 2) if uneven else (min(size, items), -(-items // size))
            loop = nest.distribute(loop, parts)
        left.append(loop)
    return left
