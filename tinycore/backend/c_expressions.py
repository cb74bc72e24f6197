"""The IR's elementwise ops as C expressions that have no undefined behaviour.

All is written in terms of a few methods, which a dialect overrides. Only a dialect that has vector
arithmetic is ever given a vector type. Operands are names or in parentheses, and may be repeated.
"""

from __future__ import annotations

import math

import numpy as np

from tinycore.ir.dtype import DType, Scalar, dtypes, integer_type
from tinycore.ir.numbers import saturation_type
from tinycore.ir.ops import COMPARISONS, TRANSCENDENTAL, Ops

_TYPES = {
    dtypes.bool: "bool",
    dtypes.int8: "signed char",
    dtypes.int16: "short",
    dtypes.int32: "int",
    dtypes.int64: "long long",
    dtypes.uint8: "unsigned char",
    dtypes.uint16: "unsigned short",
    dtypes.uint32: "unsigned",
    dtypes.uint64: "unsigned long long",
    dtypes.float16: "_Float16",
    dtypes.float32: "float",
    dtypes.float64: "double",
}
_OPERATORS = {
    Ops.ADD: "+",
    Ops.SUB: "-",
    Ops.MUL: "*",
    Ops.DIV: "/",
    Ops.TRUNCDIV: "/",
    Ops.TRUNCMOD: "%",
    Ops.AND: "&",
    Ops.OR: "|",
    Ops.XOR: "^",
    Ops.SHL: "<<",
    Ops.SHR: ">>",
    Ops.CMPLT: "<",
    Ops.CMPLE: "<=",
    Ops.CMPEQ: "==",
    Ops.CMPNE: "!=",
}
_FUNCTIONS = {op: op.name.lower() for op in (*TRANSCENDENTAL, Ops.SQRT, Ops.FLOOR, Ops.TRUNC)} | {
    Ops.ABS: "fabs",
    Ops.ROUND: "rint",
    Ops.MULADD: "fma",
}
_OVERFLOWING = frozenset({Ops.ADD, Ops.SUB, Ops.MUL, Ops.NEG, Ops.SHL})


def _is_narrow(dtype: DType) -> bool:
    return dtype.kind == "f" and dtype.bits < 32


