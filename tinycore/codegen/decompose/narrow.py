"""Does the arithmetic of narrow floats in float32, rounding back after each op.

A type that the target can store stays on the nodes that only move it. Any other type becomes the
unsigned integer of its width, and is converted bit by bit, without float32 subnormals.
"""

from __future__ import annotations

import numpy as np

from tinycore.ir.dtype import DType, FloatFormat, dtypes, integer_type
from tinycore.ir.graph import rebuild
from tinycore.ir.numbers import encode, numpy_type
from tinycore.ir.ops import ELEMENTWISE, Ops
from tinycore.ir.target import Target
from tinycore.ir.uop import UOp, alu, const

_COMPUTING = (ELEMENTWISE - {Ops.WHERE, Ops.BITCAST}) | {Ops.HORIZONTAL}
_MANTISSA_BITS, _BIAS = 23, 127
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


def is_foreign(dtype: DType, target: Target) -> bool:
    """Whether `dtype` is a narrow float that the target has no arithmetic for."""
    return dtype.kind == "f" and dtype.bits < 32 and dtype.scalar not in target.dtypes


def lower_narrow_floats(graph: UOp, target: Target) -> UOp:
    def vanishes(dtype: DType) -> bool:
        return is_foreign(dtype, target) and dtype.scalar not in target.storage_dtypes

    def widened(old: UOp, new: UOp) -> UOp:
        if not is_foreign(old.dtype, target):
            return new
        if old.op is Ops.CONST:
            return const(old.arg, dtypes.float32.vec(old.dtype.lanes))
        return _widen(new, old.dtype) if vanishes(old.dtype) else new.cast(dtypes.float32)

    def build(node: UOp, src: tuple[UOp, ...]) -> UOp:
        op, dtype = node.op, node.dtype
        if op is Ops.BITCAST:
            return src[0].bitcast(_code_type(dtype) if vanishes(dtype) else dtype)
        if op not in _COMPUTING:
            if not vanishes(dtype):
                return node.with_src(src)
            arg = _code_of(node.arg, dtype) if op is Ops.CONST else node.arg
            return UOp(op, _code_type(dtype), src, arg)
        if op in (Ops.NEG, Ops.ABS) and vanishes(dtype) and _format(dtype).specials != "fnuz":
            sign = 1 << dtype.bits - 1
            return src[0] ^ sign if op is Ops.NEG else src[0] & sign - 1
        src = tuple(map(widened, node.src, src))
        rounds = is_foreign(dtype, target)
        wide = dtypes.float32.vec(dtype.lanes) if rounds else dtype
        result = src[0].cast(wide) if op is Ops.CAST else UOp(op, wide, src, node.arg)
        if not rounds:
            return result
        return _narrow(result, dtype) if vanishes(dtype) else result.cast(dtype)

    return rebuild(graph, build)


def _format(dtype: DType) -> FloatFormat:
    assert dtype.format is not None
    return dtype.format


def _code_type(dtype: DType) -> DType:
    return integer_type(dtype.bits, signed=False).vec(dtype.lanes)


def _code_of(value: float, dtype: DType) -> int:
    return encode(np.array([value], numpy_type(dtype)), dtype).view(f"u{dtype.itemsize}").item()


def _widen(code: UOp, dtype: DType) -> UOp:
    """The float32 value of each code."""
    if dtype.scalar is dtypes.bfloat16:
        return (code.cast(dtypes.uint32) << 16).bitcast(dtypes.float32)
    exponent_bits, mantissa_bits, bias, specials = _format(dtype)
    sign = 1 << dtype.bits - 1
    code = code.cast(dtypes.int32)
    magnitude = code & sign - 1
    aligned = magnitude << _MANTISSA_BITS - mantissa_bits
    subnormal = magnitude.cast(dtypes.float32) * 2.0 ** (1 - bias - mantissa_bits)
    normal = aligned + (_BIAS - bias << _MANTISSA_BITS)
    bits = (magnitude < 1 << mantissa_bits).where(subnormal.bitcast(dtypes.int32), normal)
    if specials == "ieee":
        is_finite = magnitude < (1 << exponent_bits) - 1 << mantissa_bits
        bits = is_finite.where(bits, aligned | _INFINITY)
    else:
        is_nan = alu(Ops.CMPEQ, *((magnitude, sign - 1) if specials == "fn" else (code, sign)))
        bits = is_nan.where(_NAN, bits)
    return (bits | (code & sign) << 32 - dtype.bits).bitcast(dtypes.float32)


def _round_off(bits: UOp, count: int) -> UOp:
    """`bits / 2**count`, to the nearest and ties to even. A carry moves on into the exponent."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _narrow(x: UOp, dtype: DType) -> UOp:
    """The code nearest to each float32."""
    is_nan = alu(Ops.CMPNE, x, x)
    if dtype.scalar is dtypes.bfloat16:
        code = _round_off(x.bitcast(dtypes.uint32), 16)
        return is_nan.where(_NAN >> 16, code).cast(dtypes.uint16)
    exponent_bits, mantissa_bits, bias, specials = _format(dtype)
    sign = 1 << dtype.bits - 1
    dropped = _MANTISSA_BITS - mantissa_bits
    size = alu(Ops.ABS, x)
    normal = _round_off(size.bitcast(dtypes.int32) - (_BIAS - bias << _MANTISSA_BITS), dropped)
    # The last place of this number is the smallest subnormal, so adding it rounds as needed.
    anchor = const(2.0 ** (1 - bias + dropped), x.dtype)
    subnormal = (size + anchor).bitcast(dtypes.int32) & (1 << _MANTISSA_BITS) - 1
    magnitude = (size < 2.0 ** (1 - bias)).where(subnormal, normal)
    sign_bit = x.bitcast(dtypes.int32) >> 32 - dtype.bits & sign
    if specials == "ieee":
        infinity = (1 << exponent_bits) - 1 << mantissa_bits
        code = is_nan.where(sign - 1, alu(Ops.MIN, magnitude, infinity)) | sign_bit
    elif specials == "fn":
        code = alu(Ops.MIN, magnitude, sign - 1) | sign_bit
    else:
        code = (magnitude < sign).where((magnitude > 0).where(magnitude | sign_bit, 0), sign)
    return code.cast(_code_type(dtype))
