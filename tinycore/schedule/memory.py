"""Takes steps in order; lays their temporaries out in one arena, reusing the space of dead ones."""

from __future__ import annotations

import bisect
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from tinycore.schedule.commands import Step

ALIGNMENT = 256


class MemoryPlan(NamedTuple):
    nbytes: int
    offsets: dict[int, int]


def drop_dead_steps(steps: Sequence[Step], temporaries: Container[int]) -> list[Step]:
    """Without the steps that fill a temporary which nothing reads."""
    needed: set[int] = set()
    kept = []
    for step in reversed(steps):
        if step.buffers[0] in needed or step.buffers[0] not in temporaries:
            needed.update(step.buffers)
            kept.append(step)
    return kept[::-1]


def plan_memory(steps: Sequence[Step], sizes: Mapping[int, int]) -> MemoryPlan:
    """Give each slot of `sizes` the smallest gap that fits it, from its first use to its last."""
    last_use = {slot: number for number, step in enumerate(steps) for slot in step.buffers}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int]] = []  # (start, stop), sorted
    spans: dict[int, tuple[int, int]] = {}
    total = 0
    for number, step in enumerate(steps):
        own = [slot for slot in dict.fromkeys(step.buffers) if slot in sizes]
        for slot in (slot for slot in own if slot not in offsets):
            size = -(-sizes[slot] // ALIGNMENT) * ALIGNMENT
            stops = [0, *(stop for _, stop in live)]
            gaps = [(start - stop, stop) for stop, (start, _) in zip(stops, live)]
            offsets[slot] = min((gap for gap in gaps if gap[0] >= size), default=(0, stops[-1]))[1]
            spans[slot] = offsets[slot], offsets[slot] + size
            bisect.insort(live, spans[slot])
            total = max(total, spans[slot][1])
        for slot in own:
            if last_use[slot] == number:
                live.remove(spans[slot])
    return MemoryPlan(total, offsets)
