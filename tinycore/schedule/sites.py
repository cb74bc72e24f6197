"""Follows the places in the user's code that made a graph, to the tasks that compute it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from tinycore.ir.graph import toposort
from tinycore.ir.ops import MOVEMENT, Ops
from tinycore.ir.shape import shape_of
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp
from tinycore.schedule.fusion import BUFFER_VIEWS
from tinycore.schedule.prepare import prepare
from tinycore.schedule.tasks import Task
from tinycore.symbolic.sizes import capacity

_IDLE = MOVEMENT | BUFFER_VIEWS


def _reduced(node: UOp) -> int:
    return capacity(shape_of(node.src[0])) if node.op in (Ops.REDUCE, Ops.SCAN) else 0


def _work_of(task: Task) -> list[UOp]:
    """The largest reduction comes first, and then the rest, from the result back."""
    reads = task.reads
    nodes = toposort(task.output, lambda node: () if node in reads else node.src)
    working = [x for x in nodes[::-1] if x.src and x not in reads and x.op not in _IDLE]
    return [*sorted(working, key=_reduced, reverse=True), task.output]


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
        task.sites = tuple(dict.fromkeys(known[node] for node in _work_of(task) if node in known))
