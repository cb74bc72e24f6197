"""What each elementwise op means, in NumPy. Constant folding and the reference device use it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tinycore.ir.dtype import DType, Scalar
from tinycore.ir.numbers import Array, convert, decode, encode, storage_type
from tinycore.ir.ops import TRANSCENDENTAL, Ops


def _truncated_quotient(a: Array, b: Array) -> Array:
    return np.floor_divide(a - np.fmod(a, b), b)


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


# NumPy already has the corners that the IR wants: an integer divided by 0 gives 0 and leaves 0,
# the lowest integer over -1 wraps, and a shift by the width or more (or by a negative amount)
# shifts every bit out.
_FUNCTIONS: dict[Ops, Callable[..., Array]] = {
    Ops.NEG: np.negative,
    Ops.ABS: np.abs,
    Ops.FLOOR: np.floor,
    Ops.TRUNC: np.trunc,
    Ops.ROUND: np.rint,
    Ops.SQRT: np.sqrt,
    Ops.EXP: np.exp,
    Ops.EXP2: np.exp2,
    Ops.EXPM1: np.expm1,
    Ops.LOG: np.log,
    Ops.LOG2: np.log2,
    Ops.LOG1P: np.log1p,
    Ops.SIN: np.sin,
    Ops.COS: np.cos,
    Ops.ATAN: np.arctan,
    Ops.TANH: np.tanh,
    Ops.ERF: _erf,
    Ops.ADD: np.add,
    Ops.SUB: np.subtract,
    Ops.MUL: np.multiply,
    Ops.DIV: np.divide,
    Ops.POW: np.float_power,
    Ops.FMOD: np.fmod,
    Ops.FLOORDIV: np.floor_divide,
    Ops.MOD: np.remainder,
    Ops.TRUNCDIV: _truncated_quotient,
    Ops.TRUNCMOD: np.fmod,
    Ops.MAX: np.maximum,
    Ops.MIN: np.minimum,
    Ops.AND: np.bitwise_and,
    Ops.OR: np.bitwise_or,
    Ops.XOR: np.bitwise_xor,
    Ops.SHL: np.left_shift,
    Ops.SHR: np.right_shift,
    Ops.CMPLT: np.less,
    Ops.CMPLE: np.less_equal,
    Ops.CMPEQ: np.equal,
    Ops.CMPNE: np.not_equal,
    Ops.WHERE: np.where,
    Ops.MULADD: lambda a, b, c: a * b + c,
}


def apply(op: Ops, dtype: DType, operands: Sequence[Array], source: DType) -> Array:
    """The result, of type `dtype`, of an elementwise op whose first operand has type `source`."""
    with np.errstate(all="ignore"):
        if op is Ops.CAST:
            return convert(operands[0], dtype)
        if op is Ops.BITCAST:
            return decode(encode(operands[0], source).view(storage_type(dtype)), dtype)
        if op in TRANSCENDENTAL:
            operands = [operand.astype(np.float64) for operand in operands]
        return convert(np.asarray(_FUNCTIONS[op](*operands)), dtype)


def reduce_last_axis(op: Ops, dtype: DType, values: Array) -> Array:
    """Reduce with ADD, MUL, MAX or MIN."""
    function = _FUNCTIONS[op]
    assert isinstance(function, np.ufunc)
    with np.errstate(all="ignore"):
        return convert(function.reduce(values, -1, values.dtype, keepdims=True), dtype)


def identity(op: Ops, dtype: DType) -> Scalar:
    """The reduction of no elements."""
    return {Ops.ADD: 0, Ops.MUL: 1, Ops.MAX: dtype.min, Ops.MIN: dtype.max}[op]
