"""The geometry of sliding windows, which convolutions and pools share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from tinycore.ir.shape import Shape, expand, reshape, shape_of, window
from tinycore.ir.uop import Size, UOp
from tinycore.symbolic.sizes import canonical, clamp, evaluate, maximum
from tinycore.tensor.arguments import ShapeError, unpacked
from tinycore.tensor.layout import Margins

PerAxis = int | Sequence[int]


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def stops(self, size: Size, ceil_mode: bool = False) -> Size:
        """The number of windows. With `ceil_mode` the last may overhang, but not start outside."""
        room = size + self.before + self.after - self.reach
        if not ceil_mode:
            return canonical(room // self.stride + 1)
        last = (room + self.stride - 1) // self.stride
        is_beyond = clamp(canonical(last * self.stride - size - self.before + 1), 0, 1)
        return canonical(last + 1 - is_beyond)

    def covered(self, count: Size) -> Size:
        """The length that `count` windows cover, padding included."""
        return canonical((count - 1) * self.stride + self.reach)


def _ints(name: str, given: PerAxis) -> list[int]:
    try:
        return [operator.index(value) for value in unpacked([given])]
    except TypeError:
        raise TypeError(f"{name} is an int or a tuple of ints, not {given!r}") from None


def per_axis(name: str, given: PerAxis, rank: int, least: int) -> tuple[int, ...]:
    values = tuple(_ints(name, given))
    values *= rank if len(values) == 1 else 1
    if len(values) != rank or any(value < least for value in values):
        raise ShapeError(f"{name} takes one or {rank} ints of at least {least}, not {given}")
    return values


def slides_of(
    taps: Sequence[int], stride: PerAxis, dilation: PerAxis, padding: PerAxis
) -> list[Slide]:
    """`padding` is one int, one for each axis, or two for each from the last axis back."""
    rank, amounts = len(taps), _ints("padding", padding)
    if len(amounts) == 2 * rank:
        before, after = amounts[-2::-2], amounts[::-2]
    elif len(amounts) in (1, rank):
        before = after = amounts * (rank // len(amounts))
    else:
        raise ShapeError(f"padding takes one, {rank} or {2 * rank} ints, not {padding}")
    strides, dilations = (
        per_axis("stride", stride, rank, 1),
        per_axis("dilation", dilation, rank, 1),
    )
    return list(
        map(Slide, per_axis("the kernel size", taps, rank, 1), strides, dilations, before, after)
    )


def window_counts(shape: Shape, slides: Sequence[Slide], ceil_mode: bool = False) -> Shape:
    """How many windows fit along each of the last axes."""
    counts = [x.stops(size, ceil_mode) for x, size in zip(slides, shape[-len(slides) :])]
    if len(shape) < len(slides) or any(evaluate(count) < 1 for count in counts):
        kernel = tuple([slide.reach for slide in slides])
        raise ShapeError(f"a window of {kernel} does not fit the shape {shape} with its padding")
    return tuple([maximum(count, 0) for count in counts])


def margins_of(slides: Sequence[Slide], rank: int) -> Margins:
    return [(0, 0)] * (rank - len(slides)) + [(slide.before, slide.after) for slide in slides]


def with_taps(node: UOp, front: Shape, slides: Sequence[Slide]) -> UOp:
    """`node` with its leading axes expanded to `front`, and repeated along new axes of taps."""
    shape = shape_of(node)
    node = reshape(node, (*shape, *[1] * len(slides)))
    return expand(node, (*front, *shape[len(front) :], *[slide.taps for slide in slides]))


def windows(node: UOp, front: Shape, counts: Shape, slides: Sequence[Slide]) -> UOp:
    """The windows of a padded `node`, in the shape `(*front, *counts, *taps)`."""
    node = with_taps(node, front, slides)
    for axis, (count, slide) in enumerate(zip(counts, slides), len(front)):
        node = window(node, axis, count, slide.stride, axis + len(slides), slide.dilation)
    return node
