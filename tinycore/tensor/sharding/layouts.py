"""The layout in which each node comes about, and what it needs of its sources to have a given one.

An op that has no rule here needs its sources whole, and so is right on any layout.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tinycore.ir.dtype import index
from tinycore.ir.graph import analysis, toposort
from tinycore.ir.ops import ELEMENTWISE, MOVEMENT, Ops
from tinycore.ir.shape import Shape, shape_of, spans_of
from tinycore.ir.uop import UOp
from tinycore.runtime.buffer import ShardedBuffer
from tinycore.runtime.placement import Layout, Placement, Split
from tinycore.schedule.fusion import operands
from tinycore.symbolic.sizes import capacity, product
from tinycore.tensor.value import Value

Request = tuple[UOp, Layout]
"""A node, in a layout."""

_UNSTORED = ELEMENTWISE | MOVEMENT


def _reshaped(split: Split, old: Shape, new: Shape) -> Layout:
    """The split of `new` that has the same parts, if there is one."""
    if not capacity(old):
        return None
    outer, inner = product(old[: split.axis]), product(old[split.axis + 1 :])
    # From the back, since an axis of size 1 in front would fit a lopsided split too.
    for axis in reversed(range(len(new))):
        if isinstance(new[axis], int) and product(new[:axis]) == outer:
            stride = product(new[axis + 1 :])
            if stride == inner:
                return Split(axis, split.bounds)
            if not isinstance(inner, int) or not isinstance(stride, int):
                continue
            if not any(bound * inner % stride for bound in split.bounds):
                return Split(axis, tuple([bound * inner // stride for bound in split.bounds]))
    return None


def _leaves_alone(node: UOp, axis: int) -> bool:
    """Whether each position of `axis` comes from just that position of the first source."""
    old = shape_of(node.src[0])
    match node.op:
        case Ops.CONTIGUOUS | Ops.DETACH | Ops.WAIT:
            return True
        case Ops.EXPAND:
            return old[axis] == shape_of(node)[axis]
        case Ops.SHRINK | Ops.PAD:
            return spans_of(node)[axis] == (0, old[axis])
        case Ops.FLIP:
            return axis not in node.arg
        case Ops.WINDOW | Ops.SPREAD:
            return axis not in (node.arg[0], node.arg[3])
        case Ops.REDUCE:
            return axis not in node.arg[1]
        case Ops.SCAN:
            return axis != node.arg[1]
        case Ops.ARGSORT | Ops.RANK:
            return axis != len(old) - 1
    return False


def carried(node: UOp, layout: Layout) -> Layout:
    """The split that `node` has at no cost, if its first source has `layout`."""
    if layout is None:
        return None
    if node.op is Ops.RESHAPE:
        return _reshaped(layout, shape_of(node.src[0]), shape_of(node))
    if node.op is Ops.PERMUTE:
        return layout._replace(axis=node.arg.index(layout.axis))
    return layout if _leaves_alone(node, layout.axis) else None


def _carried_back(node: UOp, split: Split) -> Layout:
    if node.op is Ops.RESHAPE:
        return _reshaped(split, shape_of(node), shape_of(node.src[0]))
    if node.op is Ops.PERMUTE:
        return split._replace(axis=node.arg[split.axis])
    return carried(node, split)


def view_steps(write: UOp) -> list[UOp]:
    """The movement ops by which an AFTER selects from its base."""
    steps, view = [], write.src[1].src[0]
    while view is not write.src[0]:
        steps.append(view)
        view = view.src[0]
    return steps[::-1]


def _of_view(write: UOp, layout: Layout) -> Layout:
    for step in view_steps(write):
        layout = carried(step, layout)
    return layout


def _passed_axes(node: UOp) -> Iterable[tuple[int, int]]:
    """Each axis of a GATHER's or SCATTER's first source that is an axis of its positions too."""
    shape = shape_of(node.src[0])
    for axis, position in enumerate(node.src[len(node.src) - len(shape) :]):
        if position.op is Ops.IOTA and shape_of(position)[position.arg[0]] == shape[axis]:
            yield axis, position.arg[0]


def _of_positions(node: UOp, layout: Layout) -> Layout:
    for indexed, passed in _passed_axes(node):
        if layout is not None and layout.axis == indexed:
            return layout._replace(axis=passed)
    return None


def _of_indexed(node: UOp, layout: Layout) -> Layout:
    for indexed, passed in _passed_axes(node):
        if layout is not None and layout.axis == passed:
            return layout._replace(axis=indexed)
    return None


def needs(node: UOp, layout: Layout) -> list[Request] | None:
    """The operands from whose parts each device computes its own part of `node`, if it can."""
    sources = operands(node)
    layouts: Sequence[Layout]
    if isinstance(node.arg, Placement):
        layouts = [node.arg.layout]
    elif layout is None or node.op in ELEMENTWISE or not sources:
        layouts = [layout] * len(sources)
    elif node.op is Ops.GATHER:
        layouts = [_of_indexed(node, layout), *[layout] * (len(sources) - 1)]
    elif node.op is Ops.SCATTER:  # if each device gets all the writes, it drops those of the others
        layouts = [layout, *[_of_positions(node, layout)] * (len(sources) - 1)]
    elif node.op is Ops.AFTER and (of_view := _of_view(node, layout)) is not None:
        layouts = [layout, of_view]
    elif (before := _carried_back(node, layout)) is not None or node.op is Ops.EXPAND:
        layouts = [before]
    else:
        return None
    return [(x, layout if shape_of(x) else None) for x, layout in zip(sources, layouts)]


@analysis(operands)
def _footprint(node: UOp) -> int:
    """The number of elements that `node` is made from, which a broadcast does not raise."""
    size = capacity(shape_of(node))
    if node.op in (Ops.CONST, Ops.IOTA):
        return 0
    return min(size, sum(map(_footprint, operands(node)))) if node.op in _UNSTORED else size


class Layouts(dict[UOp, Layout]):
    """The layout in which each node comes about. It starts with those of the graph's inputs."""

    def add(self, node: UOp) -> None:
        """Its operands must have been added."""
        if node not in self:
            self[node] = self._arising(node, operands(node))

    def _arising(self, node: UOp, sources: Sequence[UOp]) -> Layout:
        if isinstance(node.arg, Placement):
            return node.arg.layout
        if node.op in ELEMENTWISE or not sources:
            return self._of_largest(sources)
        first = self[sources[0]]
        if self.is_lookup_in_parts(node):
            return None
        if node.op is Ops.GATHER:
            return _of_positions(node, first) or self._of_largest(sources[1:])
        if node.op is Ops.SCATTER:
            return first or _of_indexed(node, self._of_largest(sources[1:]))
        return first if node.op is Ops.AFTER else carried(node, first)

    def is_lookup_in_parts(self, node: UOp) -> bool:
        """A GATHER of a few rows of a split table: each device finds those that it has."""
        if node.op is not Ops.GATHER or node.dtype is index or (split := self[node.src[0]]) is None:
            return False
        is_smaller = capacity(shape_of(node)) < capacity(shape_of(node.src[0]))
        return is_smaller and _of_positions(node, split) is None

    def _of_largest(self, nodes: Sequence[UOp]) -> Layout:
        """Where splits disagree, the smaller operands move."""
        split = [node for node in nodes if self[node] is not None]
        return self[max(split, key=_footprint)] if split else None

    def is_better_recomputed(self, node: UOp) -> bool:
        """Whether to get `node` in another layout from its operands, rather than from its parts."""
        if node.dtype is index:  # no buffer holds one
            return True
        if needs(node, self[node]) is None:  # it is computed whole in any case
            return True
        if self[node] is None and node.op is Ops.CONTIGUOUS:
            return node.arg is None
        return node.op in _UNSTORED and (
            self[node] is None or _footprint(node) < capacity(shape_of(node))
        )


def _lazy_operands(node: UOp) -> Sequence[UOp]:
    if isinstance(node.arg, Placement) or node.op is Ops.COPY:
        return ()
    if node.op is not Ops.VALUE:
        return operands(node)
    value: Value = node.arg
    return () if value.buffer or value.home or value.definition is None else (value.definition,)


def layout_of(value: Value) -> Layout:
    """The layout that a Value on several devices has, or would get. Nothing is computed."""
    if isinstance(value.buffer, ShardedBuffer):
        return value.buffer.layout
    layouts = Layouts()
    for node in toposort(value.node, _lazy_operands):
        if node.op is Ops.COPY and not isinstance(node.arg, Placement):
            layouts[node] = None
        elif node.op is not Ops.VALUE:
            layouts.add(node)
        elif isinstance(buffer := node.arg.buffer or node.arg.home, ShardedBuffer):
            layouts[node] = buffer.layout
        else:
            layouts[node] = layouts[node.arg.definition]
    return layouts[value.node]
