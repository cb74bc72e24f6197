"""Moves a fold's loops outside an output loop, by keeping a row of totals in scratch memory.

A column sum or a vector-matrix product then reads its large operand once, in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tinycore.codegen.contraction import extent
from tinycore.codegen.nest import LoopNest
from tinycore.ir.graph import substitute
from tinycore.ir.loops import after, end, fold, load, scratch, size_of, store
from tinycore.ir.ops import Ops
from tinycore.ir.semantics import identity
from tinycore.ir.uop import UOp, alu, const
from tinycore.schedule.movement import flatten
from tinycore.symbolic.sizes import max_shape


class Accumulated(NamedTuple):
    """The new ranges that stand for the given output ranges, in each of the three nests."""

    clearing: tuple[UOp, ...]
    adding: tuple[UOp, ...]
    finishing: tuple[UOp, ...]


def accumulate_in_memory(
    nest: LoopNest, total: UOp, fold_loops: Sequence[UOp], outputs: Sequence[UOp]
) -> Accumulated:
    """Run `fold_loops`, ranges of the FOLD `total`, outside `outputs`, ranges of its END."""
    closer = nest.closer(outputs[0])
    around = [loop for loop in closer.src[1:] if loop not in outputs]
    totals = scratch(total.dtype, extent(outputs), nest.number(), around)
    shape = [size_of(loop) for loop in outputs]
    clearing, adding, finishing = (tuple(map(nest.new_range, shape)) for _ in range(3))

    def at(loops: Sequence[UOp]) -> UOp:
        return flatten(loops, max_shape(shape))

    start = const(identity(total.arg, total.dtype), total.dtype)
    pinned = after(totals, end(store(totals, at(clearing), start), *clearing), *fold_loops)
    term = substitute(total.src[0], dict(zip(outputs, adding)))
    term = fold(total.arg, term, *(loop for loop in total.src[1:] if loop not in fold_loops))
    added = end(store(pinned, at(adding), alu(total.arg, load(pinned, at(adding)), term)), *adding)
    done = load(after(totals, end(added, *fold_loops)), at(finishing))
    finished = substitute(closer.src[0], {total: done, **dict(zip(outputs, finishing))})
    assert closer.op is Ops.END
    nest.replace(closer, end(end(finished, *finishing), *around))
    return Accumulated(clearing, adding, finishing)
