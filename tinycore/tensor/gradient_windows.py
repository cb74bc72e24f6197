"""Faster gradients of the inputs of convolutions and pools.

The plain rules give `sum(spread(g * w))`: the mask of the spread stands between the product and the
sum, so it is no contraction, and with a stride most of its terms are zeros.
"""

from __future__ import annotations

from tinycore.ir.ops import Ops
from tinycore.ir.pattern import PatternMatcher
from tinycore.ir.shape import NO_TAP, expand, pad, permute, reshape, shape_of, shrink, spans_of
from tinycore.ir.uop import UOp
from tinycore.tensor.gradient_rules import Gradients, Step, grown_axes, node_of, summed

rules = PatternMatcher()

_WINDOWS = (Ops.WINDOW, Ops.SPREAD)


def _peeled(gradient: UOp) -> tuple[UOp, list[UOp]]:
    """What is under the windows and margins of `gradient`, and those, the innermost first."""
    steps: list[UOp] = []
    while gradient.op in (*_WINDOWS, Ops.PAD, Ops.SHRINK):
        steps.insert(0, gradient)
        gradient = gradient.src[0]
    return gradient, steps


def _moved_axes(step: UOp) -> set[int]:
    if step.op in _WINDOWS:
        return {step.arg[0]}
    pairs = zip(spans_of(step), shape_of(step.src[0]))
    return {axis for axis, (span, size) in enumerate(pairs) if span != (0, size)}


def _applied(step: UOp, x: UOp) -> UOp:
    return step.with_src((x, *step.src[1:]))


def _resized(x: UOp, axis: int, length: int) -> UOp:
    spans = [(0, length if at == axis else size) for at, size in enumerate(shape_of(x))]
    return (pad if length > shape_of(x)[axis] else shrink)(x, spans)


def _side_by_side(spread: UOp, x: UOp) -> UOp | None:
    """The sum over the taps of a spread of `x`, if its windows do not overlap: that is no sum."""
    (axis, length, step, tap, dilation), shape = spread.arg, list(shape_of(x))
    count, taps = shape[axis], shape[tap]
    if not (isinstance(count, int) and isinstance(taps, int)) or length is None:
        return None
    if dilation != 1 or taps > step:
        return None
    order = [at for at in range(len(shape)) if at != tap]
    order.insert(order.index(axis) + 1, tap)
    shape[axis], shape[tap] = count * step, 1
    return _resized(reshape(permute(_resized(x, tap, step), order), shape), axis, length)


@rules.rule(node_of(Ops.EXPAND))
def strided_windows(ctx: Step, node: UOp) -> Gradients | None:
    """Sum over the channels before the spread, and over the taps only where windows overlap."""
    x, steps = _peeled(ctx.gradient)
    if not steps or any(step.op is not Ops.SPREAD for step in steps):
        return None
    axes, used = grown_axes(node), [at for step in steps for at in (step.arg[0], step.arg[3])]
    if all(step.arg[2] == 1 for step in steps) or NO_TAP in used or len(set(used)) < len(used):
        return None
    x = summed(x, [axis for axis in axes if axis not in used])
    for step in steps:
        tiled = _side_by_side(step, x) if step.arg[3] in axes else None
        x = _applied(step, x) if tiled is None else tiled
    return (summed(x, axes),)


@rules.rule(node_of(Ops.EXPAND))
def windows_of_a_product(ctx: Step, node: UOp) -> Gradients | None:
    """sum(spread(g * w)) -> sum(spread(g) * w), where `w` is the same in every window."""
    product, steps = _peeled(ctx.gradient)
    if product.op is not Ops.MUL or not any(step.op in _WINDOWS for step in steps):
        return None
    moved = set[int]().union(*map(_moved_axes, steps))
    for moving, fixed in (product.src, product.src[::-1]):
        if fixed.op is not Ops.EXPAND or not shape_of(moving):
            continue
        if all(shape_of(fixed.src[0])[axis] == 1 for axis in moved):
            for step in steps:
                moving = _applied(step, moving)
            return (summed(moving * expand(fixed.src[0], shape_of(node)), grown_axes(node)),)
    return None
