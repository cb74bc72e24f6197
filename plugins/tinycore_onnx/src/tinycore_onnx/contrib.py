"""onnxruntime's own quantised operators, which its quantiser emits, as standard QDQ nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinycore_onnx.graph import Node

_OPERAND_COUNTS = {"Add": 2, "Mul": 2, "Sigmoid": 1, "LeakyRelu": 1}
_OPERAND_COUNTS |= {"GlobalAveragePool": 1, "AveragePool": 1}


def as_standard(node: Node) -> list[Node]:
    """The nodes that mean the same, or none. An operand is its codes, scale and zero point."""
    kind, names = node.kind.removeprefix("com.microsoft.QLinear"), [*node.inputs, *[""] * 9]
    attributes, nodes = dict(node.attributes), list[Node]()
    if attributes.pop("channels_last", 0):
        return []

    def add(kind: str, inputs: Sequence[str], **attributes: Any) -> str:
        output = f"{node.outputs[0]} part {len(nodes)}"
        nodes.append(Node(kind, list(inputs), [output], attributes, name=node.name))
        return output

    def dequantized(at: int, axis: int = 1) -> str:
        return add("DequantizeLinear", names[at : at + 3], axis=axis)

    if kind == "com.microsoft.QGemm":
        kind, result = "Gemm", names[7:9]
        operands = [dequantized(0), dequantized(3, 1 - attributes.get("transB", 0))]
        if names[6]:
            unit = add("Mul", [names[1], names[4]])
            operands.append(add("DequantizeLinear", [names[6], unit], axis=-1))
            attributes["beta"] = attributes.get("alpha", 1.0)
    elif node.kind == "com.microsoft.QLinearConcat":
        result, operands = names[:2], list(map(dequantized, range(2, len(node.inputs), 3)))
    elif kind != node.kind and kind in _OPERAND_COUNTS:
        end = 3 * _OPERAND_COUNTS[kind]
        result, operands = names[end : end + 2], list(map(dequantized, range(0, end, 3)))
    else:
        return []
    exact = add(kind, operands, **attributes)
    if result[0]:
        add("QuantizeLinear", [exact, *result])
    nodes[-1].outputs = node.outputs
    return nodes
