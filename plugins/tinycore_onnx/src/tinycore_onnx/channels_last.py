"""Puts the transposes around each `ByteConv`, and keeps channels last from one to the next.

A dot instruction wants the channels of one pixel side by side. Elementwise nodes get a twin that
works in that order, so that between two convolutions both transposes are left unused.
"""

from __future__ import annotations

import dataclasses

from tinycore_onnx.graph import Graph, Node

_ELEMENTWISE = {"Add", "Sub", "Mul", "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid"}
_ELEMENTWISE |= {"HardSwish", "QuantizeLinear", "DequantizeLinear", "Identity", "Cast"}


def _turned(name: str) -> str:
    return f"{name} with channels last"


def put_channels_last(graph: Graph) -> None:
    ranks: dict[str, int] = {}  # of the values that have such a twin
    nodes = []

    def is_scalar(name: str) -> bool:
        x = graph.constants.get(name)
        return not name or (x is not None and x.size == 1 and x.ndim <= 1)

    for node in graph.nodes:
        tensors = [name for name in node.inputs if not is_scalar(name)]
        if node.kind == "tinycore.ByteConv":
            tensors, rank = node.inputs[:1], graph.constants[node.inputs[2]].ndim
            if tensors[0] not in ranks:
                ranks[tensors[0]], order = rank, [0, *range(2, rank), 1]
                nodes.append(Node("Transpose", tensors, [_turned(tensors[0])], {"perm": order}))
        elif (
            node.kind not in _ELEMENTWISE
            or ("axis" in node.attributes and "broadcast" in node.attributes)
            or len({ranks.get(name) for name in tensors}) != 1
            or not (rank := ranks.get(tensors[0], 0))
        ):
            nodes.append(node)
            continue
        inputs = [_turned(name) if name in tensors else name for name in node.inputs]
        turned, order = [_turned(node.outputs[0])], [0, rank - 1, *range(1, rank - 1)]
        nodes.append(dataclasses.replace(node, inputs=inputs, outputs=turned))
        nodes.append(Node("Transpose", turned, node.outputs, {"perm": order}))
        ranks[node.outputs[0]] = rank
    graph.nodes = nodes
