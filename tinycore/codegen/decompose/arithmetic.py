"""Leaves integer and boolean arithmetic that a renderer can emit as raw instructions.

Guards and fix-ups are left out wherever the operands' bounds show that they cannot matter.
"""

from __future__ import annotations

from tinycore.ir.graph import rebuild
from tinycore.ir.ops import Ops
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp, alu, const
from tinycore.symbolic.bounds import Interval, bounds

_DIVISIONS = frozenset({Ops.FLOORDIV, Ops.MOD, Ops.TRUNCDIV, Ops.TRUNCMOD})
_SHIFTS = frozenset({Ops.SHL, Ops.SHR})
_PARTIAL = _DIVISIONS | _SHIFTS
_AS_LOGIC = {Ops.ADD: Ops.OR, Ops.MAX: Ops.OR, Ops.MUL: Ops.AND, Ops.MIN: Ops.AND}


def needs_legalizing(node: UOp, target: Target) -> bool:
    op = node.op
    if op is Ops.MULADD:
        return op not in target.ops
    if op in _PARTIAL:
        return True
    return node.dtype.kind == "b" and (node.arg if op is Ops.HORIZONTAL else op) in _AS_LOGIC


def legalize_arithmetic(graph: UOp, target: Target) -> UOp:
    # One sweep, not rules run to a fixed point: bounds cannot tell that a divisor is guarded.
    def build(node: UOp, src: tuple[UOp, ...]) -> UOp:
        if not needs_legalizing(node, target):
            return node.with_src(src)
        if node.op in _PARTIAL:
            return _make_total(node, *src)
        if node.op is Ops.MULADD:
            a, b, c = src
            return a * b + c
        if node.op is Ops.HORIZONTAL:
            return UOp(node.op, node.dtype, src, _AS_LOGIC[node.arg])
        return alu(_AS_LOGIC[node.op], *src)

    return rebuild(graph, build)


def _make_total(node: UOp, a: UOp, b: UOp) -> UOp:
    """Bounds are those of the original operands, which fix-ups have not yet blurred."""
    if node.op in _SHIFTS:
        return _shift(node.op, a, b, bounds(node.src[1]))
    return _divide(node.op, a, b, bounds(node.src[0]), bounds(node.src[1]))


def _shift(op: Ops, x: UOp, amount: UOp, amounts: Interval) -> UOp:
    last = x.dtype.bits - 1
    if amounts[0] >= 0 and amounts[1] <= last:
        return alu(op, x, amount)
    inside = alu(Ops.CMPEQ, amount & ~last, 0)
    if op is Ops.SHR and x.dtype.kind == "i":
        return x >> inside.where(amount, last)
    return inside.where(alu(op, x, amount & last), 0)


def _divide(op: Ops, a: UOp, b: UOp, dividends: Interval, divisors: Interval) -> UOp:
    wants_quotient = op in (Ops.FLOORDIV, Ops.TRUNCDIV)
    same_sign = min(dividends[0], divisors[0]) >= 0 or max(dividends[1], divisors[1]) <= 0
    floors = op in (Ops.FLOORDIV, Ops.MOD)
    low, high = divisors
    if low == high and abs(low) <= 1:
        zero = const(0, a.dtype)
        return {-1: -a, 0: zero, 1: a}[low] if wants_quotient else zero
    if low == high and low > 0 and low.bit_count() == 1 and (floors or same_sign):
        return a >> low.bit_length() - 1 if wants_quotient else a & low - 1

    # Dividing by 1 instead leaves no remainder, and gives the wrapped quotient of an overflow.
    divisor = b
    may_be_zero = low <= 0 <= high
    if may_be_zero:
        divisor = alu(Ops.CMPEQ, b, 0).where(1, divisor)
    if low <= -1 <= high and dividends[0] == a.dtype.min:
        divisor = (alu(Ops.CMPEQ, a, a.dtype.min) & alu(Ops.CMPEQ, b, -1)).where(1, divisor)

    result = alu(Ops.TRUNCDIV if wants_quotient else Ops.TRUNCMOD, a, divisor)
    if floors and not same_sign:
        remainder = a - result * divisor if wants_quotient else result
        if low >= 0 or high <= 0:
            rounded_up = remainder < 0 if low >= 0 else remainder > 0
        else:
            rounded_up = alu(Ops.CMPNE, remainder, 0) & ((remainder ^ divisor) < 0)
        result = rounded_up.where(result - 1 if wants_quotient else result + divisor, result)
    return alu(Ops.CMPEQ, b, 0).where(0, result) if may_be_zero and wants_quotient else result
