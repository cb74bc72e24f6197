"""Walks a graph and records its tensor operations. What the host already knows is folded there."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import helper

from tinycore import DeviceError, JitError
from tinycore_onnx.errors import OnnxError
from tinycore_onnx.graph import Graph, Node
from tinycore_onnx.operators.registry import OPERATORS
from tinycore_onnx.values import Value, code_of


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        for inner in node.subgraphs():
            yield from _all_nodes(inner)
        yield node


def needed_on_host(graph: Graph) -> set[str]:
    """The names from which the host can work out some shape, axis or count by itself."""
    nodes = [(node, OPERATORS[node.kind]) for node in _all_nodes(graph) if node.expand is None]
    on_device: set[str] = set()
    for node, operator in nodes:
        if (
            operator.returns_tensor
            if operator.fold is None
            else not on_device.isdisjoint(node.inputs)
        ):
            on_device.update(filter(None, node.outputs))
    needed: set[str] = set()
    for node, operator in reversed(nodes):
        needed.update(name for name in operator.host_inputs(node) if name and name not in on_device)
        if operator.fold is not None and not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
    return needed


def _type_of(x: Value) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    if isinstance(x, list):
        return helper.make_sequence_type_proto(_type_of(x[0] if x else None))
    return helper.make_tensor_type_proto(code_of(x), x.shape)


def _described(node: Node, inputs: Sequence[Value]) -> str:
    types = (
        f"{x.dtype.name}{list(x.shape)}" if hasattr(x, "shape") else "a sequence"
        for x in inputs
        if x is not None
    )
    return f"{node.kind} {node.name or node.outputs[0]!r} of {', '.join(types) or 'no inputs'}"


def _run_node(node: Node, inputs: list[Value], scope: Mapping[str, Value]) -> Sequence[Value]:
    if node.expand is not None:
        return run_graph(node.expand([_type_of(x) for x in inputs]), inputs, {})
    attributes = {
        name: _Closure(x, scope) if isinstance(x, Graph) else x
        for name, x in node.attributes.items()
    }
    return OPERATORS[node.kind].run(node, inputs, attributes)


class _Closure:
    def __init__(self, graph: Graph, scope: Mapping[str, Value]) -> None:
        self.graph, self._scope = graph, scope

    def __call__(self, *inputs: Value) -> list[Value]:
        return run_graph(self.graph, inputs, self._scope)


def run_graph(graph: Graph, inputs: Sequence[Value], outer: Mapping[str, Value]) -> list[Value]:
    own = graph.constants | dict(zip(graph.inputs, itertools.chain(inputs, itertools.repeat(None))))
    scope = ChainMap(own, outer) if outer else own  # type: ignore[arg-type]

    def look_up(names: Sequence[str]) -> list[Value]:
        try:
            return [scope[name] if name else None for name in names]
        except KeyError as error:
            raise OnnxError(f"the model uses {error} before anything has computed it") from None

    for node in graph.nodes:
        given = look_up(node.inputs)
        try:
            own.update(zip(node.outputs, _run_node(node, given, scope)))
        except JitError:
            raise JitError(
                f"{_described(node, given)} needs values from the device to decide a shape or a "
                "loop, which TinyJit cannot replay; call this model without it"
            ) from None
        except DeviceError:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise OnnxError(f"{_described(node, given)}: {error}") from error
    return look_up(graph.outputs)
