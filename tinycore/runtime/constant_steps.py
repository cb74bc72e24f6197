"""Sets apart the steps that put constants into images, which a replay need not repeat."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Sequence

from tinycore.ir.graph import toposort
from tinycore.ir.image import images_of
from tinycore.ir.ops import Ops
from tinycore.schedule.commands import Run, Step


def _is_map(run: Run) -> bool:
    return not any(node.op in (Ops.FOLD, Ops.RUNNING) for node in toposort(run.kernel.graph))


def steps_on_constants(
    steps: Sequence[Step], temporaries: Container[int], constants: Collection[int]
) -> dict[int, Run]:
    """By the temporary that each fills. They come before all else, in this order.

    Where there are images, these are all elementwise kernels of constants, a batch norm's scale
    too. A fold stays, since all of a model is constant if its input is a captured tensor.
    """
    runs = [step for step in steps if isinstance(step, Run)]
    if not constants or not any(map(images_of, {run.kernel.graph for run in runs})):
        return {}
    writers = Counter(step.buffers[0] for step in steps)
    early: dict[int, Run] = {}
    for run in runs:
        filled, *read = run.buffers
        if filled in temporaries and writers[filled] == 1 and not run.scalars:
            if all(slot in constants or slot in early for slot in read) and _is_map(run):
                early[filled] = run
    return early
