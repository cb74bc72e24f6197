"""Rewrites a lowered kernel into the ops and types that its target has, with the same meaning."""

from __future__ import annotations

from tinycore.codegen.decompose.arithmetic import legalize_arithmetic, needs_legalizing
from tinycore.codegen.decompose.doubles import lower_doubles
from tinycore.codegen.decompose.long_integers import (
    has_long_integers,
    lower_long_integers,
    needs_long_integers,
)
from tinycore.codegen.decompose.narrow import is_foreign, lower_narrow_floats
from tinycore.codegen.decompose.short_integers import is_too_short, lower_short_integers
from tinycore.codegen.decompose.transcendental import expand_transcendentals
from tinycore.ir.dtype import dtypes
from tinycore.ir.graph import toposort
from tinycore.ir.ops import TRANSCENDENTAL
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp

__all__ = ["decompose"]


def decompose(graph: UOp, target: Target) -> UOp:
    """Takes a kernel with vectors and no `index` type, and leaves only what `target` has.

    Afterwards no integer division is by 0 or overflows, and every shift is by less than the width.
    Raises TargetError for what cannot be had.
    """
    nodes = toposort(graph)
    lowered = graph
    types = {node.dtype.scalar for node in nodes}
    if dtypes.float64 in types - target.dtypes:
        lowered = lower_doubles(lowered)
    if any(is_foreign(dtype, target) for dtype in types):
        lowered = lower_narrow_floats(lowered, target)
    if ({node.op for node in nodes} & TRANSCENDENTAL) - target.ops:
        lowered = expand_transcendentals(lowered, target)
    if lowered is not graph or any(needs_legalizing(node, target) for node in nodes):
        lowered = legalize_arithmetic(lowered, target)
    if target.dtypes.issuperset(dtypes.ints):
        return lowered
    if not has_long_integers(target) and any(map(needs_long_integers, toposort(lowered))):
        lowered = lower_long_integers(lowered)
    if any(is_too_short(node.dtype, target) for node in toposort(lowered)):
        lowered = lower_short_integers(lowered, target)
    return lowered
