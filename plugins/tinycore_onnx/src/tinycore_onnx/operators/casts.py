"""Changes of dtype."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx import TensorProto

from tinycore import DType, Tensor, dtypes
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.values import Data, code_of, dtype_for, numpy_type, to_tensor, widened


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """As a float type, with what is too large for it at its largest finite value."""
    largest = float(ml_dtypes.finfo(numpy_type(dtype)).max)
    return widened(x).clamp(-largest, largest).cast(dtype)


@operator("Cast", fold=True)
def cast(x: Data, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Data:
    """`round_mode` is only for a type that we lack. Before opset 6, `to` was a name."""
    dtype = dtype_for(TensorProto.DataType.Value(to) if isinstance(to, str) else to)
    if dtype in dtypes.fp8s:
        return saturated(to_tensor(x), dtype) if saturate else to_tensor(x).cast(dtype)
    return x.astype(numpy_type(dtype)) if isinstance(x, np.ndarray) else x.cast(dtype)


@operator("CastLike", fold=True)
def cast_like(x: Data, like: Data, *, saturate: int = 1, round_mode: str = "up") -> Data:
    return cast(x, to=code_of(like), saturate=saturate)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_for(to)
    if dtype is dtypes.bool:
        return x.bitcast(dtypes.uint8) != 0
    return (x.cast(dtypes.uint8) if x.dtype is dtypes.bool else x).bitcast(dtype)
