"""Basic indexing as movement ops: ints, slices, None and Ellipsis, any of them with Variables.

Fixed slice bounds are clamped as in Python. Symbolic ones are not, so that `x[pos : pos + n]` has
the size `n`: their present values must fit. A jitted function checks that again before each replay.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tinycore.ir.shape import Shape, flip, reshape, shape_of, shrink, window
from tinycore.ir.uop import Size, UOp
from tinycore.symbolic.bounds import highest
from tinycore.symbolic.sizes import always_at_most, canonical, ceil_div, clamp, evaluate, maximum
from tinycore.tensor.arguments import as_size

Span = tuple[Size, Size]
"""A start and a length."""


def is_basic(key: Any) -> bool:
    """Whether `x[key]` is a view."""
    return all(
        part is None
        or part is Ellipsis
        or (isinstance(part, int | np.integer | slice | UOp) and not isinstance(part, bool))
        for part in (key if isinstance(key, tuple) else (key,))
    )


def take_spans(node: UOp, spans: list[Span]) -> UOp:
    """A shrink, after checking that the present values of its Variables keep it inside `node`."""
    shape = shape_of(node)
    for axis, (size, (start, length)) in enumerate(zip(shape, spans)):
        first, count = evaluate(start), evaluate(length)
        if first < 0 or count < 0 or first + count > evaluate(size):
            raise IndexError(
                f"positions {first} to {first + count} are out of range for axis {axis} of "
                f"the shape {shape}"
            )
    return shrink(node, spans)


def _from_front(position: Size, size: Size) -> Size:
    """`position + size` where it is negative, and `position` elsewhere."""
    return canonical(position - size * clamp(position, -1, 0))


def _position(given: Any, axis: int, shape: Shape) -> Size:
    position, size = as_size(given), shape[axis]
    fits = always_at_most(-size, position) and always_at_most(position + 1, size)
    if not fits and not -evaluate(size) <= evaluate(position) < evaluate(size):
        raise IndexError(f"index {position} is out of range for axis {axis} of the shape {shape}")
    return _from_front(position, size)


def _boundary(given: Any, default: Size, size: Size, offset: int) -> Size:
    """A slice's bound as the number of elements before it. Going backwards, `offset` is 1."""
    if given is None:
        return default
    bound = as_size(given)
    if isinstance(bound, int):
        return clamp(canonical(bound + offset + (size if bound < 0 else 0)), 0, size)
    # A bound that can have either sign counts from the front, or no length would be simple.
    return canonical((_from_front(bound, size) if highest(bound) <= 0 else bound) + offset)


def _span(part: slice, size: Size) -> tuple[Span, int]:
    step = 1 if part.step is None else as_size(part.step)
    if isinstance(step, UOp):
        raise TypeError(f"the step of a slice is an int, not the symbolic {step}")
    if step == 0:
        raise ValueError("the step of a slice cannot be zero")
    first, last = (part.start, part.stop) if step > 0 else (part.stop, part.start)
    low, high = _boundary(first, 0, size, step < 0), _boundary(last, size, size, step < 0)
    return (low, maximum(canonical(high - low), 0)), step


def sliced(node: UOp, key: Any) -> UOp:
    """`node[key]`, for a basic key."""
    shape = shape_of(node)
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, part in enumerate(parts) if part is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    used = sum(part is not None for part in parts) - len(ellipses)
    if used > len(shape):
        raise IndexError(f"{used} indexes are too many for the shape {shape}")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - used)

    spans: list[Span] = []
    steps: list[tuple[int, Size, int]] = []
    result: list[Size] = []
    for part in parts:
        axis = len(spans)
        if part is None:
            result.append(1)
        elif isinstance(part, slice):
            span, step = _span(part, shape[axis])
            spans.append(span)
            result.append(ceil_div(span[1], abs(step)))
            steps.append((axis, result[-1], step))
        else:
            spans.append((_position(part, axis, shape), 1))
    node = flip(take_spans(node, spans), [axis for axis, _, step in steps if step < 0])
    for axis, count, step in steps:
        if count != spans[axis][1]:
            node = window(node, axis, count, min(abs(step), highest(spans[axis][1])))
    return reshape(node, result)
