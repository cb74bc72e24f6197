"""Cuts a graph of ATen operators into stages, which PyTorch and tinycore run in turn.

A view belongs to no stage: each stage that needs it takes it anew from its base. So only whole
tensors pass between stages, and results alias each other and the inputs as they do in eager mode.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tinycore import Tensor
from tinycore_torch.memory import DEVICE, DTYPES, obstacle
from tinycore_torch.operators import LOWERINGS, collecting_checks, lower

aten = torch.ops.aten
_COST_NOTHING = {aten.empty, aten.empty_strided, aten.empty_permuted, aten.empty_like}
_COST_NOTHING |= {aten.new_empty, aten.new_empty_strided}
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """An operator runs in PyTorch, because tinycore lacks it. Given once for each operator."""


class Stage(NamedTuple):
    is_ours: bool
    nodes: list[Node]
    """In order, with the views that they need."""
    inputs: list[Node]
    outputs: list[Node]


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _signature(node: Node) -> str:
    def described(source: Node) -> Any:
        return source.meta["val"].shape, source.meta["val"].dtype

    return repr((node.target, map_arg((node.args, node.kwargs), described)))


def _why_not_lowered(node: Node, tried: dict[str, str | None]) -> str | None:
    """What to add to the operator's name in a warning, or None if tinycore can run it."""
    if node.target not in LOWERINGS:
        return ""
    operands = {source: source.meta.get("val") for source in node.all_input_nodes}
    results = [x for x in tree_leaves(node.meta["val"]) if x is not None]
    if reason := next(filter(None, map(obstacle, [*operands.values(), *results])), None):
        return f" for {reason}"
    if (signature := _signature(node)) not in tried:
        # Building the expression runs nothing, and finds every corner that a lowering lacks.
        values = {
            source: Tensor.empty(tuple(x.shape), dtype=DTYPES[x.dtype], device=DEVICE)
            for source, x in operands.items()
            if x is not None
        }
        try:
            with collecting_checks():
                lower(node, values)
            tried[signature] = None
        except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError) as error:
            tried[signature] = f" for these arguments ({error})"
    return tried[signature]


def _warn(node: Node, reason: str) -> None:
    is_operator = isinstance(node.target, torch._ops.OperatorBase)
    is_free = getattr(node.target, "overloadpacket", None) in _COST_NOTHING
    if is_operator and not is_free and not _is_random(node) and str(node.target) not in _warned:
        _warned.add(str(node.target))
        message = f"tinycore lacks {node.target}{reason}, so PyTorch runs it"
        warnings.warn(message, FallbackWarning, stacklevel=1)


def _is_part(node: Node) -> bool:
    """Whether it picks one of an operator's results."""
    return node.target is operator.getitem


class _Partition:
    """PyTorch has the even stages. Inputs and constants are in stage -1."""

    def __init__(self, graph: Graph) -> None:
        self.base: dict[Node, Node] = {}
        self.number: dict[Node, int] = {}
        tried: dict[str, str | None] = {}
        in_order = 0  # random draws and side effects keep their order
        for node in graph.nodes:
            sources = node.all_input_nodes
            earliest = max([0, *(self.number[self.root(x)] for x in sources)])
            if node.op in ("placeholder", "get_attr"):
                self.number[node] = -1
            elif node.op == "output":
                last = max([0, *self.number.values()])
                self.number[node] = last + last % 2
            elif _is_part(node) and sources[0] in self.base:
                self.base[node] = self.root(sources[0])
            elif _is_part(node):
                self.number[node] = self.number[sources[0]]
            elif (reason := _why_not_lowered(node, tried)) is not None:
                _warn(node, reason)
                self.number[node] = earliest + earliest % 2
                if _is_random(node) or node.is_impure():
                    self.number[node] = in_order = max(self.number[node], in_order)
            elif node.target.is_view or node.target is aten._unsafe_view.default:
                self.base[node] = self.root(sources[0])
            else:
                self.number[node] = earliest | 1
        self._delay(reversed(graph.nodes))

    def root(self, node: Node) -> Node:
        return self.base.get(node, node)

    def _delay(self, backwards: Iterable[Node]) -> None:
        """Move our nodes up to their first use, with which they may then fuse."""
        needed_by: dict[Node, int] = {}
        for node in backwards:
            if node in self.base:
                continue
            number = self.number[node]
            if number > 0 and number % 2:
                number = (needed_by.get(node, number) - 1) | 1
                for member in [node, *filter(_is_part, node.users)]:
                    self.number[member] = number
            for source in map(self.root, node.all_input_nodes):
                needed_by[source] = min(needed_by.get(source, number), number)


def stages_of(graph: Graph) -> list[Stage]:
    """The last one is PyTorch's, and ends in the graph's output."""
    partition = _Partition(graph)
    members: dict[int, set[Node]] = {}
    for node, number in partition.number.items():
        if number >= 0:
            members.setdefault(number, set()).add(node)
    stages, wanted = [], set[Node]()
    for number, own in sorted(members.items(), reverse=True):
        outputs, inputs = own & wanted, set[Node]()
        for node in reversed(graph.nodes):
            for source in node.all_input_nodes if node in own else ():
                if source not in own:
                    (own if source in partition.base else inputs).add(source)
        wanted |= inputs
        ordered = ([x for x in graph.nodes if x in group] for group in (own, inputs, outputs))
        stages.append(Stage(bool(number % 2), *ordered))
    return stages[::-1]
