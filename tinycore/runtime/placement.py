"""Where the elements of a tensor on several devices lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tinycore.ir.shape import Shape


class Split(NamedTuple):
    """Device `i` has the positions of `axis` from `bounds[i]` to below `bounds[i + 1]`."""

    axis: int
    bounds: tuple[int, ...]

    @staticmethod
    def evenly(axis: int, size: int, parts: int) -> Split:
        """The first parts get one more if `size` does not divide."""
        each, more = divmod(size, parts)
        return Split(axis, tuple([i * each + min(i, more) for i in range(parts + 1)]))

    def span(self, part: int) -> tuple[int, int]:
        """The start and the length."""
        return self.bounds[part], self.bounds[part + 1] - self.bounds[part]


Layout = Split | None
"""With None, each device has the whole tensor."""


@dataclass(frozen=True)
class Placement:
    """The arg of a COPY or a CONTIGUOUS whose result is to have this layout."""

    layout: Layout


def part_shape(shape: Shape, layout: Layout, part: int) -> Shape:
    if layout is None:
        return shape
    return (*shape[: layout.axis], layout.span(part)[1], *shape[layout.axis + 1 :])
