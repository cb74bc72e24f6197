"""Positions in images: a tensor's, the masks that the border makes idle, and plain addresses."""

from __future__ import annotations

import math
from collections.abc import Collection

from tinycore.ir.dtype import dtypes
from tinycore.ir.graph import rebuild, toposort
from tinycore.ir.image import (
    LANES,
    ROW,
    image_holding,
    image_node,
    image_of,
    is_image_access,
    sides_of,
)
from tinycore.ir.loops import kind_of, load, make_range, store
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.uop import UOp
from tinycore.schedule.fusion import DEEP_CONTRACTION, SHORT_FOLD
from tinycore.schedule.movement import Position, flatten, inside
from tinycore.symbolic.affine import affine, build, combine
from tinycore.symbolic.bounds import bounds
from tinycore.symbolic.masks import as_limit, clauses, conjoin
from tinycore.symbolic.simplify import simplify


def image_address(slot: int, texels: UOp, position: Position) -> tuple[UOp, UOp]:
    """The IMAGE of a TEXELS node, and where in it the element at `position` is."""
    y, along = (
        flatten([position[axis] for axis in axes], sizes)
        for axes, sizes in zip(texels.arg, sides_of(texels))
    )
    return image_node(image_holding(texels, slot)), combine([(y, ROW), (along, 1)])


def coordinates(position: UOp) -> tuple[UOp, UOp]:
    """(the element along its row, the row). Either may be negative."""
    terms, constant = affine(position)
    rows = {atom: (k + ROW // 2) // ROW for atom, k in terms.items()}
    y = build(rows, (constant + ROW // 2) // ROW)
    return combine([(position, 1), (y, -ROW)]), y


def _is_outside_unless(clause: UOp, coordinate: UOp, size: int) -> bool:
    """Whether `coordinate` is beyond 0 to `size` wherever `clause` fails."""
    if (limit := as_limit(clause)) is None or not (terms := affine(limit[0]).terms):
        return False
    atom, k = next(iter(terms.items()))
    scale = affine(coordinate).terms.get(atom, 0) // k
    low, high = bounds(combine([(coordinate, 1), (limit[0], -scale)], scale * limit[1]))
    return low >= size if scale > 0 else scale < 0 and high < 0


def without_border_masks(graph: UOp) -> UOp:
    """A load at `x - 1` under the mask `0 < x` needs none: the border gives 0 there anyway."""

    def visit(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is not Ops.LOAD or not is_image_access(node):
            return node.with_src(src)
        image = image_of(src[0])
        sides = list(zip(coordinates(src[1]), (image.width * LANES, image.height)))
        needed = (x for x in clauses(src[2]) if not any(_is_outside_unless(x, *s) for s in sides))
        return load(src[0], src[1], conjoin(*needed))

    return rebuild(graph, visit)


def gains_from_images(graph: UOp) -> bool:
    """Whether a kernel writes an image, or is one nest of fixed sizes around a short fold.

    Any other is better off with its target's own schedule, on the images' memory.
    """
    if graph.op is not Ops.END or graph.src[0].op is not Ops.STORE:
        return False
    if is_image_access(graph.src[0]):
        return True
    nodes = toposort(graph)
    loops, folds = ([x for x in nodes if x.op is op] for op in (Ops.RANGE, Ops.FOLD))
    if len(folds) != 1 or any(x.op is Ops.SCRATCH for x in nodes):
        return False
    if any(kind_of(x) is not RangeKind.LOOP or x.src[0].op is not Ops.CONST for x in loops):
        return False
    most = DEEP_CONTRACTION if folds[0].src[0].op is Ops.MUL else SHORT_FOLD
    return math.prod(x.src[0].arg for x in folds[0].src[1:]) <= most


def images_as_buffers(graph: UOp, kept: Collection[UOp] = ()) -> UOp:
    """An unscheduled kernel on the memory that its images are views of, but for those `kept`."""

    def visit(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is Ops.RANGE and kind_of(node) is RangeKind.UNROLL and not kept:
            return make_range(src[0], node.arg[0])
        if not is_image_access(node) or node.src[0] in kept:
            return node.with_src(src)
        image, memory, (along, y) = image_of(src[0]), src[0].src[0], coordinates(src[1])
        position = y * (image.pitch // image.dtype.itemsize) + along
        if node.op is Ops.STORE:
            return store(memory, position, src[2].cast(image.dtype), src[3])
        within = inside([along, y], [image.width * LANES, image.height])
        return load(memory, position, src[2] & within).cast(dtypes.float32)

    return simplify(rebuild(graph, visit))
