"""The schedule of a large contraction: which operand runs along the lanes, the tile, the blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinycore.backend import (
    TRANSCENDENTAL,
    Blocking,
    Contraction,
    LoopNest,
    Ops,
    Packing,
    Target,
    Tile,
    UOp,
    buffer_of,
    extent,
    find_contraction,
    in_words,
    own_nodes,
    ranges_of,
    size_of,
    stage,
    stride_of,
    toposort,
)
from tinygrad_cpu.compiler.costs import trips
from tinygrad_cpu.compiler.loops import schedule_loops
from tinygrad_cpu.compiler.threads import share_out, work_items
from tinygrad_cpu.tensor_cores import word_dots

_FEW_ROWS = 32
_LARGEST_PANEL = 5 << 16  # bytes; more was slower, even in an L2 cache of four times that
_SHORT_EPILOGUE = 10  # ops and accesses
_TYPICAL_BLOCK = 256
_LONG_RUN = 16
_FEWEST = 4  # rows, columns and terms for which packing pays


def worth_staging(found: Contraction, target: Target) -> bool:
    sizes = [extent(loops) for loops in (found.rows, found.columns, found.depth)]
    has_tile = any(tile.dtype is found.total.dtype for tile in target.tiles)
    return has_tile and min(sizes) >= _FEWEST and math.prod(sizes) >= 2048


def _longest_run_innermost(found: Contraction) -> Contraction:
    """A window over an image with its channels last should step through those innermost."""
    loads = [x for x in own_nodes(found.total) if x.op is Ops.LOAD]
    runs = [loop for loop in found.depth if any(stride_of(x.src[1], loop) == 1 for x in loads)]
    best = max(runs, key=lambda loop: extent([loop]), default=found.depth[-1])
    if not extent(found.depth[-1:]) < _LONG_RUN <= extent([best]):
        return found
    if not all(isinstance(size_of(loop), int) for loop in found.depth):
        return found
    nest = LoopNest(found.nest)
    nest.reorder([*(loop for loop in found.depth if loop is not best), best])
    return find_contraction(nest.graph) or found


def arranged(found: Contraction, target: Target) -> Contraction:
    """The same sum, in the order of memory, and in words if a dot instruction takes its types."""
    found = _longest_run_innermost(found)
    for kinds in dict.fromkeys(dot.kinds for dot in word_dots(target)):
        for side in (found, found.transposed()):
            if (words := in_words(side, *kinds)) is not None and worth_staging(words, target):
                return words
    return found


def _runs_along(root: UOp, loops: Sequence[UOp]) -> int:
    """The longest stretch of `loops` along which the largest access under `root` is contiguous."""
    accesses = [root] if root.op is Ops.STORE else [x for x in own_nodes(root) if x.op is Ops.LOAD]
    if not accesses:
        return extent(loops[-1:])
    access, run = max(accesses, key=trips), 1
    for loop in reversed(loops):
        stride = stride_of(access.src[1], loop)
        if stride != run and not (run == 1 and stride in (-1, 2)):
            break
        run *= extent([loop])
        if loop in ranges_of(access.src[-1]):
            break
    return run


def _copy_cycles(run: int, lanes: int) -> float:
    """For each element that is moved in runs of this length."""
    return min(2 * -(-run // lanes) / run, 1.0)


def tile_cycles(tile: Tile, target: Target) -> float:
    """For one term. Two multiply-adds and two loads issue in a cycle, and a sum takes five.

    Cores with AVX-512 decode little more than three instructions in one, so small tiles lose there.
    """
    vectors = tile.columns * tile.dtype.itemsize // target.vector_bytes
    products, loads = tile.rows * vectors, tile.rows + vectors
    decoding = (products + loads + 4) / 3.2 if target.vector_bytes >= 64 else 0
    return max(products / 2, loads / 2, decoding, 5) + 0.5


def _is_packed(found: Contraction, tile: Tile) -> bool:
    """Whether the right operand is in the strips that `pack_right` makes for this tile."""
    if found.right.op is not Ops.LOAD or len(found.columns) != 1:
        return False
    position, (column,) = found.right.src[1], found.columns
    if extent([column]) <= tile.columns:  # one strip, so no division is left to tell it by
        whole = buffer_of(found.right.src[0]).arg[1] == tile.columns * extent(found.depth)
        steps = [tile.columns * extent(found.depth[at + 1 :]) for at in range(len(found.depth))]
        wanted = dict(zip(found.depth, steps)) | {column: 1}
        # With an offset it is a slice, whose spare lanes would lie past the end.
        exact = position.op is Ops.AFFINE and position.arg[1] == 0
        exact = exact and dict(zip(position.src, position.arg[0])) == wanted
        return whole and exact and not ranges_of(found.right.src[2])
    last = tile.columns * extent(found.depth) * -(-extent([column]) // tile.columns)
    return (
        column % tile.columns in position.src
        and stride_of(position, found.depth[-1]) == tile.columns
        and buffer_of(found.right.src[0]).arg[1] % last == 0
        and not ranges_of(found.right.src[2])
    )


def _cycles(found: Contraction, tile: Tile, target: Target) -> float:
    rows, columns, depth = extent(found.rows), extent(found.columns), extent(found.depth)
    lanes, step = target.vector_bytes // tile.dtype.itemsize, tile_cycles(tile, target)
    tiles = -(-rows // tile.rows) * -(-columns // tile.columns)
    left = max(_runs_along(found.left, found.depth), _runs_along(found.left, found.rows))
    packing = 0.0
    if not _is_packed(found, tile):
        packing = columns * depth * _copy_cycles(_runs_along(found.right, found.columns), lanes)
    if not _is_plain_rows(found):
        # Then each panel is packed again for each block of the other operand.
        packing *= -(-rows // _TYPICAL_BLOCK)
        packing += rows * depth * _copy_cycles(left, lanes) * -(-columns // (2 * _TYPICAL_BLOCK))
    finishing = rows * columns * _copy_cycles(_runs_along(found.nest.src[0], found.columns), lanes)
    return tiles * depth * step + packing + finishing


def _is_plain_rows(found: Contraction) -> bool:
    """Whether the left operand is rows in memory, each contiguous over the whole depth."""
    left = found.left
    if left.op is not Ops.LOAD or ranges_of(left.src[2]):
        return False
    strides = [stride_of(left.src[1], loop) for loop in found.depth]
    return strides == [extent(found.depth[at + 1 :]) for at in range(len(strides))]


def _streams(found: Contraction, tile: Tile, target: Target) -> bool:
    """Whether it reads packed weights too large to be in a near cache when it starts."""
    weights = extent(found.columns) * extent(found.depth) * tile.dtype.itemsize
    return _is_packed(found, tile) and weights > target.cache_bytes[1] // 4


def _overlaps_packing(nest: LoopNest, found: Contraction, tile: Tile, target: Target) -> bool:
    """Whether the right operand comes from far, and so few rows use it that the wait would show."""
    right, rows = found.right, extent(found.rows)
    plain = right.op is Ops.LOAD and right.src[0].op is Ops.PARAM and not _is_packed(found, tile)
    if not plain or _runs_along(right, found.columns) < tile.columns:
        return False
    far = trips(right) * right.dtype.itemsize > target.cache_bytes[1] // 2
    return far and bool(nest.choose("prefetch right", rows <= _FEW_ROWS, 0, 1))


def _finishes_in_registers(found: Contraction, tile: Tile, block: int, target: Target) -> bool:
    """The rest of the kernel is repeated for each register, so it must be short and contiguous."""
    nodes = toposort(
        found.nest.src[0], lambda x: () if x is found.total or x.op is Ops.AFTER else x.src
    )
    accesses = [x for x in nodes if x.op in (Ops.LOAD, Ops.STORE)]
    arithmetic = [x for x in nodes if x.dtype.kind == "f" and x.src and x not in accesses]
    # These are the ranges that move within a block of that many columns.
    loops = [x for at, x in enumerate(found.columns, 1) if 2 * extent(found.columns[at:]) <= block]
    strides = [extent(loops[at + 1 :]) for at in range(len(loops))]
    # Before AVX-512, a store with a mask on its lanes is very slow.
    whole = extent(loops) % tile.columns == 0 and all(isinstance(size_of(x), int) for x in loops)
    return (
        (whole or target.vector_bytes >= 64)
        and len(arithmetic) + len(accesses) <= _SHORT_EPILOGUE
        and not any(x.op in TRANSCENDENTAL for x in arithmetic)
        and all(x.src[0].dtype.itemsize == tile.dtype.itemsize for x in accesses)
        and all(ranges_of(x.src[-1]).isdisjoint(loops) for x in accesses)
        and all(
            ranges_of(x).isdisjoint(loops) or [stride_of(x.src[1], y) for y in loops] == strides
            for x in accesses
        )
    )


def _limits(
    nest: LoopNest, found: Contraction, tile: Tile, target: Target, direct: bool, stream: bool
) -> tuple[int, int, int]:
    """The most rows, columns and depth of a block."""
    first, second = (size // 2 // tile.dtype.itemsize for size in target.cache_bytes[:2])
    terms = extent(found.depth)
    if not direct:
        # A strip of the right panel stays in the L1 cache, and the left panel in the L2.
        depth = min(nest.choose("depth", max(first // tile.columns, 192), 128, 384), terms)
        rows = nest.choose("rows", min(max(second // depth, tile.rows), 512), 128, 192)
        return rows, nest.choose("columns", 512, 256, 1024), depth
    # The right panel stays in the L2 cache while strips of the left operand go by. With few
    # rows, filling it is most of the work, and that goes fastest in long runs.
    shallow = extent(found.rows) <= _FEW_ROWS and _runs_along(found.right, found.columns) >= 256
    depth = min(
        nest.choose("depth", 32 if shallow else 1024, 64, 256, 512),
        terms,
    )
    share = 2 if stream else 4  # the next panel arrives meanwhile
    second = min(second, _LARGEST_PANEL // tile.dtype.itemsize)
    strips = second // depth * nest.choose("panel share", share, 4, 2, 3) // 4 // tile.columns
    rows = nest.choose("rows", 4 * tile.rows if depth == terms else 512, 16 * tile.rows, 2048)
    return rows, min(max(strips, 1) * tile.columns, 1024 if shallow else 512), depth


def _blocking(
    nest: LoopNest, found: Contraction, tile: Tile, target: Target, threads: int
) -> tuple[Blocking, int]:
    """Returns it with the number of work items."""
    direct = _is_plain_rows(found) and bool(nest.choose("read left in place", 1, 0))
    stream = _streams(found, tile, target) or _overlaps_packing(nest, found, tile, target)
    *most, depth = _limits(nest, found, tile, target, direct, stream)
    sizes, units = [extent(found.rows), extent(found.columns)], [tile.rows, tile.columns]
    counts = [-(-size // limit) for size, limit in zip(sizes, most)]
    # A panel of the whole depth serves all blocks of rows, so those count as one run of them.
    shared = direct and depth == extent(found.depth)
    counts[0] = 1 if shared else counts[0]
    # More blocks, along the side that has the longer ones, until the threads get equal shares.
    while (blocks := math.prod(counts) * extent(found.batch)) % threads and blocks < 6 * threads:
        lengths = [sizes[0] / counts[0] / (4 if direct else 1), sizes[1] / counts[1]]
        sides = [side for side in (0, 1) if sizes[side] / counts[side] >= 2 * units[side]]
        if not sides:
            break
        counts[max(sides, key=lengths.__getitem__)] += 1
    rows, columns = (
        -(-size // count // unit) * unit for size, count, unit in zip(sizes, counts, units)
    )
    by_depth = _runs_along(found.left, found.depth) >= _runs_along(found.left, found.rows)
    left = Packing.NONE if direct else Packing.ALONG_DEPTH if by_depth else Packing.ALONG_ROWS
    rows_outside = bool(nest.choose("rows outside", direct, 0, 1))
    far = direct and trips(found.left) * tile.dtype.itemsize > target.cache_bytes[1] // 2
    prefetch = far and rows_outside and bool(nest.choose("prefetch", 1, 0))
    blocking = Blocking(
        tile,
        min(rows, most[0]),
        columns,
        depth,
        left,
        rows_outside,
        _is_packed(found, tile),
        prefetch,
        stream,
        _finishes_in_registers(found, tile, columns, target)
        and bool(nest.choose("finish in registers", 1, 0)),
    )
    return blocking, min(blocks, 16 * threads)


def _choices(found: Contraction, target: Target) -> list[tuple[Contraction, Tile]]:
    """Each way round with each tile, the best first."""
    tiles = [tile for tile in target.tiles if tile.dtype is found.total.dtype]
    choices = [(side, tile) for side in (found, found.transposed()) for tile in tiles]
    choices = [choice for choice in choices if _is_packed(*choice)] or choices
    return sorted(choices, key=lambda choice: _cycles(choice[0], choice[1], target))


def best_cycles(found: Contraction, target: Target) -> float:
    side, tile = _choices(found, target)[0]
    return _cycles(side, tile, target) * extent(found.batch)


def schedule_contraction(nest: LoopNest, found: Contraction, target: Target, threads: int) -> None:
    if (words := arranged(found, target)) is not found:
        nest.replace(found.nest, words.nest)
    choices = _choices(words, target)
    found, tile = choices[nest.choose("tile", *range(min(len(choices), 4)))]
    threads = min(threads, work_items(_cycles(found, tile, target) * extent(found.batch), target))
    blocking, items = _blocking(nest, found, tile, target, threads)
    staged = stage(nest, found, blocking)
    if threads > 1:
        share_out(nest, staged.block_loops, items)
    for loops in staged.nests:
        if (root := nest.merge(loops)) is not None:
            schedule_loops(nest, root, target)
