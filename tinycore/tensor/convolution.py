"""Convolutions and their transposes, in any number of dimensions, each as one contraction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from tinycore.ir.dtype import DType
from tinycore.ir.ops import Ops
from tinycore.ir.shape import Shape, expand, permute, reduce, reshape, shape_of, sized
from tinycore.ir.uop import UOp
from tinycore.symbolic.sizes import canonical, evaluate
from tinycore.tensor.arguments import ShapeError, fixed_size
from tinycore.tensor.host import DTypeLike
from tinycore.tensor.layout import padded
from tinycore.tensor.linear import product_types
from tinycore.tensor.pooling import Pooling
from tinycore.tensor.promotion import result_type, sum_type
from tinycore.tensor.windows import (
    PerAxis,
    margins_of,
    per_axis,
    slides_of,
    window_counts,
    windows,
    with_taps,
)


def _sizes(x: Shape, weight: Shape, groups: int, transposed: bool) -> tuple[int, int, list[int]]:
    """The output and input channels of one group, and the kernel's size."""
    if len(weight) > 2 and len(x) in (len(weight), len(weight) - 1) and groups > 0:
        first, second, *taps = (fixed_size(weight, at, "a kernel") for at in range(len(weight)))
        outputs, inputs = (second, first // groups) if transposed else (first // groups, second)
        if first % groups == 0 and x[-len(taps) - 1] == inputs * groups:
            return outputs, inputs, taps
    raise ShapeError(f"the input {x} and the weight {weight} do not fit, with groups={groups}")


class Convolution(Pooling):
    __slots__ = ()

    def _types(self, others: Sequence[Self], dtype: DTypeLike | None) -> tuple[DType, DType]:
        given = result_type([self, *others])
        return product_types(given, dtype or sum_type(given))

    def _grouped(self, dtype: DType, groups: int, inputs: int, rank: int) -> UOp:
        """As (batch, group, 1, input channel, *places)."""
        batch, places = self._shape[: -rank - 1], self._shape[-rank:]
        return reshape(self.uop.cast(dtype), (*batch, groups, 1, inputs, *places))

    def _weighted(
        self, seen: UOp, kernel: UOp, weight: Self, bias: Self | None, dtype: DType
    ) -> Self:
        """`seen` is (batch, group, output, input, *places, *taps), and `kernel` a part of it."""
        shape, rank = shape_of(seen), weight.ndim - 2
        inputs_axis = len(shape) - 2 * rank - 1
        groups, outputs, inputs = shape[inputs_axis - 2 : inputs_axis + 1]
        kernel = expand(
            reshape(kernel, (groups, outputs, inputs, *[1] * rank, *shape[-rank:])), shape
        )
        node = reduce(seen * kernel, Ops.ADD, [inputs_axis, *range(len(shape) - rank, len(shape))])
        channels = canonical(groups * outputs)
        node = reshape(node, (*shape[: inputs_axis - 2], channels, *shape[-2 * rank : -rank]))
        if bias is None:
            return self._derive(node.cast(dtype), weight)
        if bias._shape != (channels,):
            raise ShapeError(f"the bias {bias._shape} does not fit the weight {weight._shape}")
        node += expand(reshape(bias.uop.cast(node.dtype), (channels, *[1] * rank)), shape_of(node))
        return self._derive(node.cast(dtype), weight, bias)

    def conv2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """The cross-correlation with `weight`, `(outputs, inputs / groups, *kernel)`, in any rank.

        `padding` is one int, one for each axis of the kernel, or two for each from the last axis
        back, as in `(left, right, top, bottom)`. It adds up in `dtype` if one is given.
        """
        outputs, inputs, taps = _sizes(self._shape, weight._shape, groups, transposed=False)
        slides, rank = slides_of(taps, stride, dilation, padding), len(taps)
        counts = window_counts(self._shape, slides)
        working, result = self._types([weight] if bias is None else [weight, bias], dtype)
        x = padded(self._grouped(working, groups, inputs, rank), margins_of(slides, self.ndim + 2))
        seen = windows(x, (*self._shape[: -rank - 1], groups, outputs, inputs), counts, slides)
        return self._weighted(seen, weight.uop.cast(working), weight, bias, result)

    def conv_transpose2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
    ) -> Self:
        """The transpose of `conv2d`, with a `weight` of `(inputs, outputs / groups, *kernel)`.

        `padding` is cut off the result, and `output_padding` is added at the end of each axis.
        """
        outputs, inputs, taps = _sizes(self._shape, weight._shape, groups, transposed=True)
        slides, rank = slides_of(taps, stride, dilation, padding), len(taps)
        extras = per_axis("output_padding", output_padding, rank, 0)
        working, result = self._types([weight] if bias is None else [weight, bias], None)
        front = (*self._shape[: -rank - 1], groups, outputs, inputs)
        seen = with_taps(self._grouped(working, groups, inputs, rank), front, slides)
        for axis, (slide, extra) in enumerate(zip(slides, extras), len(front)):
            length = canonical(slide.covered(shape_of(seen)[axis]) + extra)
            if evaluate(length) <= max(slide.before + slide.after, 0):
                raise ShapeError(
                    f"the padding {padding} leaves no output of the input {self._shape} and the "
                    f"weight {weight._shape}"
                )
            spread = (axis, length, slide.stride, axis + rank, slide.dilation)
            seen = sized(Ops.SPREAD, working, (seen,), spread)
        cuts = [(-slide.before, -slide.after) for slide in slides]
        seen = padded(seen, [(0, 0)] * len(front) + cuts + [(0, 0)] * rank)
        kernel = reshape(weight.uop.cast(working), (groups, inputs, outputs, *taps))
        kernel = permute(kernel, [0, 2, 1, *range(3, 3 + rank)])
        return self._weighted(seen, kernel, weight, bias, result)
