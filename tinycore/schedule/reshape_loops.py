"""Takes a kernel whose ranges follow its tensors' axes; leaves ranges that follow its memory.

A range is split where that removes a division, and two are merged where they only ever count
together. So `x.reshape(6, 4) + y` has one loop, and a reshaped matmul is still a matmul.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tinycore.ir.graph import toposort
from tinycore.ir.loops import close_like, kind_of, make_range, size_of
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.uop import Size, UOp, as_node
from tinycore.symbolic.affine import affine
from tinycore.symbolic.simplify import simplify
from tinycore.symbolic.sizes import product

CLOSERS = (Ops.END, Ops.FOLD)


def replace_ranges(graph: UOp, changes: Mapping[UOp, tuple[Size, Sequence[UOp]]]) -> UOp:
    """Give each range of `changes` (the index that stands for it, the ranges to close instead)."""
    new: dict[UOp, UOp] = {}
    for node in toposort(graph):
        if node in changes:
            new[node] = as_node(changes[node][0])
        elif node.op in CLOSERS:
            loops = (changes[x][1] if x in changes else [new[x]] for x in node.src[1:])
            new[node] = close_like(node, new[node.src[0]], *itertools.chain(*loops))
        else:
            new[node] = node.with_src(tuple([new[src] for src in node.src]))
    return simplify(new[graph])


def _is_free(loop: UOp) -> bool:
    return loop.op is Ops.RANGE and kind_of(loop) is RangeKind.LOOP


def _split_one(graph: UOp, numbers: Iterator[int]) -> UOp | None:
    for node in toposort(graph):
        if node.op not in (Ops.FLOORDIV, Ops.MOD) or node.src[1].op is not Ops.CONST:
            continue
        for loop, k in affine(node.src[0]).terms.items():
            if not _is_free(loop) or not isinstance(size := size_of(loop), int):
                continue
            period = abs(node.src[1].arg) // math.gcd(node.src[1].arg, k)
            if 1 < period < size and size % period == 0:
                parts = make_range(size // period, next(numbers)), make_range(period, next(numbers))
                return replace_ranges(graph, {loop: (parts[0] * period + parts[1], parts)})
    return None


def merge_one(graph: UOp, numbers: Iterator[int], only: UOp | None = None) -> UOp | None:
    """The graph with two ranges merged, of any closer or of `only` this one, or None."""
    nodes = toposort(graph if only is None else only)
    users: defaultdict[UOp, list[UOp]] = defaultdict(list)
    for node in nodes:
        for src in node.src[:1] if node.op in CLOSERS else node.src:
            users[src].append(node)

    def count_together(outer: UOp, inner: UOp, user: UOp) -> bool:
        if user.op is not Ops.AFFINE:
            return False
        terms = affine(user).terms
        return terms.get(outer, 0) == terms.get(inner, 0) * inner.src[0].arg

    for closer in (node for node in nodes if node.op in CLOSERS and only in (None, node)):
        for outer, inner in itertools.pairwise(closer.src[1:]):
            if (
                _is_free(outer)
                and _is_free(inner)
                and isinstance(size_of(inner), int)
                and all(count_together(outer, inner, user) for user in users[outer] + users[inner])
            ):
                both = make_range(product([size_of(outer), size_of(inner)]), next(numbers))
                return replace_ranges(graph, {outer: (0, []), inner: (both, [both])})
    return None


def _renumber(graph: UOp) -> UOp:
    """Number the ranges from the outermost in, so that equal kernels are one graph."""
    closers = [node for node in reversed(toposort(graph)) if node.op in CLOSERS]
    loops = dict.fromkeys(loop for closer in closers for loop in closer.src[1:])
    fresh = {loop: make_range(size_of(loop), i, kind_of(loop)) for i, loop in enumerate(loops)}
    return replace_ranges(graph, {old: (new, [new]) for old, new in fresh.items()})


def next_range_number(graph: UOp) -> int:
    numbered = (node for node in toposort(graph) if node.op in (Ops.RANGE, Ops.SCRATCH, Ops.SHARED))
    return 1 + max((node.arg[0] for node in numbered), default=-1)


def reshape_loops(graph: UOp) -> UOp:
    numbers = itertools.count(next_range_number(graph))
    for change in (_split_one, merge_one):
        while (changed := change(graph, numbers)) is not None:
            graph = changed
    return _renumber(graph)
