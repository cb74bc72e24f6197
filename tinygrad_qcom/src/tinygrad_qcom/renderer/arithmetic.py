"""Scalar arithmetic as NIR text, in the form that `compiler/nir_builder.py` reads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tinycore.backend import DType, Ops, UOp, bounds

_FLOAT = {
    Ops.NEG: "fneg",
    Ops.FLOOR: "ffloor",
    Ops.TRUNC: "ftrunc",
    Ops.ROUND: "fround_even",
    Ops.SQRT: "fsqrt",
    Ops.ADD: "fadd",
    Ops.SUB: "fsub",
    Ops.MUL: "fmul",
    Ops.MULADD: "ffma",
    Ops.CMPLT: "flt",
    Ops.CMPLE: "fge",
    Ops.CMPEQ: "feq",
    Ops.CMPNE: "fneu",
}
_UNSIGNED = {
    Ops.NEG: "ineg",
    Ops.ABS: "mov",
    Ops.ADD: "iadd",
    Ops.SUB: "isub",
    Ops.MUL: "imul",
    Ops.TRUNCDIV: "udiv",
    Ops.TRUNCMOD: "umod",
    Ops.MAX: "umax",
    Ops.MIN: "umin",
    Ops.AND: "iand",
    Ops.OR: "ior",
    Ops.XOR: "ixor",
    Ops.SHL: "ishl",
    Ops.SHR: "ushr",
    Ops.CMPLT: "ult",
    Ops.CMPLE: "uge",
    Ops.CMPEQ: "ieq",
    Ops.CMPNE: "ine",
}
_SIGNED = _UNSIGNED | {
    Ops.ABS: "iabs",
    Ops.TRUNCDIV: "idiv",
    Ops.TRUNCMOD: "irem",
    Ops.MAX: "imax",
    Ops.MIN: "imin",
    Ops.SHR: "ishr",
    Ops.CMPLT: "ilt",
    Ops.CMPLE: "ige",
}
_BOOL = {
    **dict.fromkeys((Ops.OR, Ops.MAX, Ops.ADD), "ior"),
    **dict.fromkeys((Ops.AND, Ops.MIN, Ops.MUL), "iand"),
    **dict.fromkeys((Ops.XOR, Ops.CMPNE), "ixor"),
}
_NAMES = {"f": _FLOAT, "u": _UNSIGNED, "i": _SIGNED}
_SHORT = 1 << 23
"""Factors from 0 up to this multiply in one instruction, and others in three.