class CExpressions:
    """Builds expressions in plain C, and collects what they need outside the function."""

    helper_qualifiers = "static inline"
    """What comes before the return type of a function that the kernel calls."""

    def __init__(self) -> None:
        self._declarations: dict[str, None] = {}

    # What a dialect may spell otherwise.

    def declare(self, declaration: str) -> None:
        """Add a line, once, before the kernel's function."""
        self._declarations[declaration] = None

    def type_name(self, dtype: DType) -> str:
        """The type that holds a value of `dtype`."""
        return _TYPES[dtype]

    def splat(self, x: str, dtype: DType) -> str:
        """The scalar `x` in every lane of `dtype`."""
        return x

    def convert(self, x: str, old: DType, new: DType) -> str:
        """A plain cast. Integers wrap, a float is in range, and float16 meets only float32."""
        return f"(({self.type_name(new)}){x})"

    def reinterpret(self, x: str, old: DType, new: DType) -> str:
        """The bits of `x` as another type of the same width. Neither is bool."""
        name, before, after = f"{new.name}_of_{old.name}", *map(self.type_name, (old, new))
        self.declare(
            f"{self.helper_qualifiers} {after} {name}({before} x) "
            f"{{ union {{ {before} a; {after} b; }} both; both.a = x; return both.b; }}"
        )
        return f"{name}({x})"

    def compare(self, operator: str, a: str, b: str, dtype: DType) -> str:
        """The bool that `a operator b` gives for operands of `dtype`."""
        return f"({a} {operator} {b})"

    def select(self, condition: str, a: str, b: str, dtype: DType) -> str:
        """`a` where `condition` holds, and `b` elsewhere."""
        return f"({condition} ? {a} : {b})"

    def call(self, function: str, dtype: DType, *operands: str) -> str:
        """A function of `math.h`, named as for doubles, on float32 or float64."""
        return f"{function}{'f' * (dtype.bits == 32)}({', '.join(operands)})"

    # The IR's ops.

    def literal(self, value: Scalar, dtype: DType) -> str:
        """`value` in every lane of `dtype`."""
        if dtype.lanes > 1:
            return self.splat(self.literal(value, dtype.scalar), dtype)
        if dtype.kind == "b":
            return "true" if value else "false"
        if _is_narrow(dtype):
            return self.convert(self.literal(value, dtypes.float32), dtypes.float32, dtype)
        if dtype.kind == "f":
            number = np.dtype(dtype.name).type(value)
            if math.isfinite(number):
                return f"({number!s}{'f' * (dtype.bits == 32)})"
            bits = integer_type(dtype.bits, signed=False)
            code = self.literal(int(number.view(bits.name)), bits)
            return self.reinterpret(code, bits, dtype)
        # C has no negative literals, and the magnitude of the lowest value does not fit its type.
        digits = (
            f"({value + 1} - 1)" if value == dtype.min < 0 else f"{value}{'u' * (dtype.min == 0)}"
        )
        if dtype.bits == 32:
            return f"({digits})" if value < 0 else digits
        return f"(({self.type_name(dtype)}){digits})"

    def cast(self, x: str, old: DType, new: DType) -> str:
        """What CAST means."""
        if old is new:
            return x
        single = dtypes.float32.vec(old.lanes)
        if (_is_narrow(old) or _is_narrow(new)) and single not in (old, new):
            return self.cast(self.cast(x, old, single), single, new)
        if new.kind == "b":
            return self.compare("!=", x, self.literal(0, old), old)
        if old.kind == "b":
            return self.select(x, self.literal(1, new), self.literal(0, new), new)
        if old.kind != "f" or new.kind == "f":
            return self.convert(x, old, new)
        wide = saturation_type(new).vec(new.lanes)
        result = self.convert(x, old, wide)
        for operator, limit, answer in (
            (">=", self.literal(float(wide.max + 1), old), wide.max),
            ("<=", self.literal(float(wide.min), old), wide.min),
            ("!=", x, 0),
        ):
            beyond = self.compare(operator, x, limit, old)
            result = self.select(beyond, self.literal(answer, wide), result, wide)
        return self.cast(result, wide, new)

    def bitcast(self, x: str, old: DType, new: DType) -> str:
        """What BITCAST means."""
        if "f" not in (old.kind, new.kind):
            return self.cast(x, old, new)
        return x if old is new else self.reinterpret(x, old, new)

    def operation(self, op: Ops, dtype: DType, *operands: str, fits: bool = False) -> str:
        """Any other elementwise op, on operands of `dtype`. `fits` rules an overflow out."""
        x = operands[0]
        if op is Ops.WHERE:
            return self.select(x, operands[1], operands[2], dtype)
        if _is_narrow(dtype):
            return self._by_way_of(dtypes.float32, op, dtype, operands)
        if op in COMPARISONS:
            if dtype.kind == "b":
                return self._by_way_of(dtypes.int32, op, dtype, operands)
            return self.compare(_OPERATORS[op], x, operands[1], dtype)
        if op in (Ops.MAX, Ops.MIN):
            return self._extreme(op, dtype, *operands)
        if dtype.kind == "f" and op in _FUNCTIONS:
            return self.call(_FUNCTIONS[op], dtype, *operands)
        if dtype.kind in "iu" and dtype.bits < 32 and dtype.lanes == 1:
            # C would promote these to int, in which a product of two uint16 can overflow.
            return self._by_way_of(integer_type(32, dtype.kind == "i"), op, dtype, operands)
        if dtype.kind == "i" and op in _OVERFLOWING and not fits:
            return self._by_way_of(integer_type(dtype.bits, signed=False), op, dtype, operands)
        if op in _OPERATORS:
            return f"({x} {_OPERATORS[op]} {operands[1]})"
        if op is Ops.NEG:
            return f"(-{x})"
        if op is Ops.MULADD:
            product = self.operation(Ops.MUL, dtype, *operands[:2])
            return self.operation(Ops.ADD, dtype, product, operands[2])
        if op is Ops.ABS and dtype.kind == "i":
            is_negative = self.compare("<", x, self.literal(0, dtype), dtype)
            return self.select(is_negative, self.operation(Ops.NEG, dtype, x), x, dtype)
        if op is Ops.ABS:
            return x
        raise NotImplementedError(f"{type(self).__name__} has no {op} of {dtype.name}")

    def _by_way_of(self, scalar: DType, op: Ops, dtype: DType, operands: tuple[str, ...]) -> str:
        other = scalar.vec(dtype.lanes)
        result = self.operation(op, other, *(self.cast(x, dtype, other) for x in operands))
        return result if op in COMPARISONS else self.cast(result, other, dtype)

    def _extreme(self, op: Ops, dtype: DType, a: str, b: str) -> str:
        """The inner select is one instruction on most machines, and gives `a` on a NaN."""
        best = self.select(self.compare(">" if op is Ops.MAX else "<", b, a, dtype), b, a, dtype)
        return (
            self.select(self.compare("!=", b, b, dtype), b, best, dtype)
            if dtype.kind == "f"
            else best
        )
