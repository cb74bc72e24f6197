"""Reading the sizes and axes that users pass, and the errors for those that do not fit."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from tinycore.ir.dtype import index
from tinycore.ir.shape import Shape, expand, reshape, shape_of
from tinycore.ir.uop import Size, UOp
from tinycore.symbolic.bounds import lowest
from tinycore.symbolic.sizes import canonical, evaluate, maximum

Axes = int | Sequence[int] | None


# Each error is of the type that NumPy raises and of the type that PyTorch raises.


class ShapeError(ValueError, RuntimeError):
    """Shapes or sizes do not fit the operation."""


class AxisError(ShapeError, IndexError):
    """An axis is missing, repeated, or empty where it cannot be."""


class DTypeError(TypeError, RuntimeError):
    """The operation is not defined for a dtype."""


def as_size(size: Any) -> Size:
    """An int, or the canonical form of an expression of Variables."""
    if type(size) is int:
        return size
    if isinstance(size, UOp) and size.dtype is index:
        return canonical(size)
    try:
        return operator.index(size)
    except TypeError:
        raise TypeError(f"a size or position is an int or a Variable, not {size!r}") from None


def as_length(size: Any) -> Size:
    """A size that is negative for no value of its Variables."""
    size = as_size(size)
    if lowest(size) >= 0:
        return size
    if evaluate(size) < 0:
        raise ShapeError(f"a size cannot be negative, as {size} is")
    return maximum(size, 0)


def unpacked(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The items of `f(2, 3)` and of `f((2, 3))` alike."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list | range):
        return tuple(arguments[0])
    return tuple(arguments)


def as_shape(arguments: Sequence[Any]) -> Shape:
    return tuple([as_length(size) for size in unpacked(arguments)])


def axis_of(axis: int, shape: Shape, added: int = 0) -> int:
    """`axis` counted from the front, once `added` axes are there. A scalar has the axis 0."""
    rank, axis = max(len(shape) + added, 1), operator.index(axis)
    if not -rank <= axis < rank:
        raise AxisError(
            f"axis {axis} is out of range for the shape {shape}; use {-rank} to {rank - 1}"
        )
    return axis % rank


def axes_of(axes: Axes, shape: Shape) -> tuple[int, ...]:
    """Distinct axes counted from the front. None means all."""
    if axes is None:
        return tuple(range(len(shape)))
    found = tuple([axis_of(axis, shape) for axis in unpacked([axes])])
    if len(set(found)) != len(found):
        raise AxisError(f"{axes} names an axis of the shape {shape} twice")
    return found if shape else ()


def fixed_size(shape: Shape, axis: int, operation: str) -> int:
    """The size of an axis that `operation` needs to be an int."""
    if not shape:
        raise AxisError(f"{operation} needs a tensor with at least one axis")
    size = shape[axis]
    if isinstance(size, UOp):
        raise ShapeError(f"{operation} needs a fixed size, but axis {axis} of {shape} is symbolic")
    return size


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = max(shapes, key=len)
    for shape in shapes:
        if not shape or shape == result:
            continue
        merged = list(result)
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if merged[axis] == 1:
                merged[axis] = size
            elif size != 1 and size != merged[axis]:
                raise ShapeError(
                    f"the shapes {' and '.join(map(str, shapes))} cannot be broadcast together"
                )
        result = tuple(merged)
    return result


def broadcast_to(node: UOp, shape: Shape) -> UOp:
    """`node` repeated to fill `shape`, after dropping any extra axes of 1 in front."""
    own = given = shape_of(node)
    while len(own) > len(shape) and own[0] == 1:
        own = own[1:]
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1])):
        raise ShapeError(f"the shape {given} cannot be broadcast to {shape}")
    return expand(reshape(node, own), shape)
