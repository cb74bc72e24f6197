"""Runs a command list with a clock on each command, and tells the observers."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence

from tinycore.backend.contract import Command, Device, Program, Region, TimesReplays
from tinycore.backend.hooks import Work
from tinycore.ir.dtype import index
from tinycore.ir.observers import observers
from tinycore.schedule.commands import Move, Run, Step
from tinycore.schedule.kernel import Kernel
from tinycore.symbolic.sizes import evaluate

Scalars = Sequence[int | float]


def cost_of(kernel: Kernel, scalars: Scalars) -> tuple[int, int]:
    """The operations and the bytes of one launch with these scalars."""
    values = {x: int(value) for x, value in zip(kernel.variables, scalars) if x.dtype is index}
    return evaluate(kernel.flops, values), evaluate(kernel.traffic, values)


def _is_steady(kernel: Kernel) -> bool:
    return isinstance(kernel.flops, int) and isinstance(kernel.traffic, int)


class Profile:
    """What stays the same between the timed runs of some commands."""

    def __init__(
        self,
        device: tuple[str, Device],
        steps: Sequence[Step],
        commands: Sequence[Command],
        fixed: Mapping[int, Region],
        programs: Mapping[Kernel, Program],
    ) -> None:
        self._name, self._device = device
        self.steps, self._commands, self._fixed = steps, commands, fixed
        self._timer = self._device if isinstance(self._device, TimesReplays) else None
        self._has_copies = any(isinstance(step, Move) for step in steps)
        self._varying: dict[tuple[Kernel, tuple[int, ...]], list[int]] = {}
        work = []
        for position, step in enumerate(steps):
            if isinstance(step, Move):
                work.append(Work(None, None, (), 0, step.nbytes))
                continue
            cost = cost_of(step.kernel, ()) if _is_steady(step.kernel) else (0, 0)
            work.append(Work(step.kernel, programs[step.kernel], step.sites, *cost))
            if not _is_steady(step.kernel):
                self._varying.setdefault((step.kernel, step.scalars), []).append(position)
        self._work = tuple(work)

    def run(
        self,
        regions: Sequence[Region],
        scalars: Scalars,
        timed: Callable[[Step, Command], float],
        singly: bool,
    ) -> list[tuple[float, float]]:
        """Each command's span. `timed` runs one and gives its seconds: with `singly`, or if the
        device cannot time them all at once.
        """
        start = time.perf_counter()
        if self._timer is None or singly:
            spans: list[tuple[float, float]] = []
            for step, command in zip(self.steps, self._commands):
                seconds = timed(step, command)
                end = time.perf_counter() - start
                begin = max(end - seconds, spans[-1][1] if spans else 0.0)
                spans.append((begin, begin + seconds))
        else:
            spans = self._timer.timed_replay(self._commands, self._fixed, regions, scalars)
            if self._has_copies:
                spans = self._with_copies(spans, time.perf_counter() - start)
            # The device's clock is not the host's, but the host has just seen the last one end.
            start = max(start, time.perf_counter() - spans[-1][1])
        if observers.on_run is not None:
            costs = [
                (positions, *cost_of(kernel, [scalars[i] for i in numbers]))
                for (kernel, numbers), positions in self._varying.items()
            ]
            observers.on_run(
                device=self._name, work=self._work, start=start, spans=spans, costs=costs
            )
        return spans

    def _with_copies(
        self, launches: list[tuple[float, float]], seconds: float
    ) -> list[tuple[float, float]]:
        """Only launches have stamps. Copies share the gap between two, or the time left over."""
        groups = [
            (is_run, len(list(group)))
            for is_run, group in itertools.groupby(self.steps, lambda x: isinstance(x, Run))
        ]
        ends = sum(not is_run for is_run, _ in (groups[0], groups[-1])[: len(groups)])
        spare = max(seconds - (launches[-1][1] if launches else 0.0), 0.0) / max(ends, 1)
        shift = 0.0 if groups[0][0] else spare
        left = [(start + shift, end + shift) for start, end in launches]
        spans: list[tuple[float, float]] = []
        for is_run, count in groups:
            if is_run:
                spans += left[:count]
                del left[:count]
                continue
            start = spans[-1][1] if spans else 0.0
            each = (left[0][0] - start if left else spare) / count
            spans += [(start + i * each, start + (i + 1) * each) for i in range(count)]
        return spans
