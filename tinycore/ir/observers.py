"""Where the core reports what it does. `backend/hooks.py` documents each report, and fills this in.

A hook that nobody implements is None here, so that a hot path pays one test for it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from tinycore.ir.uop import UOp

Report = Callable[..., Any] | None


class Observers:
    locate: Report = None
    on_rewrite: Report = None
    on_pass: Report = None
    on_schedule: Report = None
    on_compile: Report = None
    on_launch: Report = None
    on_run: Report = None
    on_copy: Report = None
    on_allocate: Report = None
    on_hold: Report = None
    on_free: Report = None


observers = Observers()


class Passes:
    """Reports passes that follow each other. Each took the time since the one before."""

    def __init__(self, level: str, graph: UOp | None = None) -> None:
        self._level, self._graph, self._start = level, graph, time.perf_counter()

    def done(self, name: str, result: UOp | str | None = None) -> None:
        if observers.on_pass is not None:
            observers.on_pass(
                level=self._level,
                name=name,
                before=self._graph,
                after=result,
                start=self._start,
                end=time.perf_counter(),
            )
            self._graph = result if isinstance(result, UOp) else self._graph
            self._start = time.perf_counter()
