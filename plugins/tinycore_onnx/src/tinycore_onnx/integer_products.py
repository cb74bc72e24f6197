"""Rewrites quantised matmuls and convolutions with constant weights into products of bytes.

QDQ groups, QLinear operators and Integer operators all become `ByteMatMul` or `ByteConv`, whose
weights, column sums and scales are prepared here, once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tinycore_onnx.graph import Graph, Node
from tinycore_onnx.values import Array

_BYTES = (np.int8, np.uint8)
_EXACT_FLOAT_TERMS = 128  # products of bytes that float32 adds up exactly, with room for a bias


class _Operand(NamedTuple):
    """The names of quantised values' parts."""

    codes: str
    scale: str
    zero: str
    axis: int | None = None
    """Of scales that are not scalars; None if that is the axis of outputs by definition."""


class _Rewriter:
    def __init__(self, graph: Graph, replaceable: Collection[str]) -> None:
        self.graph = graph
        self.known = {name: x for name, x in graph.constants.items() if name not in replaceable}
        self.producers = {name: node for node in graph.nodes for name in node.outputs if name}
        self.readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.reads():
                self.readers[name].append(node)

    def constant(self, value: Array | None) -> str:
        if value is None:
            return ""
        name = f"tinycore constant {len(self.graph.constants)}"
        self.graph.constants[name] = self.known[name] = np.array(value, order="C")
        return name

    def operand(self, node: Node | None, kind: str) -> _Operand | None:
        """What a QuantizeLinear or DequantizeLinear is given, if its parameters are plain."""
        if node is None or node.kind != kind or node.attributes.keys() - {"axis", "saturate"}:
            return None
        codes, scale, zero = [*node.inputs, "", ""][:3]
        if scale not in self.known or self.known[scale].dtype != np.float32:
            return None
        known = not zero or zero in self.known
        return _Operand(codes, scale, zero, node.attributes.get("axis", 1)) if known else None

    def dequantized(self, name: str) -> _Operand | None:
        return self.operand(self.producers.get(name), "DequantizeLinear")

    def is_byte(self, zero: str) -> bool:
        return (
            zero in self.known and self.known[zero].size == 1 and self.known[zero].dtype in _BYTES
        )

    def make_activations_unsigned(self) -> None:
        """Dot instructions take unsigned activations, and the shift is free where they are made."""
        for node in self.graph.nodes:
            if node.kind == "QuantizeLinear" and node.outputs[0] not in self.graph.outputs:
                readers = self.readers[node.outputs[0]]
                sides = [(x, self.operand(x, "DequantizeLinear")) for x in readers]
                sides.append((node, self.operand(node, "QuantizeLinear")))
                zeros = [(x, self.known[y.zero]) for x, y in sides if y and self.is_byte(y.zero)]
                if len(zeros) == len(sides) and all(zero.dtype == np.int8 for _, zero in zeros):
                    for side, zero in zeros:
                        side.inputs[2] = self.constant(zero.view(np.uint8) ^ np.uint8(128))

    def product(
        self, node: Node, x: _Operand, weight: _Operand, bias: Array | None, y: _Operand | None
    ) -> Node | None:
        """Without scales the result is int32. With them it is float32, or is quantised as `y`."""
        codes, convolves = self.known.get(weight.codes), "Conv" in node.kind
        parameters = [x.scale, weight.scale, weight.zero, *(y[1:3] if y else ())]
        if (
            codes is None
            or codes.dtype not in _BYTES
            or not all(not p or p in self.known for p in parameters)
        ):
            return None
        outputs_axis = 0 if convolves or node.attributes.get("transB") else 1
        if codes.ndim < 3 if convolves else codes.ndim != 2:
            return None
        codes = codes.transpose(*range(2, codes.ndim), 1 - outputs_axis, outputs_axis)
        sizes = {self.known[name].size for name in (weight.scale, weight.zero) if name} - {1}
        if sizes and (
            sizes != {codes.shape[-1]}
            or (weight.axis is not None and weight.axis % codes.ndim != outputs_axis)
        ):
            return None
        zero = self.known[weight.zero].astype(np.int16).ravel() if weight.zero else np.int16(0)
        centred = codes.astype(np.int16) - zero
        sums = centred.reshape(-1, codes.shape[-1]).sum(0, np.int32)
        if x.zero in self.known or not x.zero:
            if x.zero and not self.is_byte(x.zero):
                return None
        elif self.producers.get(x.zero, node).kind != "DynamicQuantizeLinear":
            return None
        scale = None
        if x.scale:
            scale = (self.known[x.scale] * self.known[weight.scale]).astype(np.float32).ravel()
            scale = scale / self.known[y.scale].astype(np.float32).ravel() if y else scale
        weight_zero = None
        if convolves and codes.shape[-2] == 1 and codes[..., 0].size <= _EXACT_FLOAT_TERMS:
            codes = centred.astype(np.float32)  # a depthwise one has no dot products to speed up
        elif centred.min(initial=0) >= -128 and centred.max(initial=0) < 128:
            codes = centred.astype(np.int8)
        elif convolves:
            codes = centred
        else:
            shift = 128 * (codes.dtype == np.uint8)
            codes, weight_zero = (
                (centred + zero - shift).astype(np.int8),
                (zero - shift).astype(np.int32),
            )
        if codes.dtype == np.float32 and scale is not None:
            sums, bias = sums.astype(np.float32), None if bias is None else bias.astype(np.float32)
        inputs = [
            x.codes,
            x.zero,
            *map(self.constant, (codes, sums, bias, scale)),
            y.zero if y else "",
        ]
        outputs = [y.codes] if y else node.outputs
        if convolves:
            return Node("tinycore.ByteConv", inputs, outputs, node.attributes, name=node.name)
        return Node(
            "tinycore.ByteMatMul", [*inputs, self.constant(weight_zero)], outputs, name=node.name
        )

    def from_qdq(self, node: Node) -> Node | None:
        """DequantizeLinear of each operand, the float operator, and perhaps a QuantizeLinear."""
        usual = {"alpha": 1, "beta": 1, "transA": 0}
        if any(node.attributes.get(name, value) != value for name, value in usual.items()):
            return None
        x, weight, offset = map(self.dequantized, [*node.inputs, "", ""][:3])
        if x is None or weight is None or not self.is_byte(x.zero) or self.known[x.scale].size != 1:
            return None
        bias = None
        if any(node.inputs[2:]):
            if (
                offset is None
                or offset.codes not in self.known
                or np.any(self.known.get(offset.zero, 0))
            ):
                return None
            bias, unit = self.known[offset.codes], self.known[x.scale] * self.known[weight.scale]
            own = self.known[offset.scale]
            if (
                bias.dtype != np.int32
                or bias.ndim != 1
                or own.size != unit.size
                or not np.allclose(own, unit, 1e-5, 0)
            ):
                return None
        y, (result,) = None, node.outputs
        if len(readers := self.readers[result]) == 1 and result not in self.graph.outputs:
            after = self.operand(readers[0], "QuantizeLinear")
            if after and self.is_byte(after.zero) and self.known[after.scale].size == 1:
                y = after._replace(codes=readers[0].outputs[0])
        return self.product(node, x, weight, bias, y)

    def rewritten(self, node: Node) -> Node | None:
        names = [*node.inputs, *[""] * 9]
        if node.kind in ("Conv", "MatMul", "Gemm"):
            return self.from_qdq(node)
        if node.kind in ("ConvInteger", "MatMulInteger"):
            return self.product(
                node, _Operand(names[0], "", names[2]), _Operand(names[1], "", names[3]), None, None
            )
        if node.kind in ("QLinearConv", "QLinearMatMul") and self.is_byte(names[7]):
            if not names[8] or names[8] in self.known:
                x, weight, y = (
                    _Operand(a, b, c)
                    for a, b, c in (names[:3], names[3:6], [node.outputs[0], *names[6:8]])
                )
                return self.product(node, x, weight, self.known.get(names[8]), y)
        return None


def use_integer_products(graph: Graph, replaceable: Collection[str]) -> None:
    """`replaceable` names the constants that a caller may override with an input."""
    rewriter = _Rewriter(graph, replaceable)
    rewriter.make_activations_unsigned()
    nodes, done = [], set[str]()
    for node in graph.nodes:
        if done.isdisjoint(node.outputs):
            nodes.append(new := rewriter.rewritten(node) or node)
            done.update(new.outputs if new is not node else ())
    graph.nodes = nodes