Negative ones would too, but where all work items agree Mesa 25.2 takes them for unsigned.
"""


def width(dtype: DType) -> int:
    return 1 if dtype.kind == "b" else dtype.bits


def _is_short(node: UOp) -> bool:
    lowest, highest = bounds(node)
    return node.dtype.bits == 32 and lowest >= 0 and highest < _SHORT


def reciprocal(divisor: int, highest: int) -> tuple[int, int] | None:
    """A short factor and a shift that divide every number from 0 to `highest`, in 32 bits."""
    for shift in range(32):
        factor = -(-(1 << shift) // divisor)
        exact = (factor * divisor - (1 << shift)) * highest < 1 << shift
        if exact and factor < _SHORT and factor * highest < 1 << 32:
            return factor, shift
    return None


class Arithmetic:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def emit(self, *words: object) -> None:
        self.lines.append(" ".join(map(str, words)))

    def value(self, *words: object) -> str:
        name = f"%{next(self._numbers)}"
        self.emit(name, "=", *words)
        return name

    def word(self, number: int, bits: int = 32) -> str:
        return self.value("const", bits, hex(number % (1 << bits)))

    def literal(self, number: float, dtype: DType) -> str:
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                number = np.array(number, f"f{dtype.itemsize}").view(f"u{dtype.itemsize}").item()
        return self.word(int(number), width(dtype))

    def cast(self, x: str, old: DType, new: DType) -> str:
        if old is new:
            return x
        if new.kind == "b":
            return self.value("fneu" if old.kind == "f" else "ine", x, self.literal(0, old))
        if old.kind == "b":
            return self.value("bcsel", x, self.literal(1, new), self.literal(0, new))
        if new.kind == "f":
            return self.value(f"{old.kind}2f{new.bits}" + "_rtne" * (new.bits == 16), x)
        if old.kind != "f":
            return x if old.bits == new.bits else self.value(f"{old.kind}2{old.kind}{new.bits}", x)
        result = self.value(f"f2{new.kind}{new.bits}", x)
        for beyond, answer in (
            (self.value("fge", x, self.literal(new.max + 1, old)), new.max),
            (self.value("fge", self.literal(new.min, old), x), new.min),
            (self.value("fneu", x, x), 0),
        ):
            result = self.value("bcsel", beyond, self.literal(answer, new), result)
        return result

    def elementwise(self, node: UOp, operands: Sequence[str]) -> str:
        """One lane of `node`."""
        op, dtype = node.op, node.src[-1].dtype.scalar
        if op is Ops.CAST:
            return self.cast(operands[0], dtype, node.dtype.scalar)
        if op is Ops.BITCAST:
            return operands[0]
        if op is Ops.WHERE:
            return self.value("bcsel", *operands)
        if dtype.kind == "f" and op is Ops.ABS:  # Mesa's own may leave the sign of a NaN
            return self.value("iand", operands[0], self.word(0x7FFFFFFF))
        if op is Ops.DIV:
            return self._quotient(operands[0], operands[1], dtype)
        if dtype.kind == "f" and op in (Ops.MAX, Ops.MIN):
            return self._extreme(node, *operands)
        if dtype.kind == "b":
            if op in _BOOL:
                return self.value(_BOOL[op], *operands)
            operands = [self.value("b2i32", x) for x in operands]
        elif dtype.kind != "f" and (result := self._integer(node, *operands)):
            return result
        names = _NAMES.get(dtype.kind, _UNSIGNED)
        return self.value(names[op], *operands[:: -1 if op is Ops.CMPLE else 1])

    def _quotient(self, a: str, b: str, dtype: DType) -> str:
        """A huge divisor is scaled, since its reciprocal would be subnormal, and so zero."""
        huge = self.value("flt", self.literal(2.0**126, dtype), self.value("fabs", b))
        scale = self.value("bcsel", huge, self.literal(0.25, dtype), self.literal(1, dtype))
        return self.value("fmul", self.value("fdiv", a, self.value("fmul", b, scale)), scale)

    def _extreme(self, node: UOp, a: str, b: str) -> str:
        """The hardware's own would drop a NaN."""
        other = node.src[1]
        if node.src[0].op is Ops.CONST:
            a, b, other = b, a, node.src[0]
        takes_b = self.value("flt", *((a, b) if node.op is Ops.MAX else (b, a)))
        if other.op is not Ops.CONST or other.arg != other.arg:
            takes_b = self.value("ior", takes_b, self.value("fneu", b, b))
        return self.value("bcsel", takes_b, b, a)

    def _integer(self, node: UOp, a: str, b: str = "", c: str = "") -> str | None:
        """The ops that are more than a name."""
        op, src = node.op, node.src
        if op in (Ops.MUL, Ops.MULADD):
            if src[1].op is Ops.CONST and -_SHORT < src[1].arg < 0 and _is_short(src[0]):
                product = self.value("ineg", self.value("imul24", a, self.word(-src[1].arg)))
            else:
                product = self.value("imul24" if all(map(_is_short, src[:2])) else "imul", a, b)
            return self.value("iadd", product, c) if c else product
        if op in (Ops.SHL, Ops.SHR) and node.dtype.bits != 32:
            return self.value(_NAMES[node.dtype.kind][op], a, self.value("u2u32", b))
        if op not in (Ops.TRUNCDIV, Ops.TRUNCMOD) or min(bounds(x)[0] for x in src) < 0:
            return None
        divisor = src[1].arg if src[1].op is Ops.CONST else 0
        if divisor & (divisor - 1) and all(map(_is_short, src)):
            if found := reciprocal(divisor, int(bounds(src[0])[1])):
                product = self.value("imul24", a, self.word(found[0]))
                quotient = self.value("ushr", product, self.word(found[1]))
                if op is Ops.TRUNCDIV:
                    return quotient
                return self.value("isub", a, self.value("imul24", quotient, b))
        return self.value(_UNSIGNED[op], a, b)
