"""Follows the places in the user's code that made a graph, to the tasks that compute it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from tinycore.ir.graph import toposort
from tinycore.ir.ops import MOVEMENT, Ops
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp
from tinycore.schedule.prepare import prepare
from tinycore.schedule.tasks import Task


def mark_sites(
    tasks: Sequence[Task], sink: UOp, sites: Mapping[UOp, Hashable], target: Target
) -> None:
    """`sites` is of nodes as they were before `prepare`. One without any has its reader's."""
    known = dict(zip(prepare(UOp(Ops.SINK, src=tuple(sites)), target).src, sites.values()))
    for node in reversed(toposort(sink)):
        if node in known:
            for source in node.src:
                known.setdefault(source, known[node])
    for task in tasks:
        reads = task.reads
        nodes = toposort(task.output, lambda x, reads=reads: () if x in reads else x.src)  # type: ignore[misc]
        working = [x for x in nodes[::-1] if x.src and x not in reads and x.op not in MOVEMENT]
        working.sort(key=lambda node: node.op not in (Ops.REDUCE, Ops.SCAN))
        found = (known[node] for node in [*working, task.output] if node in known)
        task.sites = tuple(dict.fromkeys(found))
