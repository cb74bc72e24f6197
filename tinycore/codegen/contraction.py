"""Contractions: sums of products whose ranges sort into batch, rows, columns and depth.

Matmul, convolution, einsum and their gradients are all this one case. `stage` evaluates each
operand's expression (padding, casts and all) into a packed panel, runs register tiles over the
panels into a block of sums, and applies the rest of the kernel to the finished block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tinycore.codegen.nest import LoopNest
from tinycore.ir.dtype import DType, void
from tinycore.ir.graph import substitute, toposort
from tinycore.ir.loops import (
    after,
    end,
    fold,
    group,
    kind_of,
    load,
    ranges_of,
    scratch,
    size_of,
    store,
)
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.target import Tile
from tinycore.ir.uop import TRUE, Size, UOp, as_node, const
from tinycore.schedule.movement import flatten
from tinycore.symbolic.affine import affine
from tinycore.symbolic.bounds import highest, lowest
from tinycore.symbolic.simplify import simplify
from tinycore.symbolic.sizes import canonical, ceil_div, clamp, maximum, minimum, product

_PRODUCTS = (Ops.MUL, Ops.DOT)

_HINTS_IN_A_STEP = 2  # more would hold up the arithmetic


@dataclass(frozen=True)
class Contraction:
    """Within `nest`, `total` sums `left[batch, rows, depth] * right[batch, depth, columns]`."""

    nest: UOp
    total: UOp
    left: UOp
    right: UOp
    batch: tuple[UOp, ...]
    rows: tuple[UOp, ...]
    columns: tuple[UOp, ...]
    depth: tuple[UOp, ...]

    def transposed(self) -> Contraction:
        sides = (self.right, self.left, self.batch, self.columns, self.rows)
        return Contraction(self.nest, self.total, *sides, self.depth)

    def product(self, left: UOp, right: UOp) -> UOp:
        """One term of the sum, with these in place of its operands."""
        term = self.total.src[0]
        if term.op is Ops.MUL:
            return left * right
        pair = (left, right) if term.src[0] is self.left else (right, left)
        return term.with_src((*pair, term.src[2]))


def extent(loops: Sequence[UOp]) -> int:
    """The most iterations that `loops` have together."""
    return math.prod(highest(size_of(loop)) for loop in loops)


def find_contraction(nest: UOp) -> Contraction | None:
    """The contraction in an END, if that is its only fold."""
    if nest.op is not Ops.END or any(kind_of(x) is not RangeKind.LOOP for x in nest.src[1:]):
        return None
    folds = [node for node in own_nodes(nest) if node.op is Ops.FOLD]
    if len(folds) != 1 or folds[0].arg is not Ops.ADD or folds[0].src[0].op not in _PRODUCTS:
        return None
    (total,) = folds
    if any(lowest(size_of(loop)) < 1 for loop in total.src[2:]):
        return None
    left, right = total.src[0].src[:2]

    def only_in(a: UOp, b: UOp) -> tuple[UOp, ...]:
        return tuple([x for x in nest.src[1:] if x in ranges_of(a) and x not in ranges_of(b)])

    rows, columns = only_in(left, right), only_in(right, left)
    batch = tuple([x for x in nest.src[1:] if x not in rows + columns])
    return Contraction(nest, total, left, right, batch, rows, columns, total.src[1:])


def own_nodes(root: UOp) -> list[UOp]:
    """The nodes of one loop nest, without the earlier nests that fill its scratch buffers."""
    return toposort(root, lambda node: () if node.op is Ops.AFTER else node.src)


class Blocks:
    """Several ranges, taken as one flat axis and cut into blocks of at most `limit` iterations.

    The inner ranges that fit stay whole. The next is cut evenly, and the rest count blocks.
    """

    def __init__(self, nest: LoopNest, loops: Sequence[UOp], limit: int, multiple: int = 1) -> None:
        self._nest, self._loops = nest, loops
        cut = len(loops) - 1
        while cut > 0 and extent(loops[cut:]) * 2 <= limit:
            cut -= 1
        self._cut = cut
        inner, size = extent(loops[cut + 1 :]), size_of(loops[cut])
        step = max(limit // inner, 1)
        if isinstance(size, int) or highest(size) <= step:
            unit = multiple // math.gcd(multiple, inner)
            even = -(-highest(size) // -(-highest(size) // step))
            step = -(-even // unit) * unit if unit <= step else even
        whole = highest(size) <= step
        block = nest.new_range(1 if whole else maximum(ceil_div(size, step), 1))
        self._start = block * step
        length = size if whole else clamp(size - self._start, 0, step)
        self._sizes = [length, *(size_of(loop) for loop in loops[cut + 1 :])]
        self.outer = tuple([x for x in (*loops[:cut], block) if x.op is Ops.RANGE])
        """The ranges that count blocks."""
        self.length = product(self._sizes)
        self.capacity = min(step, highest(size)) * inner

    def at(self, flat: UOp) -> dict[UOp, UOp]:
        """What each old range is at a flat position in the block."""
        meaning = {}
        for loop, size in zip(self._loops[: self._cut : -1], self._sizes[:0:-1]):
            meaning[loop], flat = flat % size, flat // size
        return meaning | {self._loops[self._cut]: self._start + flat}

    def holds(self, flat: UOp, tile: int) -> UOp:
        """Whether a position in a tile of this length is in the block."""
        whole = product(map(size_of, self._loops[self._cut :]))
        exact = isinstance(whole, int) and whole % tile == self.capacity % tile == 0
        return TRUE if exact else flat < self.length

    def sweep(self) -> tuple[list[UOp], dict[UOp, UOp], UOp]:
        """New ranges over one block, what each old range is in them, and the flat position."""
        loops = [self._nest.new_range(size) for size in self._sizes]
        meaning = dict(zip(self._loops[self._cut :], [self._start + loops[0], *loops[1:]]))
        return loops, meaning, flatten(loops, self._sizes)


class Packing(Enum):
    """How the left operand is read. A panel packs fastest along the axis contiguous in memory."""

    NONE = auto()  # where it lies, for each tile again
    ALONG_DEPTH = auto()
    ALONG_ROWS = auto()


class Blocking(NamedTuple):
    """How to stage a contraction. The right operand is packed along the columns."""

    tile: Tile
    rows: int
    """The most that a block may have, as are the next two."""
    columns: int
    depth: int
    left: Packing = Packing.ALONG_DEPTH
    rows_outside: bool = False
    """Whether tiles go row by row, reusing a strip of the left operand, or column by column."""
    right_is_packed: bool = False
    """Whether `pack_right` has laid it out for this tile already."""
    prefetch: bool = False
    """With rows outside and the left operand in place: ask for each strip of it one strip ahead."""
    stream: bool = False
    """Ask for the right operand's next block, a little in each step of a tile.

    It must be packed, or a LOAD that is contiguous along the columns.
    """
    finish_in_registers: bool = False
    """With the whole depth in one block: apply the rest of the kernel to each finished tile."""


class Staged(NamedTuple):
    """What is left to schedule after `stage`."""

    block_loops: tuple[UOp, ...]
    """Independent of each other, outermost first."""
    nests: tuple[tuple[UOp, ...], ...]
    """The ranges of each packing nest and of the epilogue, which are elementwise."""


def _round_up(size: Size, multiple: int) -> Size:
    return canonical(ceil_div(size, multiple) * multiple)


def odd_lines(elements: int, dtype: DType) -> int:
    """Rounded up to an odd number of cache lines, so rows this far apart use all cache sets."""
    line = 64 // dtype.itemsize
    return (-(-elements // line) | 1) * line


class _Panel:
    """An operand's block in scratch memory, with its side padded to whole tiles by zeros."""

    def __init__(
        self, nest: LoopNest, operand: UOp, side: Blocks, depth: Blocks, tile: int, by_rows: bool
    ) -> None:
        width = highest(_round_up(side.capacity, tile))
        self._by_rows = by_rows
        self._pitch = odd_lines(depth.capacity if by_rows else width, operand.dtype)
        size = self._pitch * (width if by_rows else depth.capacity)
        buffer = scratch(operand.dtype, size, nest.number())
        (across, meaning, at), (down, deeper, k) = side.sweep(), depth.sweep()
        self.loops = (*across, *down) if by_rows else (*down, *across)
        value = substitute(operand, meaning | deeper)
        filled = end(store(buffer, self._position(at, k), value), *self.loops)
        # Stale bytes could be subnormals, which are slow even in lanes that nobody reads.
        spare = nest.new_range(clamp(_round_up(side.length, tile) - side.length, 0, tile - 1))
        k = nest.new_range(depth.length)
        zero = store(buffer, self._position(side.length + spare, k), const(0, operand.dtype))
        self._ready = after(buffer, filled, end(zero, *((spare, k) if by_rows else (k, spare))))

    def _position(self, at: UOp, k: UOp) -> UOp:
        return at * self._pitch + k if self._by_rows else k * self._pitch + at

    def element(self, at: UOp, k: UOp) -> UOp:
        return load(self._ready, self._position(at, k))


