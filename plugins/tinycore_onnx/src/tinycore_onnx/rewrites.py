"""The rewrites of a model's main graph, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from tinycore_onnx.channels_last import put_channels_last
from tinycore_onnx.graph import Graph
from tinycore_onnx.integer_products import use_integer_products


def _join_softmax_and_matmul(graph: Graph) -> None:
    readers = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.reads())])
    softmaxes = {node.outputs[0]: node for node in graph.nodes if node.kind == "Softmax"}
    for node in graph.nodes:
        if node.kind == "MatMul" and node.inputs[0] in softmaxes and readers[node.inputs[0]] == 1:
            softmax = softmaxes[node.inputs[0]]
            node.kind, node.attributes = "tinycore.SoftmaxMatMul", softmax.attributes
            node.inputs[0] = softmax.inputs[0]


def rewrite(graph: Graph, replaceable: Collection[str]) -> None:
    """`replaceable` names the constants that a caller may override with an input."""
    use_integer_products(graph, replaceable)
    _join_softmax_and_matmul(graph)
    graph.drop_unused()
    put_channels_last(graph)
