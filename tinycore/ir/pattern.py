"""Patterns over UOps, and sets of rules made of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tinycore.ir.dtype import DType
from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp

Bindings = dict[str, UOp]
F = TypeVar("F", bound=Callable[..., Any])
_ANY = object()


class UPat:
    """Matches a node by op, scalar dtype, sources and arg. What is left out matches anything.

    A `name` captures the node; used twice, it must be the same node. With `either_order`, the two
    sources may also match the other way round.
    """

    def __init__(
        self,
        op: Ops | Iterable[Ops] | None = None,
        dtype: DType | Iterable[DType] | None = None,
        src: Sequence[UPat] | None = None,
        arg: object = _ANY,
        name: str | None = None,
        either_order: bool = False,
    ) -> None:
        self.ops = None if op is None else frozenset([op] if isinstance(op, Ops) else op)
        self.dtypes = (
            None if dtype is None else frozenset([dtype] if isinstance(dtype, DType) else dtype)
        )
        self.orders = [] if src is None else [tuple(src), tuple(src)[::-1]][: 1 + either_order]
        self.arg = arg
        self.name = name

    @staticmethod
    def var(name: str, dtype: DType | Iterable[DType] | None = None) -> UPat:
        return UPat(dtype=dtype, name=name)

    @staticmethod
    def const(arg: object = _ANY, name: str | None = None) -> UPat:
        return UPat(Ops.CONST, arg=arg, name=name)

    def match(self, node: UOp, bound: Bindings) -> list[Bindings]:
        """Every way to extend `bound` so that this pattern fits `node`."""
        if (
            (self.ops is not None and node.op not in self.ops)
            or (self.dtypes is not None and node.dtype.scalar not in self.dtypes)
            or (self.arg is not _ANY and node.arg != self.arg)
        ):
            return []
        if self.name is not None:
            if bound.get(self.name, node) is not node:
                return []
            bound = {**bound, self.name: node}
        if not self.orders:
            return [bound]
        found: list[Bindings] = []
        for patterns in self.orders:
            ways = [bound] if len(patterns) == len(node.src) else []
            for pattern, src in zip(patterns, node.src):
                if ways:
                    ways = [more for way in ways for more in pattern.match(src, way)]
            found += ways
        return found


class Rule(NamedTuple):
    pattern: UPat
    function: Callable[..., Any]
    takes_context: bool


class PatternMatcher:
    """Rules, indexed by the op at the root of their pattern and tried in the order given.

    A rule is called with the captured nodes as keywords, and with `ctx` if it has such a
    parameter. It declines by returning None or the node itself.
    """

    def __init__(self, rules: Iterable[tuple[UPat, Callable[..., Any]]] = ()) -> None:
        self.rules: list[Rule] = []
        self._by_op: dict[Ops, list[Rule]] = {op: [] for op in Ops}
        for pattern, function in rules:
            self.rule(pattern)(function)

    def rule(self, pattern: UPat) -> Callable[[F], F]:
        """A decorator that adds a rule."""

        def add(function: F) -> F:
            rule = Rule(pattern, function, "ctx" in inspect.signature(function).parameters)
            self.rules.append(rule)
            for op in pattern.ops or Ops:
                self._by_op[op].append(rule)
            return function

        return add

    def __add__(self, other: PatternMatcher) -> PatternMatcher:
        return PatternMatcher((rule.pattern, rule.function) for rule in self.rules + other.rules)

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def first_match(self, node: UOp, ctx: object = None) -> tuple[Rule, Any] | None:
        """The first rule that accepts `node`, with its answer."""
        for rule in self._by_op[node.op]:
            for bound in rule.pattern.match(node, {}):
                answer = (
                    rule.function(ctx=ctx, **bound)
                    if rule.takes_context
                    else rule.function(**bound)
                )
                if answer is not None and answer is not node:
                    return rule, answer
        return None

    def rewrite(self, node: UOp, ctx: object = None) -> Any:
        """The answer of the first rule that accepts `node`, or None."""
        match = self.first_match(node, ctx)
        return None if match is None else match[1]
