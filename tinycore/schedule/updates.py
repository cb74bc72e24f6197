"""Takes steps in order; leaves each run of elementwise updates in place as one kernel.

An optimizer writes its moments and then the parameter. As one kernel they pass over memory once.
This is the last pass, since the kernels that it makes write several buffers.
"""

from __future__ import annotations

from collections.abc import Sequence

from tinycore.ir.graph import substitute, toposort
from tinycore.ir.loops import end, group, load, ranges_of
from tinycore.ir.ops import Ops
from tinycore.ir.shape import param
from tinycore.ir.uop import TRUE, UOp
from tinycore.lru import LRU
from tinycore.schedule.commands import Run, Step
from tinycore.schedule.kernel import Kernel, describe

_MAX_BUFFERS = 8  # more streams than this defeat the prefetcher
_merged: LRU[tuple[object, ...], Kernel] = LRU(512)


def _loads(graph: UOp) -> list[UOp]:
    return [node for node in toposort(graph) if node.op is Ops.LOAD]


def _is_update(kernel: Kernel) -> bool:
    """Whether it is one loop that changes each element of its result, reading others in step."""
    graph = kernel.graph
    if graph.op is not Ops.END or len(graph.src) != 2 or kernel.variables:
        return False
    stored, loop = graph.src
    if stored.op is not Ops.STORE or stored.src[1] is not loop or stored.src[3] is not TRUE:
        return False
    loads = _loads(graph)
    return (
        all(x.src[0].op is Ops.PARAM and x.src[2] is TRUE for x in loads)
        and all(x.src[1] is loop or (x.src[0].arg[1] == 1 and not ranges_of(x)) for x in loads)
        and any(x.src[0] is stored.src[0] for x in loads)
    )


def _merge(runs: Sequence[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    slots = list(dict.fromkeys(slot for run in runs for slot in run.buffers))
    numbered = tuple([(run.kernel, tuple(map(slots.index, run.buffers))) for run in runs])
    if (kernel := _merged.get(numbered)) is None:
        loop = runs[0].kernel.graph.src[1]
        stores: dict[UOp, UOp] = {}
        for own, numbers in numbered:
            buffers = (node for node in toposort(own.graph) if node.op is Ops.PARAM)
            renamed = {x: param(numbers[x.arg[0]], x.dtype, x.arg[1:]) for x in buffers}
            stored = substitute(own.graph.src[0], renamed)
            # A later update takes an earlier one's result from a register.
            forwarded = {load(buffer, loop): x.src[2] for buffer, x in stores.items()}
            stores[stored.src[0]] = substitute(stored, forwarded)
        kernel = _merged.put(numbered, describe(end(group(*stores.values()), loop), len(slots), ()))
    sites = dict.fromkeys(site for run in runs for site in run.sites)
    return Run(kernel, tuple(slots), (), tuple(sites))


def _joins(step: Run, runs: Sequence[Run], limit: int) -> bool:
    """It must share a buffer with them, and not write one of theirs: stores have no order."""
    used = {slot for run in runs for slot in run.buffers}
    return (
        step.kernel.graph.src[1] is runs[0].kernel.graph.src[1]
        and step.buffers[0] not in used
        and not used.isdisjoint(step.buffers)
        and len(used.union(step.buffers)) <= limit
    )


def merge_updates(steps: Sequence[Step], max_buffers: int | None = None) -> list[Step]:
    limit = min(max_buffers or _MAX_BUFFERS, _MAX_BUFFERS)
    kernels = {step.kernel for step in steps if isinstance(step, Run)}
    updates = set(filter(_is_update, kernels))
    batches: list[Step | list[Run]] = []
    for step in steps:
        if not isinstance(step, Run) or step.kernel not in updates:
            batches.append(step)
        elif batches and isinstance(runs := batches[-1], list) and _joins(step, runs, limit):
            runs.append(step)
        else:
            batches.append([step])
    return [_merge(x) if isinstance(x, list) else x for x in batches]
