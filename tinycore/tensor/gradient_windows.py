"""The gradient rule that keeps a convolution's input gradient a contraction.

The plain rules give `sum(spread(g * w))`, with the mask of the spread between the product and the
sum. This rule moves the spread out of the way, into a factor or past the sum.
"""

from __future__ import annotations

from tinycore.ir.ops import Ops
from tinycore.ir.pattern import PatternMatcher
from tinycore.ir.shape import expand, shape_of, spans_of
from tinycore.ir.uop import UOp
from tinycore.tensor.gradient_rules import Gradients, Step, grown_axes, node_of, summed

rules = PatternMatcher()

_WINDOWS = (Ops.WINDOW, Ops.SPREAD)


def _moved_axes(step: UOp) -> set[int]:
    if step.op in _WINDOWS:
        return {step.arg[0]}
    pairs = zip(spans_of(step), shape_of(step.src[0]))
    return {axis for axis, (span, size) in enumerate(pairs) if span != (0, size)}


def _applied(steps: list[UOp], x: UOp) -> UOp:
    for step in reversed(steps):
        x = step.with_src((x, *step.src[1:]))
    return x


@rules.rule(node_of(Ops.EXPAND))
def sum_of_spread_products(ctx: Step, node: UOp) -> Gradients | None:
    product, steps = ctx.gradient, []
    while product.op in (*_WINDOWS, Ops.PAD, Ops.SHRINK):
        steps.append(product)
        product = product.src[0]
    windows = [step for step in steps if step.op in _WINDOWS]
    if product.op is not Ops.MUL or not windows:
        return None
    moved, axes = set().union(*map(_moved_axes, steps)), grown_axes(node)
    channels = set(axes) - moved - {step.arg[3] for step in windows}
    if steps == windows and any(step.op is Ops.SPREAD and step.arg[2] > 1 for step in steps):
        # Most of a strided spread is zeros, which a contraction would multiply.
        spread = _applied(steps, summed(product, sorted(channels)))
        return (summed(spread, sorted(set(axes) - channels)),)
    for moving, fixed in (product.src, product.src[::-1]):
        if fixed.op is not Ops.EXPAND or not shape_of(moving):
            continue
        if all(shape_of(fixed.src[0])[axis] == 1 for axis in moved):
            fixed = expand(fixed.src[0], shape_of(node))
            return (summed(_applied(steps, moving) * fixed, axes),)
    return None
