"""Cuts a long fold with few outputs into two kernels, so that its parts can run side by side."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tinycore.codegen.contraction import extent
from tinycore.ir.graph import substitute, toposort
from tinycore.ir.loops import end, fold, load, make_range, ranges_of, size_of, store
from tinycore.ir.ops import Ops
from tinycore.ir.shape import param
from tinycore.ir.uop import UOp
from tinycore.schedule.kernel import Kernel
from tinycore.schedule.movement import flatten
from tinycore.schedule.reshape_loops import next_range_number, replace_ranges
from tinycore.symbolic.simplify import simplify
from tinycore.symbolic.sizes import ceil_div, clamp


class SplitFold(NamedTuple):
    partial: Kernel
    """Takes a workspace, then the kernel's buffers."""
    final: Kernel
    """Takes the kernel's buffers, then the workspace."""
    workspace_bytes: int


def split_fold(kernel: Kernel, loop: UOp, parts: int) -> SplitFold:
    """Cut `loop`, a range of one of the kernel's folds, into `parts` runs."""
    nodes = toposort(kernel.graph)
    total = next(node for node in nodes if node.op is Ops.FOLD and loop in node.src[1:])
    outputs = sorted(ranges_of(total), key=lambda x: x.arg[0])
    sizes, number = [parts, *(extent([x]) for x in outputs)], next_range_number(kernel.graph)
    count = parts * extent(outputs)
    part = make_range(parts, number)
    position = flatten([part, *outputs], sizes)

    run = ceil_div(size_of(loop), parts)
    inner = make_range(clamp(size_of(loop) - part * run, 0, run), number + 1)
    piece = replace_ranges(total, {loop: (part * run + inner, [inner])})
    shifted = {x: param(x.arg[0] + 1, x.dtype, x.arg[1:]) for x in nodes if x.op is Ops.PARAM}
    partial = end(
        store(param(0, total.dtype, [count]), position, substitute(piece, shifted)), part, *outputs
    )

    joined = fold(total.arg, load(param(kernel.buffer_count, total.dtype, [count]), position), part)
    final = substitute(kernel.graph, {total: joined})
    wider = dataclasses.replace(kernel, buffer_count=kernel.buffer_count + 1)
    return SplitFold(
        dataclasses.replace(wider, graph=simplify(partial)),
        dataclasses.replace(
            wider, graph=simplify(final), name=f"{kernel.name}_join", flops=0, traffic=0
        ),
        count * total.dtype.itemsize,
    )
