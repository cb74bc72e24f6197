"""Takes an unrolled kernel that accesses images by element; leaves accesses of whole texels."""

from __future__ import annotations

from collections import defaultdict

from tinycore.codegen.lanes import pack, unpack
from tinycore.ir.dtype import dtypes, void
from tinycore.ir.graph import rebuild, toposort
from tinycore.ir.image import LANES, is_image_access
from tinycore.ir.loops import group
from tinycore.ir.ops import Ops
from tinycore.ir.uop import TRUE, UOp
from tinycore.schedule.image_positions import coordinates, without_border_masks
from tinycore.symbolic.simplify import simplify

_TEXEL = dtypes.float32.vec(LANES)


def _place(image: UOp, position: UOp) -> tuple[tuple[UOp, UOp, UOp], UOp]:
    """((image, x, y), lane)."""
    along, y = coordinates(position)
    return (image, simplify(along // LANES), y), simplify(along % LANES)


def _pick(texel: UOp, lane: UOp) -> UOp:
    red, green, blue, alpha = lanes = unpack(texel)
    if lane.op is Ops.CONST:
        return lanes[lane.arg]
    return (lane < 2).where((lane < 1).where(red, green), (lane < 3).where(blue, alpha))


def _joined(effects: tuple[UOp, ...]) -> UOp:
    texels: defaultdict[tuple[UOp, ...], dict[object, UOp]] = defaultdict(dict)
    for stored in filter(is_image_access, effects):
        image, position, value, mask = stored.src
        place, lane = _place(image, position)
        texels[*place, mask][lane.arg] = value
    writes = [
        UOp(Ops.WRITE_IMAGE, void, (*place, pack([lanes[i] for i in range(LANES)]), mask))
        for (*place, mask), lanes in texels.items()
    ]
    return group(*(x for x in effects if not is_image_access(x)), *writes)


def access_texels(graph: UOp) -> UOp:
    """The four stores to a texel must be in one GROUP, and have one mask."""
    graph = without_border_masks(graph)
    masks: defaultdict[tuple[UOp, ...], set[UOp]] = defaultdict(set)
    places = {
        node: _place(*node.src[:2])
        for node in toposort(graph)
        if node.op is Ops.LOAD and is_image_access(node)
    }
    for node, (place, _) in places.items():
        masks[place].add(node.src[2])

    def visit(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if node.op is Ops.GROUP:
            return _joined(src)
        if node not in places:
            return node.with_src(src)
        ((image, x, y), lane), mask = _place(*src[:2]), src[2]
        # One choice of a coordinate outside the image does for all four lanes, if they agree.
        if mask is not TRUE and len(masks[places[node][0]]) == 1:
            x, mask = mask.where(x, -1), TRUE
        value = _pick(UOp(Ops.READ_IMAGE, _TEXEL, (image, x, y)), lane)
        return value if mask is TRUE else mask.where(value, 0)

    return rebuild(graph, visit)
