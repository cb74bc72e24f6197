"""Times contestants in turn, so that whatever slows the machine down slows them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

_PAUSE_SECONDS = 0.01


def wait_until_idle() -> None:
    """Thread pools spin after their work, OpenBLAS's for 0.1 s, and slow the next contestant."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(_PAUSE_SECONDS)
        if time.process_time() - used < _PAUSE_SECONDS / 10:
            return


def _seconds_per_call(function: Callable[[], object], least_seconds: float) -> float:
    wait_until_idle()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < least_seconds or not calls:
        function()
        calls += 1
    return elapsed / calls


def race(
    contestants: Mapping[str, Callable[[], object]], rounds: int = 9, least_seconds: float = 0.05
) -> dict[str, float]:
    """The seconds per call of each, in its best round. A call must wait for its result.

    Each is called once first, to compile and warm up. Then in every round each runs for
    `least_seconds`, and the order is reversed from round to round. A shared host runs at half speed
    for stretches, so a median would mostly tell who was caught by more of them.
    """
    for function in contestants.values():
        function()
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    order = list(contestants)
    for _ in range(rounds):
        for name in order:
            samples[name].append(_seconds_per_call(contestants[name], least_seconds))
        order.reverse()
    return {name: min(seconds) for name, seconds in samples.items()}
