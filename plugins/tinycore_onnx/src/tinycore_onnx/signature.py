"""What a model declares about an input or output, and the check of a given value against it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx

from tinycore import DType, Tensor
from tinycore_onnx.errors import OnnxError
from tinycore_onnx.values import Value, dtype_for, numpy_type


class Spec(NamedTuple):
    dtype: DType | None
    """None, here and for the shape, if the model does not say."""
    shape: tuple[int | str, ...] | None
    """A dynamic axis has its name, or "?"."""
    sequence: bool = False
    optional: bool = False

    def __str__(self) -> str:
        sizes = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        kind = "optional " * self.optional + "sequence of " * self.sequence
        return f"{kind}{'any dtype' if self.dtype is None else self.dtype.name}{sizes}"

    def _as_array(self, name: str, given: Any) -> Any:
        """Python's numbers have no width, so they take the declared one if that keeps them."""
        try:
            array = np.asarray(given)
        except (ValueError, TypeError) as error:
            raise OnnxError(f"the input {name!r} is not an array of numbers: {error}") from None
        if hasattr(given, "dtype") or self.dtype is None or array.dtype.kind not in "biuf":
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        with np.errstate(all="ignore"):
            converted = array.astype(numpy_type(self.dtype))
        return converted if self.dtype.kind == "f" or (converted == array).all() else array

    def accept(self, name: str, given: Any) -> Value:
        if given is None and self.optional:
            return None
        if self.sequence:
            if not isinstance(given, list | tuple):
                raise OnnxError(f"the input {name!r} must be a list of tensors: {self}")
            return [Spec(self.dtype, None).accept(name, item) for item in given]
        x = given if isinstance(given, Tensor) else self._as_array(name, given)
        if self.dtype is not None and x.dtype != (
            self.dtype if isinstance(x, Tensor) else numpy_type(self.dtype)
        ):
            raise OnnxError(
                f"the input {name!r} has the dtype {x.dtype.name}, but the model takes {self}; "
                f"cast it to {self.dtype.name}"
            )
        if not all(isinstance(size, int) for size in x.shape):
            raise OnnxError(f"the shape of the input {name!r} has a Variable; give plain sizes")
        if self.shape is not None and (
            len(self.shape) != x.ndim
            or any(isinstance(size, int) and size != own for size, own in zip(self.shape, x.shape))
        ):
            raise OnnxError(
                f"the input {name!r} has the shape {list(x.shape)}, but the model takes {self}"
            )
        return x


def spec_of(value: onnx.ValueInfoProto) -> Spec:
    declared = value.type
    if optional := declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if sequence := declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    if (kind := declared.WhichOneof("value")) not in (None, "tensor_type"):
        raise OnnxError(f"{value.name!r} has a {kind.replace('_', ' ')}, which tinycore lacks")
    tensor = declared.tensor_type
    sizes = (
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?"
        for x in tensor.shape.dim
    )
    try:
        dtype = dtype_for(tensor.elem_type) if tensor.elem_type else None
    except OnnxError as error:
        raise OnnxError(f"{error}, which {value.name!r} has") from None
    return Spec(dtype, tuple(sizes) if tensor.HasField("shape") else None, sequence, optional)
