"""Rewrites a lowered kernel into the ops and types that its target has, with the same meaning."""

from __future__ import annotations

from tinycore.codegen.decompose.arithmetic import legalize_arithmetic, needs_legalizing
from tinycore.codegen.decompose.narrow import is_foreign, lower_narrow_floats
from tinycore.codegen.decompose.transcendental import expand_transcendentals
from tinycore.ir.graph import toposort
from tinycore.ir.ops import TRANSCENDENTAL
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp

__all__ = ["decompose"]


def decompose(graph: UOp, target: Target) -> UOp:
    """Takes a kernel with vectors and no `index` type, and leaves only what `target` has.

    Afterwards no integer division is by 0 or overflows, and every shift is by less than the width.
    """
    nodes = toposort(graph)
    lowered = graph
    if any(is_foreign(dtype, target) for dtype in {node.dtype for node in nodes}):
        lowered = lower_narrow_floats(lowered, target)
    if ({node.op for node in nodes} & TRANSCENDENTAL) - target.ops:
        lowered = expand_transcendentals(lowered, target)
    if lowered is not graph or any(needs_legalizing(node, target) for node in nodes):
        lowered = legalize_arithmetic(lowered, target)
    return lowered
