"""Chooses the loop transforms of a kernel."""

from __future__ import annotations

from tinycore.backend import (
    LoopNest,
    Ops,
    RangeKind,
    Target,
    UOp,
    block_rows,
    extent,
    find_contraction,
    find_stages,
    kind_of,
    ranges_of,
    row_loops,
    toposort,
)
from tinygrad_cpu.compiler.contractions import schedule_contraction, worth_staging
from tinygrad_cpu.compiler.costs import Profile
from tinygrad_cpu.compiler.loops import schedule_loops, streams_rows
from tinygrad_cpu.compiler.threads import share_out, work_items

_ROWS_OF_A_CONTRACTION = (24, 96)  # fewer repack the other operand too often; more gain nothing


def choose_split(graph: UOp, target: Target) -> tuple[UOp, int] | None:
    """Threads take parts of a fold if there are too few outputs, or if that reads in order."""
    profile = Profile(graph, target)
    if len(profile.folds) != 1 or find_stages(graph) or len(profile.loops) > len(profile.outputs):
        return None
    (total,), axis = profile.folds, profile.best_axis()
    parts = min(work_items(profile.cycles(axis), target), 2 * target.parallelism)
    outputs, terms = extent(list(ranges_of(total))), extent(total.src[1:])
    if (found := find_contraction(graph)) is not None and worth_staging(found, target):
        wanted = extent(found.batch) == 1 and terms >= 4 * max(
            extent(found.rows), extent(found.columns)
        )
        wanted, parts = (
            wanted and outputs <= 1 << 16 and terms >= 1024 * parts,
            min(parts, target.parallelism),
        )
    elif axis in profile.outputs:
        strips = (
            outputs
            // extent([axis])
            * (1 if streams_rows(profile, axis) else -(-extent([axis]) // 64))
        )
        wanted = strips < parts and terms >= 32 * parts
    else:
        wanted = outputs < parts
    loop = next((loop for loop in total.src[1:] if extent([loop]) >= parts), None)
    return (loop, parts) if wanted and parts > 1 and loop is not None else None


def _schedule_nest(nest: LoopNest, root: UOp, target: Target, threaded: bool) -> None:
    if (found := find_contraction(root)) is not None and worth_staging(found, target):
        schedule_contraction(nest, found, target, target.parallelism if threaded else 1)
    else:
        schedule_loops(nest, root, target, threaded)


def _schedule_rows(nest: LoopNest, target: Target) -> None:
    """A fused kernel works on blocks of rows, whose scratch memory stays in a cache."""
    stages, rows = find_stages(nest.graph), row_loops(nest.graph)
    profiles = [Profile(root, target) for root in (*stages.values(), nest.graph)]
    items = work_items(sum(profile.cycles(profile.best_axis()) for profile in profiles), target)
    buffers = {node for node in toposort(nest.graph) if node.op is Ops.SCRATCH}
    row_bytes = sum(buffer.arg[1] * buffer.dtype.itemsize for buffer in buffers)
    found = find_contraction(nest.graph)
    nests = [find_contraction(root) for root in stages.values()] + [found]
    # Rows share an operand if the other one does not depend on them.
    tiled = bool(rows) and any(
        x is not None and (rows[-1] in ranges_of(x.left)) != (rows[-1] in ranges_of(x.right))
        for x in nests
    )
    if tiled:
        fewest, most = _ROWS_OF_A_CONTRACTION
        count = min(max(target.cache_bytes[1] // row_bytes // fewest, 1) * fewest, most)
    else:
        longest = max(
            extent([x for x in ranges_of(a) if x not in rows]) for p in profiles for a in p.accesses
        )
        count = min(max(target.cache_bytes[0] // 2 // (row_bytes + 8 * longest), 1), 64)
    if rows:
        blocks = max(
            -(-extent(rows[-1:]) // count), -(-min(items, target.parallelism) // extent(rows[:-1]))
        )
        count = min(
            count,
            -(-extent(rows[-1:]) // blocks // 6) * 6 if tiled else -(-extent(rows[-1:]) // blocks),
        )
    outer, last = block_rows(nest, count)
    _schedule_nest(nest, last, target, threaded=False)
    for number in stages:
        if (root := find_stages(nest.graph).get(number)) is not None:
            _schedule_nest(nest, root, target, threaded=False)
    share_out(nest, outer, 4 * items if tiled and items > 1 else items)


def schedule_kernel(nest: LoopNest, target: Target) -> None:
    root = nest.graph
    if not find_stages(root):
        _schedule_nest(nest, root, target, threaded=True)
    elif any(x.op is Ops.RANGE and kind_of(x) is RangeKind.SERIAL for x in toposort(root)):
        # Each row has tables of its own, so rows can be threads but not lanes.
        profile = Profile(root, target)
        share_out(nest, profile.outputs, work_items(profile.cycles(None), target))
    else:
        _schedule_rows(nest, target)
