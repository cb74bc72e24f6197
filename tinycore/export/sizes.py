"""Sizes and scalars in a header: a number, or a tagged list that computes one from variables."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinycore.ir.ops import Ops
from tinycore.ir.uop import UOp

_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: b and a // b,
    "mod": lambda a, b: b and a % b,
    "max": max,
    "min": min,
}


def encode(x: UOp | int | float, variables: Mapping[UOp, int]) -> Any:
    """`variables` numbers the bindings that are arguments. Any other keeps its present value."""
    if not isinstance(x, UOp):
        return ["float", x.hex()] if isinstance(x, float) else int(x)
    if x in variables:
        return ["variable", variables[x]]
    if x.op in (Ops.CONST, Ops.BIND):
        return encode((x.src[1] if x.src else x).arg, variables)
    operands = [encode(src, variables) for src in x.src]
    if x.op is Ops.NEG:
        return ["sub", 0, *operands]
    if x.op is Ops.AFFINE:
        total = x.arg[1]
        for coefficient, operand in zip(x.arg[0], operands):
            total = ["add", total, ["mul", coefficient, operand]]
        return total
    if x.op.name.lower() not in _OPERATIONS:
        raise ValueError(f"the size {x!r} cannot be exported; bind each Variable in it")
    return [x.op.name.lower(), *operands]


def is_size(x: Any, variable_count: int) -> bool:
    match x:
        case ["variable", int(number)]:
            return 0 <= number < variable_count
        case [str(name), a, b]:
            return name in _OPERATIONS and all(is_size(y, variable_count) for y in (a, b))
    return type(x) is int and abs(x) <= 1 << 63


def evaluate(x: Any, values: Sequence[int]) -> Any:
    match x:
        case ["variable", number]:
            return values[number]
        case ["float", text]:
            return float.fromhex(text)
        case [name, a, b]:
            return _OPERATIONS[name](evaluate(a, values), evaluate(b, values))
    return x