def _ask_for_next_strip(element: UOp, row: UOp, k: UOp, tile_column: UOp) -> UOp:
    """The prefetch in one step of a tile. `element` loads (`row`, `k`) of the next strip.

    The tiles along a strip share out the rows of the next.
    """
    count = extent([tile_column]) if tile_column.op is Ops.RANGE else 1
    each = 1 << (-(-extent([row]) // count) - 1).bit_length()
    position = element.src[1]
    if affine(position).terms.get(row) == size_of(k):  # the rows follow each other with no gap
        meaning = {row: tile_column * each, k: k * each}
    else:
        meaning = {row: as_node(minimum(tile_column * each + k % each, extent([row]) - 1))}
    return UOp(Ops.PREFETCH, void, (element.src[0], substitute(position, meaning)))


def streaming(packed: UOp, ahead: UOp, step: UOp, tiles: int, width: int) -> UOp:
    """The LOAD `packed`, which also prefetches its share of the strip that starts at `ahead`.

    `step` counts the steps of all `tiles` that read the present strip, which is `width` wide.
    Spread so evenly, the wait for memory hides behind their arithmetic.
    """
    buffer = packed.src[0]
    hint = UOp(Ops.PREFETCH, void, (buffer, ahead + step * -(-width // tiles)))
    return packed.with_src((after(buffer, hint), *packed.src[1:]))


def _ask_for_next_panel(
    operand: UOp,
    columns: Blocks,
    depth: Blocks,
    k: UOp,
    around: Sequence[UOp],
    tiles: Sequence[UOp],
) -> UOp:
    """The prefetches for step `k` of one of the `tiles` that read a panel of the LOAD `operand`.

    The next panel is that of the next iteration of the innermost loop `around` that moves it.
    """
    line, counts = 64 // operand.dtype.itemsize, [extent([x]) for x in tiles]
    lines, number = -(-columns.capacity // line), as_node(flatten(tiles, counts))
    each = -(-lines // math.prod(counts))
    first = number * each if each > 1 else number * lines // math.prod(counts)
    start = simplify(substitute(operand.src[1], columns.at(const(0)) | depth.at(const(0))))
    moving = [loop for loop in around if loop in ranges_of(start)]
    distance = substitute(start, {loop: loop + 1 for loop in moving[-1:]}) - start
    hints = []
    for own in range(min(each, _HINTS_IN_A_STEP)):
        column = as_node(minimum(first + own, lines - 1)) * line
        position = substitute(operand.src[1], columns.at(column) | depth.at(k)) + distance
        hints.append(UOp(Ops.PREFETCH, void, (operand.src[0], position)))
    return group(*hints)


def _finished(found: Contraction, total: UOp, meaning: dict[UOp, UOp], inside: UOp) -> UOp:
    """The rest of the kernel for one element, which does nothing unless it is `inside`."""
    body = found.nest.src[0]
    accesses = toposort(body, lambda x: () if x is found.total or x.op is Ops.AFTER else x.src)
    masked = {x for x in accesses if x.op in (Ops.LOAD, Ops.STORE)}
    new = {found.total: total, **meaning}
    for node in accesses:
        src = tuple([new.get(x, x) for x in node.src])
        if node.op is Ops.AFTER:
            new[node] = substitute(node, meaning)
        elif node not in new:
            new[node] = node.with_src((*src[:-1], src[-1] & inside) if node in masked else src)
    return new[body]


def stage(nest: LoopNest, found: Contraction, blocking: Blocking) -> Staged:
    """Block a contraction, pack it and tile it. A panel is packed again only when it changes."""
    tile, dtype = blocking.tile, found.total.dtype
    rows = Blocks(nest, found.rows, blocking.rows, tile.rows)
    columns = Blocks(nest, found.columns, blocking.columns, tile.columns)
    depth = Blocks(nest, found.depth, blocking.depth, 16)
    tile_column = nest.new_range(ceil_div(columns.length, tile.columns))
    tile_row = nest.new_range(ceil_div(rows.length, tile.rows))
    row = nest.new_range(tile.rows, RangeKind.UNROLL)
    lane = nest.new_range(tile.columns, RangeKind.VECTOR)
    k = nest.new_range(depth.length)
    i, j = tile_row * tile.rows + row, tile_column * tile.columns + lane
    order = (tile_row, tile_column) if blocking.rows_outside else (tile_column, tile_row)

    panels = []
    if blocking.right_is_packed:
        right = substitute(found.right, columns.at(j) | depth.at(k))
        if blocking.stream:
            start = columns.at(tile_column * tile.columns) | depth.at(const(0))
            ahead = substitute(found.right.src[1], start) + depth.length * tile.columns
            is_last = as_node(sum(size_of(x) - 1 - x for x in depth.outer)) < 1
            others = (columns.capacity - tile.columns) * extent(found.depth)
            sharing = [*(() if depth.outer else rows.outer), tile_row]
            counts = [extent([x]) if x.op is Ops.RANGE else 1 for x in sharing]
            step = flatten(sharing, counts) * depth.length + k
            ahead += is_last.where(const(others), 0)
            right = streaming(right, ahead, step, math.prod(counts), tile.columns)
    else:
        panels.append(_Panel(nest, found.right, columns, depth, tile.columns, by_rows=False))
        right = panels[-1].element(j, k)
        if blocking.stream:
            sharing = [*(() if depth.outer else rows.outer), *order]
            around = [*found.batch, *columns.outer, *depth.outer]
            real = [loop for loop in sharing if loop.op is Ops.RANGE]
            hints = _ask_for_next_panel(found.right, columns, depth, k, around, real)
            right = right.with_src((after(right.src[0], hints), *right.src[1:]))
    if blocking.left is Packing.NONE:
        # Spare rows of the last tile repeat the last real one.
        left = substitute(found.left, rows.at(as_node(minimum(i, rows.length - 1))) | depth.at(k))
        if blocking.prefetch and k.op is row.op is Ops.RANGE:
            ahead = simplify(substitute(found.left, rows.at(i + tile.rows) | depth.at(k)))
            hint = _ask_for_next_strip(ahead, row, simplify(k), tile_column)
            left = left.with_src((after(left.src[0], hint), *left.src[1:]))
    else:
        by_rows = blocking.left is Packing.ALONG_DEPTH
        panels.append(_Panel(nest, found.left, rows, depth, tile.rows, by_rows))
        left = panels[-1].element(i, k)
    partial = fold(Ops.ADD, found.product(left, right), k)

    block_loops = (*found.batch, *columns.outer, *rows.outer)
    pitch = odd_lines(highest(_round_up(columns.capacity, tile.columns)), dtype)
    height = highest(_round_up(rows.capacity, tile.rows))
    sums = scratch(dtype, pitch * height, nest.number(), block_loops)
    pinned = after(sums, *depth.outer)
    if depth.outer:
        partial += (as_node(sum(depth.outer)) > 0).where(load(pinned, i * pitch + j), 0)
    at_once = blocking.finish_in_registers and not depth.outer
    if at_once:
        inside = rows.holds(i, tile.rows) & columns.holds(j, tile.columns)
        tiles = end(_finished(found, partial, rows.at(i) | columns.at(j), inside), row, lane)
    else:
        tiles = end(store(pinned, i * pitch + j, partial), row, lane)
    if at_once:
        nest.replace(found.nest, simplify(end(end(tiles, *order), *block_loops)))
        return Staged(block_loops, tuple([panel.loops for panel in panels]))
    summed = after(sums, end(end(tiles, *order), *depth.outer))

    (row_loops, row_meaning, i), (column_loops, column_meaning, j) = rows.sweep(), columns.sweep()
    result = {found.total: load(summed, i * pitch + j)}
    last = (*row_loops, *column_loops)
    epilogue = end(substitute(found.nest.src[0], result | row_meaning | column_meaning), *last)
    nest.replace(found.nest, simplify(end(epilogue, *block_loops)))
    return Staged(block_loops, (*(panel.loops for panel in panels), last))
