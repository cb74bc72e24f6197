"""The schedule of a large contraction: which operand runs along the lanes, the tile, the blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinycore.backend import (
    Contraction,
    LoopNest,
    Ops,
    Target,
    Tile,
    UOp,
    extent,
    own_nodes,
    ranges_of,
    stage,
    stride_of,
)
from tinygrad_cpu.compiler.costs import trips
from tinygrad_cpu.compiler.loops import schedule_loops
from tinygrad_cpu.compiler.threads import share_out, work_items

_FEWEST = 4  # rows, columns and terms for which packing pays


def worth_staging(found: Contraction, target: Target) -> bool:
    sizes = [extent(loops) for loops in (found.rows, found.columns, found.depth)]
    has_tile = any(tile.dtype is found.total.dtype for tile in target.tiles)
    return has_tile and min(sizes) >= _FEWEST and math.prod(sizes) >= 2048


def _runs_along(root: UOp, loops: Sequence[UOp]) -> int:
    """The longest stretch of `loops` along which the largest access under `root` is contiguous."""
    accesses = [root] if root.op is Ops.STORE else [x for x in own_nodes(root) if x.op is Ops.LOAD]
    if not accesses:
        return extent(loops[-1:])
    position = max(accesses, key=trips).src[1]
    along = loops[-1] in ranges_of(position) and stride_of(position, loops[-1]) in (1, 2, -1)
    return extent(loops[-1:]) if along else 1


def _copy_cycles(run: int, lanes: int) -> float:
    """For each element that is moved in runs of this length."""
    return min(2 * -(-run // lanes) / run, 0.6)


def _cycles(found: Contraction, tile: Tile, target: Target) -> float:
    rows, columns, depth = extent(found.rows), extent(found.columns), extent(found.depth)
    lanes = target.vector_bytes // tile.dtype.itemsize
    vectors = tile.columns // lanes
    # Two multiply-adds and two loads issue in a cycle, and a sum is ready again after four.
    step = max(tile.rows * vectors / 2, (tile.rows + vectors) / 2, 4) + 0.5
    tiles = -(-rows // tile.rows) * -(-columns // tile.columns)
    left = max(_runs_along(found.left, found.depth), _runs_along(found.left, found.rows))
    return (
        tiles * depth * step
        + rows * depth * _copy_cycles(left, lanes)
        + columns * depth * _copy_cycles(_runs_along(found.right, found.columns), lanes)
        + rows * columns * _copy_cycles(_runs_along(found.nest.src[0], found.columns), lanes)
    )


def _block_limits(
    found: Contraction, tile: Tile, target: Target, threads: int
) -> tuple[int, int, int]:
    """A strip of the right panel stays in the L1 cache, and the left panel in the L2."""
    first, second, _ = target.cache_bytes
    itemsize = tile.dtype.itemsize
    depth = max(first // 2 // (tile.columns * itemsize), 192)
    most_rows = max(second // 2 // (min(depth, extent(found.depth)) * itemsize), tile.rows)
    most = [min(most_rows, 512), 512]
    sizes, units = [extent(found.rows), extent(found.columns)], [tile.rows, tile.columns]
    counts = [-(-size // limit) for size, limit in zip(sizes, most)]
    # More blocks, along the side that has the longer ones, until the threads get equal shares.
    while (blocks := math.prod(counts) * extent(found.batch)) % threads and blocks < 6 * threads:
        side = max((0, 1), key=lambda side: sizes[side] / counts[side])
        if sizes[side] / counts[side] < 2 * units[side]:
            break
        counts[side] += 1
    rows, columns = (
        -(-size // count // unit) * unit for size, count, unit in zip(sizes, counts, units)
    )
    return rows, columns, depth


def schedule_contraction(nest: LoopNest, found: Contraction, target: Target, threads: int) -> None:
    tiles = [tile for tile in target.tiles if tile.dtype is found.total.dtype]
    choices = [(side, tile) for side in (found, found.transposed()) for tile in tiles]
    found, tile = min(choices, key=lambda choice: _cycles(*choice, target))
    threads = min(threads, work_items(_cycles(found, tile, target) * extent(found.batch), target))
    by_rows = _runs_along(found.left, found.depth) >= _runs_along(found.left, found.rows)
    staged = stage(nest, found, tile, _block_limits(found, tile, target, threads), by_rows)
    if threads > 1:
        share_out(nest, staged.block_loops, 8 * threads)
    for loops in staged.nests:
        if live := [loop for loop in map(nest.current, loops) if loop.op is Ops.RANGE]:
            schedule_loops(nest, nest.closer(live[0]), target)
