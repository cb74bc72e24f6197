"""What the file formats share: mapping a file, tensors over its bytes, and replacing it whole."""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from tinycore.ir.dtype import DType, dtypes
from tinycore.runtime.buffer import Buffer
from tinycore.runtime.selection import canonical_name
from tinycore.tensor.host import value_from_buffer
from tinycore.tensor.tensor import Tensor

FileName = str | os.PathLike[str]
_LFS_POINTER = b"version https://git-lfs"


class Contents(NamedTuple):
    name: str
    """For messages."""
    memory: memoryview
    """Never written."""


def read(source: Tensor | FileName) -> Contents:
    """The bytes of a file, mapped if it can be; or a copy of those of a tensor."""
    if isinstance(source, Tensor):
        if source.dtype is not dtypes.uint8:
            raise TypeError(f"a file's bytes are a tensor of uint8, not of {source.dtype}")
        name, memory = f"the tensor on {source.device}", source.numpy().reshape(-1).data
    else:
        name = os.fspath(source)
        with open(name, "rb") as file:
            try:
                memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            except (OSError, ValueError):  # a pipe, an empty file, or a file system with no mmap
                memory = memoryview(file.read())
    if not memory.nbytes:
        raise ValueError(f"{name} is empty")
    if memory[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ValueError(
            f"{name} is a Git LFS pointer, not the data; fetch the real file with `git lfs pull`"
        )
    return Contents(name, memory)


def tensor_over(memory: memoryview, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """A tensor on the default device. If it can, it shares `memory`, which never changes."""
    buffer = Buffer.holding(canonical_name(), memory, constant=True)
    return Tensor._holding(value_from_buffer(buffer, shape, dtype))


@contextlib.contextmanager
def replacing(name: FileName) -> Iterator[BinaryIO]:
    """A file that takes the place of `name` once it is complete and on the disk."""
    try:
        mode = os.stat(name).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):  # renaming would destroy a pipe or a device
        with open(name, "wb") as file:
            yield file
        return
    path = os.path.realpath(name)
    partial = os.path.join(os.path.dirname(path), f".tinycore-{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            if mode is not None:
                os.chmod(partial, stat.S_IMODE(mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and error.errno and error.filename in (None, partial):
            raise OSError(error.errno, error.strerror, os.fspath(name)) from None
        raise
