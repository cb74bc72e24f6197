"""Elementwise ops for which the hardware has a shorter way than a portable compiler finds."""

from __future__ import annotations

import math

import numpy as np

from tinycore.backend import DType, Ops, dtypes
from tinygrad_nv.renderer.assembly import Assembly


def _float(value: float) -> str:
    return f"0f{np.float32(value).view(np.uint32):08X}"


_LN2_HIGH = float(np.float32(math.log(2)))
# exp(x) = 2**t * (1 + rest), where t is x / log(2) as rounded and rest is x - t * log(2). The rest
# is held within a half, and a NaN dropped, so that it cannot spoil a power of 0 or infinity.
_EXP = (
    "{ .reg .f32 t, rest; "
    f"mul.rn.f32 t, %1, {_float(math.log2(math.e))}; "
    f"fma.rn.f32 rest, t, {_float(-_LN2_HIGH)}, %1; "
    f"fma.rn.f32 rest, t, {_float(_LN2_HIGH - math.log(2))}, rest; "
    f"add.rn.sat.f32 rest, rest, {_float(0.5)}; "
    f"add.rn.f32 rest, rest, {_float(0.5)}; "
    "ex2.approx.f32 t, t; "
    "mul.rn.f32 %0, t, rest; }"
)
# The manual gives ex2.approx an error of 2 ULP over its whole range, subnormals included.
POWERS = {Ops.EXP: Assembly(_EXP, "f", "f"), Ops.EXP2: Assembly("ex2.approx.f32 %0, %1;", "f", "f")}
_EXTREMES = {
    op: Assembly(f"{op.name.lower()}.NaN.f32 %0, %1, %2;", "f", "ff") for op in (Ops.MAX, Ops.MIN)
}
CASTS = {
    (dtypes.float32, dtypes.float16): Assembly("cvt.rn.f16.f32 %0, %1;", "h", "f"),
    (dtypes.float32, dtypes.bfloat16): Assembly("cvt.rn.bf16.f32 %0, %1;", "h", "f"),
    (dtypes.float16, dtypes.float32): Assembly("cvt.f32.f16 %0, %1;", "f", "h"),
    (dtypes.bfloat16, dtypes.float32): Assembly(
        "{ .reg .b16 z; mov.b16 z, 0; mov.b32 %0, {z, %1}; }", "f", "h"
    ),
}


def shortcut(op: Ops, dtype: DType, capability: int) -> Assembly | None:
    if dtype is not dtypes.float32:
        return None
    return POWERS.get(op) or (_EXTREMES.get(op) if capability >= 80 else None)
