"""What flows along a graph's edges: tensors on the device, and arrays that the host knows."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from tinycore import DType, Tensor, dtypes
from tinycore_onnx.errors import OnnxError

Array: TypeAlias = NDArray[Any]
Data: TypeAlias = Any
"""A Tensor or an Array, for code that means the same on both."""
Value: TypeAlias = Any
"""Data, a list of it (a sequence), or None (an empty optional)."""
Ints: TypeAlias = list[int]

DTYPES: dict[int, DType] = {
    TensorProto.BOOL: dtypes.bool,
    TensorProto.INT8: dtypes.int8,
    TensorProto.INT16: dtypes.int16,
    TensorProto.INT32: dtypes.int32,
    TensorProto.INT64: dtypes.int64,
    TensorProto.UINT8: dtypes.uint8,
    TensorProto.UINT16: dtypes.uint16,
    TensorProto.UINT32: dtypes.uint32,
    TensorProto.UINT64: dtypes.uint64,
    TensorProto.FLOAT8E4M3FN: dtypes.fp8e4m3,
    TensorProto.FLOAT8E4M3FNUZ: dtypes.fp8e4m3fnuz,
    TensorProto.FLOAT8E5M2: dtypes.fp8e5m2,
    TensorProto.FLOAT8E5M2FNUZ: dtypes.fp8e5m2fnuz,
    TensorProto.FLOAT16: dtypes.float16,
    TensorProto.BFLOAT16: dtypes.bfloat16,
    TensorProto.FLOAT: dtypes.float32,
    TensorProto.DOUBLE: dtypes.float64,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
SUB_BYTE_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
}
"""Quantised codes inside a model, which take a byte each on the device."""


def dtype_for(code: int) -> DType:
    if code not in DTYPES:
        known = code in TensorProto.DataType.values()
        raise OnnxError(
            f"tinycore has no dtype {TensorProto.DataType.Name(code) if known else code}"
        )
    return DTYPES[code]


def numpy_type(dtype: DType) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(CODES[dtype])


def code_of(x: Data) -> int:
    return CODES[x.dtype] if isinstance(x, Tensor) else helper.np_dtype_to_tensor_dtype(x.dtype)


def shape_of(x: Data) -> tuple[int, ...]:
    return x.shape


def to_tensor(x: Data) -> Tensor:
    """A single number becomes a constant of the kernels, and a broadcast array stays one."""
    if isinstance(x, Tensor):
        return x
    if not isinstance(x, np.ndarray):
        raise OnnxError(f"a tensor is needed, but the value is {'a sequence' if x else 'absent'}")
    code = code_of(x)
    dtype = dtypes.int8 if code in SUB_BYTE_RANGES else dtype_for(code)
    core = x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]
    if code in SUB_BYTE_RANGES or dtype is dtypes.bfloat16 or dtype in dtypes.fp8s:
        core = core.astype(np.float32 if dtypes.is_float(dtype) else np.int8)
    if core.size == 1:
        return Tensor.full(x.shape, core.item(), dtype=dtype)
    tensor = Tensor(core, dtype=dtype)
    return tensor if core.shape == x.shape else tensor.expand(x.shape)


def as_argument(x: Array) -> Tensor:
    """Always in a buffer: as a constant, each new number would be a new kernel."""
    dtype = dtype_for(code_of(x))
    return Tensor(
        x if x.dtype.kind in "biu" or dtype.itemsize > 2 else x.astype(np.float32), dtype=dtype
    )


def to_array(x: Any) -> Array:
    """For a Tensor this waits for the device, which a TinyJit capture refuses."""
    if isinstance(x, Tensor):
        with np.errstate(all="ignore"):
            return x.numpy().astype(numpy_type(x.dtype), copy=False)
    return np.asarray(x)


def to_host(x: Value) -> Any:
    if isinstance(x, list):
        return [to_host(item) for item in x]
    return None if x is None else to_array(x)


def from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise OnnxError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def along(x: Data, axis: int, rank: int) -> Data:
    """A vector, shaped to broadcast along one axis. A scalar broadcasts as it is."""
    return x.reshape(-1, *[1] * (rank - 1 - from_front(axis, rank))) if x.ndim else x


def at_axis(axis: int, rank: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * from_front(axis, rank), key)


def widened(x: Tensor) -> Tensor:
    """In at least float32, for a formula that should round only once."""
    return x if x.dtype is dtypes.float64 else x.float()
