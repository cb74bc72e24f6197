"""Reads the pickle in a PyTorch checkpoint as plain data.

A pickle names functions to call. None is ever imported: each known name stands for a function
here that only describes the object, and any other name is refused.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np

from tinycore.ir.dtype import DType, dtypes


class ElementType(NamedTuple):
    """A pickle can set the attributes of what it is given, so it never gets a DType itself."""

    dtype: DType


class StorageRecord(NamedTuple):
    key: str
    dtype: DType
    first: int = 0


class TensorRecord(NamedTuple):
    storage: StorageRecord
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


class NumpyRecord:
    """A NumPy dtype or array, which is pickled as a call followed by a state."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments: Any = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def dtype(self) -> np.dtype[Any]:
        found = np.dtype(self.state[1] + self.arguments[0])
        if found.kind not in "biuf":
            raise ValueError(f"it holds NumPy data of the type {found}")
        return found

    def value(self) -> Any:
        if isinstance(self.arguments[0], str):
            return self.dtype()
        _, shape, dtype, column_major, data = self.state
        flat = np.frombuffer(data, dtype.dtype())
        return flat.reshape(shape, order="F" if column_major else "C").copy()


class RefusedError(ValueError):
    pass


_STORAGE_TYPES = {
    "BoolStorage": dtypes.bool,
    "ByteStorage": dtypes.uint8,
    "CharStorage": dtypes.int8,
    "ShortStorage": dtypes.int16,
    "IntStorage": dtypes.int32,
    "LongStorage": dtypes.int64,
    "HalfStorage": dtypes.float16,
    "BFloat16Storage": dtypes.bfloat16,
    "FloatStorage": dtypes.float32,
    "DoubleStorage": dtypes.float64,
    "UntypedStorage": dtypes.uint8,
}
_ELEMENT_TYPES = {
    **_STORAGE_TYPES,
    **{dtype.name: dtype for dtype in dtypes.all},
    "float8_e4m3fn": dtypes.fp8e4m3,
    "float8_e5m2": dtypes.fp8e5m2,
    "float8_e4m3fnuz": dtypes.fp8e4m3fnuz,
    "float8_e5m2fnuz": dtypes.fp8e5m2fnuz,
}


def _tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, dtype: DType, flags: Any = None
) -> TensorRecord:
    if not isinstance(storage, StorageRecord) or len(shape) != len(strides):
        raise ValueError("a tensor is not described as PyTorch describes one")
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError(f"a tensor has the shape {shape}, strides {strides} and offset {offset}")
    if flags and any(flags.values()):
        raise RefusedError("a lazily negated view; save tensor.resolve_neg() instead")
    return TensorRecord(storage, offset, tuple(shape), tuple(strides), dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": lambda *x: _tensor(x[0], x[1], x[2], x[3], x[0].dtype),
    # After the layout come requires_grad and the backward hooks.
    "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, *rest: _tensor(
        storage, offset, shape, strides, storage.dtype, *rest[2:]
    ),
    "torch._utils._rebuild_tensor_v3": lambda storage, offset, shape, strides, *rest: _tensor(
        storage, offset, shape, strides, rest[2].dtype, *rest[3:]
    ),
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda make, kind, arguments, state: make(*arguments),
    "torch.Tensor": lambda: None,
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": dict,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
    "numpy.dtype": NumpyRecord,
    "numpy.ndarray": lambda: None,
    "numpy.core.multiarray._reconstruct": NumpyRecord,
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.dtype()).item(),
}


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")  # for the strings of Python 2
        self.storage_types: dict[str, DType] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda", "torch.storage") and name in _ELEMENT_TYPES:
            return ElementType(_ELEMENT_TYPES[name])
        if (module, name) == ("argparse", "Namespace"):
            return SimpleNamespace
        known = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        function = _FUNCTIONS.get(f"{known}.{name}")
        if function is None:
            raise RefusedError(
                f"{module}.{name}, which is not plain data, and no code is run from a file; "
                "save a state_dict() of dense, real tensors instead"
            )
        return lambda *arguments: function(*arguments)  # fresh, since the pickle can change it

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":
            raise ValueError(f"it refers to a {identity[0]!r}, where a storage was expected")
        _, kind, key, _device, _size, *view = identity
        self.storage_types.setdefault(key, kind.dtype)
        return StorageRecord(key, kind.dtype, view[0][1] if view and view[0] else 0)
