"""Keeps a kernel within a driver's limit on loop steps, by putting several steps into one.

Mesa's llvmpipe counts the steps of all loops of a work item together. When they run out, it leaves
every loop after one pass, and reports nothing.
"""

from __future__ import annotations

from collections.abc import Iterable

from tinycore.backend import Loop, UOp, extent

_COPIES = (1, 4, 16, 64)
_DRIVER_STEPS = 4096  # for its own loop, which clears the workgroup's memory

ALARM = """\
var passes = 0u;
for (var i = 0u; i < zero + 2u; i++) { passes++; }
if (passes != 2u) { alarm = 1u; }"""
"""Ends a kernel that may run out of steps."""


def is_innermost(loop: Loop) -> bool:
    """Loops that run once at most, as a sine's does, do not count as inner ones."""
    return not any(isinstance(x, Loop) and extent([x.range]) > 1 for x in loop.body)


def _steps(block: Iterable[UOp | Loop], copies: int) -> int:
    """The most that `block` can take. The pass that leaves a loop is a step too."""
    total = 0
    for loop in block:
        if isinstance(loop, Loop):
            size = max(extent([loop.range]), 0)
            own = size // (copies if is_innermost(loop) else 1) + 1
            total += own + (size + copies) * _steps(loop.body, copies)
    return total


def plan_loops(body: Iterable[UOp | Loop], loop_steps: int | None) -> tuple[int, bool]:
    """How many copies of its body each innermost loop gets, and whether steps may still run out."""
    if loop_steps is None:
        return 1, False
    for copies in _COPIES:
        if _steps(body, copies) <= loop_steps - _DRIVER_STEPS:
            return copies, False
    return _COPIES[-1], True
