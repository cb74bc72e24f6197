"""Leaves float64 as its bits in a uint64, for a target that has no arithmetic for it.

It can still be moved, selected, and cast to and from the other floats. That is enough to take
NumPy's default type in and to give it back. Anything else is refused.
"""

from __future__ import annotations

import struct

from tinycore.codegen.errors import TargetError
from tinycore.ir.dtype import dtypes
from tinycore.ir.graph import rebuild
from tinycore.ir.ops import ELEMENTWISE, Ops
from tinycore.ir.uop import UOp, alu, const

_COMPUTING = (ELEMENTWISE - {Ops.WHERE, Ops.BITCAST}) | {Ops.HORIZONTAL, Ops.MMA}
_REBIAS = 1023 - 127
_INFINITY = 0x7F800000


def lower_doubles(graph: UOp) -> UOp:
    def build(node: UOp, src: tuple[UOp, ...]) -> UOp:
        is_double = node.dtype.scalar is dtypes.float64
        code = dtypes.uint64.vec(node.dtype.lanes)
        if node.op is Ops.BITCAST:
            return src[0].bitcast(code if is_double else node.dtype)
        involved = [x.dtype.scalar for x in (node, *node.src)]
        if node.op in _COMPUTING and dtypes.float64 in involved:
            if node.op is not Ops.CAST or any(dtype.kind != "f" for dtype in involved):
                raise TargetError(
                    "has no float64 arithmetic; cast to float32 first, as with `x.float()`, or use "
                    "another device"
                )
            if is_double:
                return _widen(src[0].cast(dtypes.float32))
            return _narrow(src[0]).cast(node.dtype)
        if not is_double:
            return node.with_src(src)
        if node.op is Ops.CONST:
            return const(int.from_bytes(struct.pack("<d", node.arg), "little"), code)
        return node.bitcast(code) if node.op is Ops.VARIABLE else UOp(node.op, code, src, node.arg)

    return rebuild(graph, build)


def _widen(x: UOp) -> UOp:
    bits = x.bitcast(dtypes.uint32)
    size = bits & (1 << 31) - 1
    # A subnormal is a whole number of 2**-149, and that number is a normal float.
    is_small = size < 1 << 23
    normal = is_small.where(size.cast(dtypes.float32).bitcast(dtypes.uint32), size)
    rebias = is_small.where(const(_REBIAS - 149, bits.dtype), _REBIAS)
    rebias = alu(Ops.CMPEQ, size, 0).where(0, (size < _INFINITY).where(rebias, 2 * _REBIAS))
    high = (normal >> 3) + (rebias << 20) | bits & 1 << 31
    return high.cast(dtypes.uint64) << 32 | (normal << 29).cast(dtypes.uint64)


def _narrow(code: UOp) -> UOp:
    """The nearest float32, ties to even."""
    low, high = code.cast(dtypes.uint32), (code >> 32).cast(dtypes.uint32)
    exponent = (high >> 20 & 0x7FF).cast(dtypes.int32) - _REBIAS
    # The leading one, 23 bits that stay, and 5 to round by. The last stands for all the rest.
    fraction = (high & 0xFFFFF) << 8 | low >> 24 | alu(Ops.CMPNE, low << 8, 0).cast(dtypes.uint32)
    digits = fraction | 1 << 28
    dropped = alu(Ops.MIN, alu(Ops.MAX, 6 - exponent, 5), 31).cast(dtypes.uint32)
    below_half = (const(1, low.dtype) << dropped - 1) - 1
    rounded = digits + below_half + (digits >> dropped & 1) >> dropped
    field = alu(Ops.MIN, alu(Ops.MAX, exponent - 1, 0), 254).cast(dtypes.uint32)
    size = alu(Ops.MIN, (field << 23) + rounded, _INFINITY)
    is_nan = alu(Ops.CMPEQ, exponent, 0x7FF - _REBIAS) & (fraction > 0)
    return (is_nan.where(0x7FC00000, size) | high & 1 << 31).bitcast(dtypes.float32)
