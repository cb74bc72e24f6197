"""A model as plain nodes and arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from tinycore_onnx.values import Value


@dataclass(eq=False)
class Node:
    """An absent input or output has an empty name. `kind` has its domain in front, if any."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    opset: int = onnx.defs.onnx_opset_version()
    name: str = ""
    expand: Callable[[Sequence[onnx.TypeProto]], Graph] | None = None
    """If the standard's own definition is to be used: gives it for the types of the inputs."""

    def subgraphs(self) -> list[Graph]:
        return [x for x in self.attributes.values() if isinstance(x, Graph)]

    def reads(self) -> Iterator[str]:
        """Its inputs, and all that its subgraphs name."""
        yield from filter(None, self.inputs)
        for graph in self.subgraphs():
            yield from graph.outputs
            for node in graph.nodes:
                yield from node.reads()


@dataclass(eq=False)
class Graph:
    inputs: list[str]
    outputs: list[str]
    nodes: list[Node]
    constants: dict[str, Value]

    def drop_unused(self) -> None:
        used, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.outputs):
                used.update(node.reads())
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: x for name, x in self.constants.items() if name in used}

    def rename(self, new: Callable[[str], str]) -> None:
        self.inputs, self.outputs = list(map(new, self.inputs)), list(map(new, self.outputs))
        self.constants = {new(name): x for name, x in self.constants.items()}
        for node in self.nodes:
            node.inputs, node.outputs = list(map(new, node.inputs)), list(map(new, node.outputs))
            for inner in node.subgraphs():
                inner.rename(new)
