"""Tensors put together from others: padded, joined, repeated, rolled and masked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from tinycore.ir.dtype import Scalar, dtypes, index
from tinycore.ir.shape import Shape, expand, iota, pad, reshape, shape_of, shrink
from tinycore.ir.uop import TRUE, Size, UOp
from tinycore.symbolic.sizes import always_at_most, canonical, clamp, evaluate, maximum, minimum
from tinycore.tensor import layout
from tinycore.tensor.arguments import (
    Axes,
    AxisError,
    DTypeError,
    ShapeError,
    as_length,
    as_shape,
    as_size,
    axes_of,
    axis_of,
    replaced,
    unpacked,
)
from tinycore.tensor.elementwise import operand_node
from tinycore.tensor.formulas import equal
from tinycore.tensor.movement import SizesLike
from tinycore.tensor.promotion import result_type
from tinycore.tensor.reductions import Reductions

Padding = Sequence[Size] | Sequence[tuple[Size, Size] | None]
_PAD_MODES = ("constant", "reflect", "replicate", "circular")


def _margins(padding: Sequence[Any], shape: Shape) -> layout.Margins:
    if any(entry is None or isinstance(entry, Sequence) for entry in padding):
        pairs = [(0, 0) if entry is None else entry for entry in padding]
    else:
        pairs = [padding[at : at + 2] for at in range(0, len(padding), 2)][::-1]
        pairs = [(0, 0)] * (len(shape) - len(pairs)) + pairs
    if len(pairs) != len(shape) or not all(isinstance(x, Sequence) and len(x) == 2 for x in pairs):
        raise ShapeError(f"the padding {padding} is not in pairs for the axes of the shape {shape}")
    return [(as_size(before), as_size(after)) for before, after in pairs]


class Assembly(Reductions):
    __slots__ = ()

    def pad(self, padding: Padding, mode: str = "constant", value: Scalar = 0.0) -> Self:
        """With margins added, or cut off where they are negative.

        `padding` is flat from the last axis back, `(left, right, top, bottom, ...)`, or has a
        `(before, after)` or None for each axis. `mode` is "constant", which fills with `value`,
        "reflect", "replicate" or "circular".
        """
        if mode not in _PAD_MODES:
            raise ValueError(f"the mode of pad is one of {_PAD_MODES}, not {mode!r}")
        margins, fill = _margins(padding, self._shape), self._known(value)
        if mode != "constant":
            return self._derive(layout.padded_from_itself(self.uop, margins, mode))
        if not isinstance(fill, int | float):
            raise TypeError(f"the value to pad with is a number, not a {type(value).__name__}")
        if fill == 0 and math.copysign(1, fill) > 0:
            return self._derive(layout.padded(self.uop, margins))
        dtype = result_type([self, fill])
        return self._derive(
            layout.padded(self.uop.cast(dtype), margins, operand_node(fill, dtype, ()))
        )

    def pad_to(self, shape: SizesLike, *args: Size | None, value: Scalar = 0) -> Self:
        """With `value` added at the end of each axis, up to `shape`. None keeps an axis."""
        own, wanted = self._shape, unpacked((shape, *args))
        sizes = [size if new is None else as_length(new) for size, new in zip(own, wanted)]
        if len(wanted) != len(own) or any(evaluate(a) > evaluate(b) for a, b in zip(own, sizes)):
            raise ShapeError(f"the shape {own} cannot be padded to {wanted}")
        if all(map(always_at_most, own, sizes)):
            return self.pad([(0, canonical(b - a)) for a, b in zip(own, sizes)], value=value)
        # Only the present sizes are known to fit. A shrink has every replay check that again.
        spans = [(0, size) for size in sizes]
        is_own = pad(shrink(expand(TRUE, sizes), [(0, size) for size in own]), spans)
        dtype = self._dtype if value == 0 else result_type([self, value])
        return self._derive(is_own.where(pad(self.uop.cast(dtype), spans), value))

    @staticmethod
    def _listed(*arguments: Any) -> list[Any]:
        """The tensors of `a.cat(b)`, `a.cat([b])` and `Tensor.cat([a, b])` alike."""
        tensors = [tensor for argument in arguments for tensor in unpacked([argument])]
        if not tensors:
            raise ShapeError("at least one tensor is needed")
        for tensor in tensors:
            if not isinstance(tensor, Assembly):
                raise TypeError(f"expected tensors, not a {type(tensor).__name__}")
        return tensors

    def cat(self, *args: Self, dim: int = 0) -> Self:
        """This tensor and `args` end to end along the axis `dim`."""
        first, *_ = tensors = Assembly._listed(self, *args)
        shape, dtype = first._shape, result_type(tensors)
        axis = axis_of(dim, shape)
        for tensor in tensors:
            other = tensor._shape
            if not 0 < len(shape) == len(other) or replaced(other, axis) != replaced(shape, axis):
                raise ShapeError(f"the shapes {shape} and {other} cannot be joined on axis {dim}")
        return first._derive(layout.joined([x.uop.cast(dtype) for x in tensors], axis), *tensors)

    def stack(self, *args: Self, dim: int = 0) -> Self:
        """This tensor and `args`, all of one shape, along a new axis `dim`."""
        first, *_ = tensors = Assembly._listed(self, *args)
        shape, dtype = first._shape, result_type(tensors)
        axis = axis_of(dim, shape, added=1)
        for tensor in tensors:
            if tensor._shape != shape:
                raise ShapeError(f"the shapes {shape} and {tensor._shape} cannot be stacked")
        parts = [reshape(x.uop.cast(dtype), (*shape[:axis], 1, *shape[axis:])) for x in tensors]
        return first._derive(layout.joined(parts, axis), *tensors)

    def repeat(self, repeats: Size | Sequence[Size], *args: Size) -> Self:
        """Tiled `repeats` times along each of the last axes. Extra counts add axes in front."""
        counts = as_shape((repeats, *args))
        node = reshape(self.uop, (1,) * (len(counts) - self.ndim) + self._shape)
        for axis, count in enumerate(counts, len(shape_of(node)) - len(counts)):
            node = layout.repeated(node, axis, count, interleave=False)
        return self._derive(node)

    def repeat_interleave(self, repeats: Size, dim: int | None = None) -> Self:
        """Each element `repeats` times in a row along `dim`, or in the flattened tensor."""
        node = self.uop if dim is not None and self._shape else reshape(self.uop, [self.numel()])
        axis = axis_of(dim or 0, self._shape)
        return self._derive(layout.repeated(node, axis, as_length(repeats), interleave=True))

    def roll(self, shifts: Size | Sequence[Size], dims: Axes = None) -> Self:
        """Rotated towards the end of each of `dims`, or of the flattened tensor."""
        amounts, axes = unpacked([shifts]), unpacked([0 if dims is None else dims])
        if len(amounts) != len(axes):
            raise ShapeError(f"the shifts {shifts} do not pair up with the axes {dims}")
        node = self.uop if dims is not None and self._shape else reshape(self.uop, [self.numel()])
        for amount, dim in zip(map(as_size, amounts), axes):
            axis = axis_of(dim, self._shape)
            size = shape_of(node)[axis]
            if size != 0 and (tail := canonical(amount % size)) != 0:
                head = size - tail
                parts = [layout.part(node, axis, head, tail), layout.part(node, axis, 0, head)]
                node = layout.joined(parts, axis)
        return self._derive(reshape(node, self._shape))

    def meshgrid(self, *args: Self, indexing: str = "ij") -> tuple[Self, ...]:
        """Each of these vectors repeated over their grid. "xy" swaps the first two axes."""
        if indexing not in ("ij", "xy"):
            raise ValueError(f"indexing is 'ij' or 'xy', not {indexing!r}")
        tensors = Assembly._listed(self, *args)
        if any(tensor.ndim > 1 for tensor in tensors):
            raise ShapeError(f"meshgrid takes vectors, not the shapes {[x.shape for x in tensors]}")
        axes = list(range(len(tensors)))
        if indexing == "xy":
            axes[:2] = axes[:2][::-1]
        shape = [tensors[axis].numel() for axis in axes]
        return tuple(
            x._derive(expand(reshape(x.uop, replaced([1] * len(axes), axis, x.numel())), shape))
            for x, axis in zip(tensors, axes)
        )

    def _above_diagonal(self) -> UOp:
        """Each element's column less its row."""
        if self.ndim < 2:
            raise AxisError(f"a triangle needs two axes, but the shape is {self._shape}")
        return iota(self._shape, self.ndim - 1) - iota(self._shape, self.ndim - 2)

    def tril(self, diagonal: Size = 0) -> Self:
        """With zeros above a diagonal of the last two axes; 1 is the one over the main one."""
        return self._derive((self._above_diagonal() <= as_size(diagonal)).where(self.uop, 0))

    def triu(self, diagonal: Size = 0) -> Self:
        """With zeros below a diagonal of the last two axes; 1 is the one over the main one."""
        return self._derive((self._above_diagonal() >= as_size(diagonal)).where(self.uop, 0))

    def diag(self) -> Self:
        """The square matrix with this vector on its diagonal, or this matrix's diagonal."""
        if self.ndim == 2:
            return self.diagonal()
        if self.ndim != 1:
            raise ShapeError(f"diag takes a vector or a matrix, not the shape {self._shape}")
        shape = self._shape * 2
        return self._derive(equal(iota(shape, 0), iota(shape, 1)).where(expand(self.uop, shape), 0))

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """A copy of a diagonal of the axes `dim1` and `dim2`, on a last axis that replaces them."""
        first, second = axes_of((dim1, dim2), self._shape)
        rows, columns, shift = self._shape[first], self._shape[second], as_size(offset)
        top, left = clamp(-shift, 0, rows), clamp(shift, 0, columns)
        length = maximum(minimum(canonical(rows - top), canonical(columns - left)), 0)
        square = layout.part(layout.part(self.uop, first, top, length), second, left, length)
        return self._derive(layout.diagonal_of(square, first, second))

    def one_hot(self, num_classes: Size) -> Self:
        """A new last axis that is 1 at each label and 0 elsewhere; all 0 for one out of range."""
        if not dtypes.is_int(self._dtype):
            raise DTypeError(f"one_hot takes integer labels, not {self._dtype}")
        shape = (*self._shape, as_length(num_classes))
        labels = reshape(self.uop.cast(dtypes.int64).cast(index), (*self._shape, 1))
        is_label = equal(expand(labels, shape), iota(shape, self.ndim))
        return self._derive(is_label.cast(dtypes.default_int))
