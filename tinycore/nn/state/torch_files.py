"""The files of `torch.save`: a zip archive, or before PyTorch 1.6 a row of pickles and storages."""

from __future__ import annotations

import functools
import io
import math
import struct
import zipfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinycore.nn.state.files import FileName, read, tensor_over
from tinycore.nn.state.torch_pickle import (
    ElementType,
    NumpyRecord,
    RefusedError,
    StorageRecord,
    TensorRecord,
    Unpickler,
)
from tinycore.runtime.selection import Device
from tinycore.tensor.tensor import Tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header ends in the lengths of its name and extras


class _MemoryFile(io.RawIOBase):
    """Unlike BytesIO, it does not copy the memory."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._position = memory, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._memory.nbytes)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        part = self._memory[self._position : self._position + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


class _Builder:
    """Replaces the records in what was unpickled, keeping shared objects shared."""

    def __init__(self, storage: Callable[[str], memoryview], byte_order: str = "<") -> None:
        self._storage, self._byte_order = storage, byte_order
        self._built: dict[int, Any] = {}

    def _tensor(self, record: TensorRecord) -> Tensor:
        storage, offset, shape, strides, dtype = record
        if not math.prod(shape):
            return tensor_over(memoryview(b""), shape, dtype)
        width, memory = dtype.itemsize, self._storage(storage.key)
        start = storage.first * storage.dtype.itemsize + offset * width
        last = sum((size - 1) * stride for size, stride in zip(shape, strides))
        if start < 0 or start + (last + 1) * width > memory.nbytes:
            raise ValueError(f"a tensor of shape {shape} reaches beyond its storage")
        steps = [stride * width * (size > 1) for size, stride in zip(shape, strides)]
        elements = np.ndarray(shape, f"{self._byte_order}u{width}", memory, start, steps)
        dense = np.ascontiguousarray(elements, f"u{width}")  # no copy if it is dense already
        return tensor_over(dense.reshape(-1).view(np.uint8).data, shape, dtype)

    def _container(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(self.build, item))
        if isinstance(item, list):
            items = self._built[id(item)] = []
            items += map(self.build, item)
            return items
        if isinstance(item, dict):
            members = self._built[id(item)] = {}
            members.update((key, self.build(member)) for key, member in dict.items(item))
            return members
        return SimpleNamespace(**self.build(vars(item)))

    def build(self, item: Any) -> Any:
        if id(item) in self._built:
            return self._built[id(item)]
        if isinstance(item, TensorRecord):
            result = self._tensor(item)
        elif isinstance(item, StorageRecord):
            size = self._storage(item.key).nbytes // item.dtype.itemsize - item.first
            result = self._tensor(TensorRecord(item, 0, (size,), (1,), item.dtype))
        elif isinstance(item, ElementType):
            return item.dtype
        elif isinstance(item, NumpyRecord):
            result = item.value()
        elif isinstance(item, tuple | list | dict | SimpleNamespace):
            result = self._container(item)
        else:
            return item
        self._built[id(item)] = result
        return result


def _load_zip(memory: memoryview) -> Any:
    archive = zipfile.ZipFile(io.BufferedReader(_MemoryFile(memory)))
    names = archive.namelist()
    pickles = [name for name in names if name.rpartition("/")[2] == "data.pkl"]
    if not pickles:
        raise ValueError("the archive has no data.pkl")
    folder = pickles[0].removesuffix("data.pkl")

    @functools.cache
    def storage(key: str) -> memoryview:
        entry = archive.getinfo(f"{folder}data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            return memoryview(archive.read(entry))
        archive.open(entry).close()  # checks the local header
        start = entry.header_offset + _ZIP_ENTRY.size
        start += sum(_ZIP_ENTRY.unpack_from(memory, entry.header_offset))
        return memory[start : start + entry.file_size]

    is_big = f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") == b"big"
    contents = Unpickler(io.BytesIO(archive.read(pickles[0]))).load()
    return _Builder(storage, ">" if is_big else "<").build(contents)


def _load_legacy(memory: memoryview) -> Any:
    file = io.BufferedReader(_MemoryFile(memory))
    for _ in ("magic number", "version", "system"):
        Unpickler(file).load()
    contents = (unpickler := Unpickler(file)).load()
    keys = Unpickler(file).load()
    storages, end = {}, file.tell()
    for key in keys:
        size = int.from_bytes(memory[end : end + 8], "little")
        start, end = end + 8, end + 8 + size * unpickler.storage_types[key].itemsize
        if end > memory.nbytes:
            raise ValueError(f"it ends within a storage, after {memory.nbytes} bytes")
        storages[key] = memory[start:end]
    return _Builder(storages.__getitem__).build(contents)


def torch_load(t: Tensor | FileName) -> Any:
    """What `torch.save` wrote, with its tensors on the default device, mapped as in `safe_load`.

    Only tensors and plain data are read. No code from the file is run, and none is imported.
    """
    name, memory = read(t)
    is_zip = memory[:4] == b"PK\x03\x04"
    if not is_zip and _LEGACY_MAGIC not in bytes(memory[:32]):
        if memory[257:262] == b"ustar":
            raise ValueError(f"{name} is a tar archive; load it in PyTorch and save it again")
        hint = "; try safe_load" * (memory[8:9] == b"{")
        raise ValueError(f"{name} is not a file of torch.save{hint}")
    Device.default  # noqa: B018  # its failure is not the file's fault
    try:
        return _load_zip(memory) if is_zip else _load_legacy(memory)
    except RefusedError as error:
        raise ValueError(f"{name} holds {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"{name} is truncated or damaged: {error}") from error
