"""A model as plain nodes and arrays, with everything that it needs and we lack noted on the way."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from tinycore_onnx.contrib import as_standard
from tinycore_onnx.errors import OnnxError
from tinycore_onnx.files import TensorReader
from tinycore_onnx.operators.registry import OPERATORS
from tinycore_onnx.values import Array, Value

_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64}
_IGNORED_ATTRIBUTES = {"consumed_inputs"}  # a hint for memory reuse, in opsets before 6


@dataclass(eq=False)
class Node:
    """An absent input or output has an empty name. `kind` has its domain in front, if any."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    opset: int = onnx.defs.onnx_opset_version()
    name: str = ""
    function: Function | None = None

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


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class GraphBuilder:
    def __init__(self, opsets: Sequence[onnx.OperatorSetIdProto], read: TensorReader) -> None:
        self._opsets = {"": 1} | {_domain(x.domain): x.version for x in opsets}
        self._read = read
        self.unsupported: Counter[str] = Counter()
        self.arguments: Mapping[str, AttributeProto] = {}
        """The attributes of the call, while building a function's body."""

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self._read(sparse.values), self._read(sparse.indices)
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[
            indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        ] = values
        return dense

    def _attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._read(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._dense(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self.graph(attribute.g)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
        return helper.get_attribute_value(attribute)

    def _nodes(self, proto: onnx.NodeProto) -> list[Node]:
        domain = _domain(proto.domain)
        given = {
            x.name: self.arguments.get(x.ref_attr_name) if x.ref_attr_name else x
            for x in proto.attribute
            if x.name not in _IGNORED_ATTRIBUTES
        }
        present = {name: x for name, x in given.items() if x is not None and x.type}
        node = Node(
            f"{domain}.{proto.op_type}" if domain else proto.op_type,
            list(proto.input),
            list(proto.output),
            {name: self._attribute(x) for name, x in present.items()},
            self._opsets.get(domain, 1),
            proto.name,
        )
        if node.outputs and (
            steps := as_standard(node.kind, node.inputs, node.outputs[0], node.attributes)
        ):
            return [
                Node(kind, [*inputs], [output], own, name=node.name)
                for kind, inputs, output, own in steps
            ]
        operator = OPERATORS.get(node.kind)
        lacking = "" if operator is None else operator.lacks(node)
        if node.kind != "Constant" and (operator is None or lacking):
            node.function = Function.find(proto, node.opset, present)
            if node.function is None:
                self.unsupported[f"{node.kind} {lacking}".strip()] += 1
        return [node]

    def body(self, graph: Graph, protos: Sequence[onnx.NodeProto]) -> Graph:
        for node in itertools.chain.from_iterable(map(self._nodes, protos)):
            if node.kind != "Constant":
                graph.nodes.append(node)
            elif len(node.attributes) == len(node.outputs) == 1:
                ((name, value),) = node.attributes.items()
                dtype = _CONSTANT_TYPES.get(name.removesuffix("s"))
                graph.constants[node.outputs[0]] = np.asarray(value, dtype)
            else:
                raise OnnxError(f"the Constant {node.name!r} does not have exactly one value")
        return graph

    def graph(self, proto: onnx.GraphProto) -> Graph:
        constants = {x.name: self._read(x) for x in proto.initializer}
        constants |= {x.values.name: self._dense(x) for x in proto.sparse_initializer}
        inputs = [x.name for x in proto.input if x.name not in constants]
        return self.body(Graph(inputs, [x.name for x in proto.output], [], constants), proto.node)

    def check(self) -> None:
        if self.unsupported:
            listed = (
                f"{kind} ({count} node{'s' * (count > 1)})"
                for kind, count in sorted(self.unsupported.items())
            )
            raise OnnxError(f"the model has operators that tinycore lacks: {', '.join(listed)}")


class Function:
    """One use of an operator that the standard defines by other operators."""

    def __init__(self, schema: onnx.defs.OpSchema, call: onnx.NodeProto, opset: int) -> None:
        self._schema, self._call, self._opset = schema, call, opset
        self._bodies: dict[tuple[bytes, ...], Graph] = {}

    @staticmethod
    def find(
        proto: onnx.NodeProto, opset: int, attributes: Mapping[str, AttributeProto]
    ) -> Function | None:
        try:
            schema = onnx.defs.get_schema(proto.op_type, opset, _domain(proto.domain))
        except onnx.defs.SchemaError:
            return None
        defined = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        if not defined or not attributes.keys() <= schema.attributes.keys():
            return None
        call = helper.make_node(proto.op_type, proto.input, proto.output, domain=proto.domain)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        return Function(schema, call, opset)

    def _definition(self, types: Sequence[bytes]) -> onnx.FunctionProto:
        schema: Any = self._schema
        versions = (
            schema.function_opset_versions or schema.context_dependent_function_opset_versions
        )
        version = max((x for x in versions if x <= self._opset), default=min(versions))
        if schema.function_opset_versions:
            return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
        call = self._call.SerializeToString()
        return onnx.FunctionProto.FromString(
            schema.get_context_dependent_function_with_opset_version(version, call, types)
        )

    def body(self, input_types: Sequence[onnx.TypeProto]) -> Graph:
        types = tuple([x.SerializeToString() for x in input_types])
        if types not in self._bodies:
            definition = self._definition(types)
            if not definition.node:
                raise OnnxError("the standard defines no result for such inputs and attributes")
            builder = GraphBuilder(definition.opset_import, TensorReader(None))
            defaults = {name: x.default_value for name, x in self._schema.attributes.items()}
            builder.arguments = defaults | {x.name: x for x in self._call.attribute}
            wanted = [
                own if name else "" for own, name in zip(definition.output, self._call.output)
            ]
            graph = builder.body(Graph(list(definition.input), wanted, [], {}), definition.node)
            builder.check()
            graph.drop_unused()
            self._bodies[types] = graph
        return self._bodies[types]
