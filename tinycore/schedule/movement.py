"""Movement ops as index arithmetic: from a position in an op's result to one in its source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from tinycore.ir.ops import Ops
from tinycore.ir.shape import NO_TAP, Shape, shape_of, sizes_of, spans_of
from tinycore.ir.uop import TRUE, Size, UOp, as_node, const
from tinycore.symbolic.bounds import highest
from tinycore.symbolic.masks import conjoin
from tinycore.symbolic.simplify import simplify
from tinycore.symbolic.sizes import max_shape, product

Position = tuple[UOp, ...]


def flatten(position: Sequence[Size], shape: Sequence[Size]) -> UOp:
    """The row-major offset of `position`."""
    flat: UOp = const(0)
    for at, size in zip(position, shape):
        flat = flat * size + at
    return simplify(flat)


def inside(position: Sequence[UOp], shape: Sequence[Size]) -> UOp:
    """The mask of positions that lie within `shape`."""
    return conjoin(*(simplify((at >= 0) & (at < size)) for at, size in zip(position, shape)))


def reshape_groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same elements. Axes of 1 are left out."""
    left = [axis for axis, size in enumerate(old) if size != 1]
    right = [axis for axis, size in enumerate(new) if size != 1]
    while left or right:
        i = j = 1
        while i < len(left) or j < len(right):
            have, want = product(old[a] for a in left[:i]), product(new[a] for a in right[:j])
            if have == want:
                break
            if i < len(left) and (j >= len(right) or highest(have) <= highest(want)):
                i += 1
            else:
                j += 1
        yield left[:i], right[:j]
        left, right = left[i:], right[j:]


def only_splits_or_merges(node: UOp) -> bool:
    """Whether splitting ranges can rid a reshape of division, as for (4, 6) to (8, 3)."""
    old, new = max_shape(shape_of(node.src[0])), max_shape(shape_of(node))
    cuts = sorted({math.prod(shape[axis:]) for shape in (old, new) for axis in range(len(shape))})
    return all(small and large % small == 0 for small, large in itertools.pairwise(cuts))


def _through_reshape(position: Position, old: Shape, new: Shape) -> list[UOp]:
    found = [const(0)] * len(old)
    for old_axes, new_axes in reshape_groups(old, new):
        flat = flatten([position[axis] for axis in new_axes], [new[axis] for axis in new_axes])
        for axis in reversed(old_axes[1:]):
            found[axis], flat = flat % old[axis], flat // old[axis]
        if old_axes:
            found[old_axes[0]] = flat
    return found


def source_position(node: UOp, position: Position) -> tuple[Position, UOp]:
    """Where movement op `node` reads for `position`, and the mask outside which it gives 0."""
    old = shape_of(node.src[0])
    found, mask = list(position), TRUE
    match node.op:
        case Ops.RESHAPE:
            found = _through_reshape(position, old, shape_of(node))
        case Ops.PERMUTE:
            found = [position[node.arg.index(axis)] for axis in range(len(old))]
        case Ops.EXPAND:
            found = [const(0) if size == 1 else at for at, size in zip(position, old)]
        case Ops.FLIP:
            for axis in node.arg:
                found[axis] = old[axis] - 1 - position[axis]
        case Ops.SHRINK:
            found = [at + start for at, (start, _) in zip(position, spans_of(node))]
        case Ops.PAD:
            for axis, (before, length) in enumerate(spans_of(node)):
                if (before, length) != (0, old[axis]):
                    found[axis] = position[axis] - before
                    mask = conjoin(mask, inside([found[axis]], [old[axis]]))
        case Ops.WINDOW | Ops.SPREAD:
            axis, _, step, tap, dilation = node.arg
            offset = as_node(0 if tap == NO_TAP else position[tap] * dilation)
            if node.op is Ops.WINDOW:
                found[axis] = position[axis] * sizes_of(node)[2] + offset
            else:
                scaled = position[axis] - offset
                found[axis] = scaled // step
                mask = conjoin(inside([found[axis]], [old[axis]]), simplify(scaled % step < 1))
    return tuple(map(simplify, found)), mask
