"""The table of operators. A function's signature says how a node's inputs and attributes reach it.

Inputs fill the parameters in order, and attributes by name, so an attribute that a later opset made
an input is one parameter. `Tensor` uploads what the host has; `Ints`, `int`, `float` and `Array`
read the value on the host; any other annotation passes it as it is. `node` gets the node.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tinycore import Tensor
from tinycore_onnx.values import Value, to_array, to_tensor

if TYPE_CHECKING:
    from tinycore_onnx.graph import Node

F = TypeVar("F", bound=Callable[..., Any])

_ON_HOST: dict[str, Callable[[Any], Any]] = {
    "Ints": lambda x: [int(item) for item in to_array(x).ravel().tolist()],
    "int": lambda x: int(to_array(x).item()),
    "float": lambda x: float(to_array(x).item()),
    "Array": to_array,
}


class Operator:
    def __init__(self, function: Callable[..., Any], fold: Any, since: int) -> None:
        self.function, self.since = function, since
        self.fold = function if fold is True else fold
        signature = inspect.signature(function)
        self.returns_tensor = "Tensor" in str(signature.return_annotation)
        parameters = signature.parameters.values()
        self._types = {x.name: str(x.annotation).removesuffix(" | None") for x in parameters}
        self._positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
        self._rest = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), None)

    def lacks(self, node: Node) -> str:
        """What keeps this from running `node`, or nothing."""
        if node.opset < self.since:
            return f"of opset {node.opset}"
        if unknown := sorted(node.attributes.keys() - self._types.keys()):
            return f"with the attribute {', '.join(unknown)}"
        if self._rest is None and any(node.inputs[len(self._positional) :]):
            return f"with {len(node.inputs)} inputs"
        return ""

    def host_inputs(self, node: Node) -> Iterator[str]:
        pairs = zip(self._positional, node.inputs)
        return (name for parameter, name in pairs if self._types[parameter] in _ON_HOST)

    def run(self, node: Node, inputs: list[Value], attributes: dict[str, Any]) -> Sequence[Value]:
        folds = self.fold is not None and not any(isinstance(x, Tensor) for x in inputs)

        def converted(parameter: str, x: Value) -> Any:
            kind = self._types[parameter]
            if x is None or (kind == "Tensor" and folds):
                return x
            return to_tensor(x) if kind == "Tensor" else _ON_HOST.get(kind, lambda x: x)(x)

        named = {"node": node} if "node" in self._types else {}
        named |= {name: converted(name, x) for name, x in attributes.items()}
        given = [converted(*pair) for pair in zip(self._positional, inputs)]
        if self._rest is not None:
            given += [converted(self._rest, x) for x in inputs[len(given) :]]
        else:
            named |= {name: x for name, x in zip(self._positional, given) if x is not None}
            given = []
        with np.errstate(all="ignore"):
            result = (self.fold if folds else self.function)(*given, **named)
        results = result if isinstance(result, tuple) else (result,)
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]


OPERATORS: dict[str, Operator] = {}


def operator(*kinds: str, fold: Any = None, since: int = 1) -> Callable[[F], F]:
    """Register a function, which returns a value or a tuple of them.

    `fold` is its twin in NumPy, used when the host knows all inputs; True if it serves for both.
    """

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(kinds, Operator(function, fold, since)))
        return function

    return register
