"""How the memory of a device that runs nothing came to be, so that another can work it out.

That is how weights that were loaded, cast and packed under `NULL+X` reach an exported file.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tinycore.schedule.commands import Step

# A long chain is forgotten, or a training loop would keep every batch. Work on a few bytes, such as
# stepping the random key, keeps little and counts for little.
_MAX_COST, _COST_OF_A_RUN, _FEW_BYTES = 4096, 64, 64


class Forgotten:
    """Contents that can no longer be worked out."""


@dataclass(frozen=True, eq=False)
class Computation:
    steps: Sequence[Step]
    temporaries: Mapping[int, int]
    scalars: Sequence[int | float]
    before: Mapping[int, tuple[int, Origin]]
    """The bytes and the contents of each other slot."""
    cost: int


Origin = memoryview | tuple[Computation, int] | Forgotten | None
"""The bytes themselves, a slot after a computation, or None for memory that was never written."""


@dataclass(eq=False)
class Remembered:
    """A handle."""

    nbytes: int
    origin: Origin = None


def plan_origins(
    steps: Sequence[Step],
    temporaries: Mapping[int, int],
    scalars: Sequence[int | float],
    slots: Mapping[int, Remembered],
) -> list[tuple[Remembered, Origin]]:
    """What each written slot will hold once the steps have run."""
    before = {slot: (x.nbytes, x.origin) for slot, x in slots.items()}
    origins = [x.origin for x in slots.values()]
    cost = max((x[0].cost for x in origins if isinstance(x, tuple)), default=0)
    cost += _COST_OF_A_RUN if any(x.nbytes > _FEW_BYTES for x in slots.values()) else 1
    computation = Computation(steps, temporaries, tuple(scalars), before, cost)
    is_lost = cost > _MAX_COST or any(isinstance(x, Forgotten) for x in origins)
    written = {step.buffers[0] for step in steps} & slots.keys()
    return [(slots[slot], Forgotten() if is_lost else (computation, slot)) for slot in written]
