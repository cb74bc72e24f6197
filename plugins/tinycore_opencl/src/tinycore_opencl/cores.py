"""Contractions and transposes on a device that is a CPU, where a work item is a whole core.

The GPU schedule writes out each element that a work item stages, which suits a few elements. A core
stages tens of thousands, so it packs them in loops, and runs a register tile over its caches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinycore.backend import (
    Blocking,
    Contraction,
    DType,
    LoopNest,
    Ops,
    Packing,
    RangeKind,
    Target,
    Tile,
    UOp,
    dtypes,
    extent,
    find_contraction,
    find_stages,
    kind_of,
    own_nodes,
    ranges_of,
    size_of,
    stage,
    stride_of,
)

_SHORTEST = 4  # side or depth for which packing pays
# The panels of such a block of float32 take 400 KB of a thread's stack, of which macOS gives 512.
_ROWS, _COLUMNS, _DEPTH = 96, 256, 192


def _lane_bytes(dtype: DType) -> int:
    return max(dtype.itemsize, 4)


def register_tiles(vector_bytes: int) -> tuple[Tile, ...]:
    """Machines with 64-byte vectors have 32 registers; the others may have only 16."""
    shapes = ((6, 4), (8, 2), (8, 1)) if vector_bytes == 64 else ((6, 2), (8, 1))
    return tuple(
        Tile(dtype, rows, vectors * vector_bytes // _lane_bytes(dtype))
        for dtype in (dtypes.float32, dtypes.float64, *dtypes.ints)
        for rows, vectors in shapes
    )


def _suits_tiles(found: Contraction, target: Target) -> bool:
    has_tile = any(tile.dtype is found.total.dtype for tile in target.tiles)
    return has_tile and min(map(extent, (found.rows, found.columns, found.depth))) >= _SHORTEST


def _is_read_along(value: UOp, loop: UOp) -> bool:
    loads = (node for node in own_nodes(value) if node.op is Ops.LOAD)
    return any(stride_of(node.src[1], loop) == 1 for node in loads)


def _cycles(found: Contraction, tile: Tile, target: Target) -> float:
    """For one term. Two multiply-adds issue in a cycle, and each takes about five."""
    vectors = tile.columns * _lane_bytes(tile.dtype) // target.vector_bytes
    count = -(-extent(found.rows) // tile.rows) * -(-extent(found.columns) // tile.columns)
    return count * (max(tile.rows * vectors / 2, 5) + 1)


def _blocking(found: Contraction, target: Target) -> Blocking:
    tiles = [tile for tile in target.tiles if tile.dtype is found.total.dtype]
    tile = min(tiles, key=lambda tile: _cycles(found, tile, target))
    rows, columns = (size * 4 // _lane_bytes(tile.dtype) for size in (_ROWS, _COLUMNS))
    while columns > tile.columns and target.parallelism > extent(found.batch) * math.prod(
        -(-extent(loops) // most) for loops, most in ((found.rows, rows), (found.columns, columns))
    ):
        columns //= 2
    along_rows = _is_read_along(found.left, found.rows[-1])
    left = Packing.ALONG_ROWS if along_rows else Packing.ALONG_DEPTH
    return Blocking(tile, rows, columns, _DEPTH, left)


def _onto_grid(nest: LoopNest, loops: Sequence[UOp], target: Target) -> None:
    blocks = [x for x in loops if x.op is Ops.RANGE and len(ranges_of(x)) == 1]
    for loop, most in zip(sorted(blocks, key=lambda x: -extent([x])), target.max_grid or ()):
        nest.distribute(loop, most)


def _schedule_tiles(nest: LoopNest, found: Contraction, target: Target) -> None:
    """Give each block of the result to a work item."""
    stores = [node for node in own_nodes(found.nest) if node.op is Ops.STORE]
    if stride_of(stores[0].src[1], found.rows[-1]) == 1:
        found = found.transposed()
    staged = stage(nest, found, _blocking(found, target))
    _onto_grid(nest, staged.block_loops, target)
    for loops in staged.nests:
        if (root := nest.merge(loops)) is not None and root.op is Ops.END:
            longest = extent([inner := root.src[-1]])
            lanes = min(target.vector_bytes // 4, 1 << longest.bit_length() - 1)
            nest.peel(nest.vectorize(inner, lanes)[0])


def _find_transpose(root: UOp, lanes: int) -> tuple[UOp, UOp] | None:
    """The loops along which a map of one load is read and written, if they differ and are long."""
    if root.op is not Ops.END or (stored := root.src[0]).op is not Ops.STORE:
        return None
    loops, nodes = root.src[1:], own_nodes(root)
    loads = [node for node in nodes if node.op is Ops.LOAD]
    if len(loads) != 1 or {node for node in nodes if node.op is Ops.RANGE} != set(loops):
        return None
    if any(kind_of(x) is not RangeKind.LOOP or not isinstance(size_of(x), int) for x in loops):
        return None
    long = [loop for loop in loops if extent([loop]) >= 4 * lanes]
    read, written = (
        next((loop for loop in long if stride_of(access.src[1], loop) == 1), None)
        for access in (loads[0], stored)
    )
    return None if read is None or written is None or read is written else (read, written)


def schedule_for_cores(nest: LoopNest, target: Target) -> bool:
    """Returns whether the kernel is one of the two kinds. If not, it is left as it was."""
    root, lanes = nest.graph, target.vector_bytes // 4
    if not target.tiles or find_stages(root):
        return False
    if (found := find_contraction(root)) is not None and _suits_tiles(found, target):
        _schedule_tiles(nest, found, target)
        return True
    if (loops := _find_transpose(root, lanes)) is None:
        return False
    # The core turns a square of loads into whole rows and shuffles.
    others = [loop for loop in root.src[1:] if loop not in loops]
    (down, rows), (across, columns) = nest.upcast(loops[0], lanes), nest.vectorize(loops[1], lanes)
    nest.reorder([*others, down, across, rows, columns])
    _onto_grid(nest, [*others, down], target)
    nest.peel(across)
    return True
