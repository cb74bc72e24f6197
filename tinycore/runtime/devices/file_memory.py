"""Maps a file, or shared memory, so that writes reach it and other processes see them."""

from __future__ import annotations

import errno
import mmap
import os
import tempfile

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ETXTBSY)
_BINARY = getattr(os, "O_BINARY", 0)


def _location(path: str) -> tuple[str, int]:
    """The file, and the permissions to create it with."""
    if not path.startswith("shm:"):
        return path, 0o666
    name = path.removeprefix("shm:").removeprefix("/")
    if name in ("", ".", "..") or os.path.basename(name) != name:
        raise ValueError(f"{name!r} cannot name shared memory; the form is DISK:shm:NAME")
    # On Linux this is the object that shm_open gives for the name.
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    return os.path.join(folder, name), 0o600


def _grow(descriptor: int, size: int, nbytes: int) -> None:
    """Reserve the space if possible: a write into a hole on a full disk kills the process."""
    try:
        if hasattr(os, "posix_fallocate"):
            return os.posix_fallocate(descriptor, size, nbytes - size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            os.ftruncate(descriptor, size)
            raise
    os.ftruncate(descriptor, nbytes)


def _open(path: str, flags: int, mode: int) -> tuple[int, OSError | None]:
    """A descriptor, and why it is read-only if it is."""
    try:
        return os.open(path, os.O_RDWR | _BINARY | flags, mode), None
    except OSError as error:
        if error.errno not in _READ_ONLY or not os.path.exists(path):
            raise
        return os.open(path, os.O_RDONLY | _BINARY), error


def map_file(path: str, nbytes: int | None = None) -> memoryview:
    """The whole of a file; or its first `nbytes`, for which it is created or grown, never cut.

    The memory is read-only if the file is.
    """
    path, mode = _location(path)
    descriptor, refusal = _open(path, 0 if nbytes is None else os.O_CREAT, mode)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        nbytes = size if nbytes is None else nbytes
        if nbytes > size:
            if refusal is not None:
                reason = f"it has {size} bytes, not {nbytes}, and is read-only"
                raise OSError(refusal.errno, reason)
            _grow(descriptor, size, nbytes)
        if not nbytes:
            return memoryview(bytearray())
        access = mmap.ACCESS_READ if refusal else mmap.ACCESS_WRITE
        return memoryview(mmap.mmap(descriptor, nbytes, access=access))
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)
