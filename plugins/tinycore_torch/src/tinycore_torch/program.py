"""Runs an ATen graph whose sizes are fixed, with one jitted function for each stage of ours."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tinycore import Tensor, TinyJit
from tinycore_torch.memory import Inlet, Outlet
from tinycore_torch.operators import collecting_checks, lower
from tinycore_torch.partition import Stage, stages_of


class Compiled:
    """A stage of ours, as a function of PyTorch's tensors."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._inlets = [Inlet(node.meta["val"]) for node in stage.inputs]
        self._outlets = [Outlet(node.meta["val"]) for node in stage.outputs]
        self._errors: list[tuple[type[Exception], str]] = []
        self._jitted = TinyJit(self._trace)

    def _trace(self, *flat: Tensor) -> tuple[list[Tensor], Tensor | None]:
        stage = self._stage
        values: dict[Node, Any] = {
            node: inlet.layout.view(x) for node, inlet, x in zip(stage.inputs, self._inlets, flat)
        }
        with collecting_checks() as checks:
            for node in stage.nodes:
                if node.target is operator.getitem:
                    values[node] = values[node.all_input_nodes[0]][node.args[1]]
                else:
                    values[node] = lower(node, values)
        self._errors = [(check.error, check.message) for check in checks]
        results = [outlet.store(values[x]) for x, outlet in zip(stage.outputs, self._outlets)]
        return results, Tensor.stack(*(check.failed for check in checks)) if checks else None

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        copies: list[torch.Tensor] = []
        flat = [inlet.wrap(x, copies) for inlet, x in zip(self._inlets, inputs)]
        results, failed = self._jitted(*flat)
        if failed is not None and any(flags := failed.tolist()):
            error, message = self._errors[flags.index(True)]
            raise error(message)
        return [outlet.hand_over(x) for outlet, x in zip(self._outlets, results)]


def _as_function(compiled: Compiled) -> Callable[..., Any]:
    """FX calls functions by their names, so it cannot call a method."""

    def tinycore_stage(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return compiled.run(inputs)

    return tinycore_stage


def program_of(module: GraphModule) -> Callable[..., Sequence[Any]]:
    """A function that does what `module` does. FX writes it, and frees each tensor once used."""
    graph, new = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            new[node] = graph.node_copy(node)
    for stage in stages_of(module.graph):
        if not stage.is_ours:
            for node in stage.nodes:
                new[node] = graph.node_copy(node, new.__getitem__)
        elif stage.outputs:
            inputs = [new[node] for node in stage.inputs]
            results = graph.call_function(_as_function(Compiled(stage)), (inputs,))
            for position, node in enumerate(stage.outputs):
                new[node] = graph.call_function(operator.getitem, (results, position))
    return GraphModule(module, graph).forward
