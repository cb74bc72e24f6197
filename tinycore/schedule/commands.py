"""The commands that a schedule is made of. They name buffers and scalars by slot."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from tinycore.schedule.kernel import Kernel


class Run(NamedTuple):
    """Run a kernel, which writes the first of `buffers`."""

    kernel: Kernel
    buffers: tuple[int, ...]
    scalars: tuple[int, ...]
    sites: tuple[Hashable, ...] = ()
    """Where in the user's code it comes from, if an observer says."""


class Move(NamedTuple):
    """Copy the second of `buffers` into the first."""

    buffers: tuple[int, ...]
    nbytes: int


Step = Run | Move


def renumbered(step: Step, slot: Callable[[int], int]) -> Step:
    return step._replace(buffers=tuple(map(slot, step.buffers)))
