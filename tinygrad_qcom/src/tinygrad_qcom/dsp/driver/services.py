"""Answers the calls that the DSP makes to the host: it has no files or spare memory of its own.

These are the methods of `apps_remotectl`, `apps_std` and `apps_mem` that loading a library takes.
A call's first input holds its numbers, and its first output the numbers that it returns.
"""

from __future__ import annotations

import errno
import io
import itertools
import os
import posixpath
import stat
import struct
from collections.abc import Callable, Sequence
from typing import Protocol

from tinygrad_qcom.dsp.driver.fastrpc import (
    AEE_EBADPARM,
    AEE_EUNSUPPORTED,
    Scalars,
    pack_buffers,
    text_of,
    unpack_buffers,
    words,
)

_CONTROL, _FILES, _MEMORY = range(3)
_HANDLES = {"apps_std": _FILES, "apps_mem": _MEMORY}
_EXTENDED = 31  # the method's real number is then the first of its numbers
_STAT = struct.Struct("<24xII8xQ48x")  # of apps_std_STAT: mode, links and size


class Pages(Protocol):
    def add_pages(self, flags: int, nbytes: int) -> int: ...

    def remove_pages(self, address: int, nbytes: int) -> None: ...


class Services:
    """The DSP can read only what `find` gives for a file's last name, and can write nothing."""

    def __init__(self, find: Callable[[str], bytes | None], pages: Pages) -> None:
        self._find, self._pages = find, pages
        self._open: dict[int, io.BytesIO] = {}
        self._numbers = itertools.count(1)
        self.refused: list[str] = []
        """What it asked for in vain, which may explain an error that follows."""

    def answer(self, handle: int, scalars: Scalars, packed: bytes) -> tuple[int, bytes]:
        """The result of a call, and its outputs."""
        try:
            inputs, lengths = unpack_buffers(packed, scalars.inputs, scalars.outputs)
            method = scalars.method
            if method == _EXTENDED:
                (method,) = struct.unpack_from("<I", inputs[0])
            outputs = self._call(handle, method, inputs[0], [*map(text_of, inputs[1:])], lengths)
        except OSError as error:
            return error.errno or errno.EIO, b""
        except (KeyError, IndexError, ValueError, struct.error):
            return AEE_EBADPARM, b""
        if outputs is None:
            self.refused.append(f"method {method} of service {handle}")
            return AEE_EUNSUPPORTED, b""
        padded = zip(itertools.chain(outputs, itertools.repeat(b"")), lengths)
        return 0, pack_buffers(output[:size].ljust(size, b"\0") for output, size in padded)

    def _call(
        self, handle: int, method: int, numbers: bytes, texts: list[str], lengths: Sequence[int]
    ) -> list[bytes] | None:
        if handle == _FILES:
            return self._on_paths(method, texts) or self._on_files(method, numbers, lengths)
        if (handle, method) == (_CONTROL, 0):  # open
            found = next((number for x, number in _HANDLES.items() if x in texts[0]), None)
            return None if found is None else [words(found, 0)]
        if (handle, method) == (_CONTROL, 1):  # close
            return []
        if (handle, method) == (_MEMORY, 2):  # request_map64
            flags, nbytes = struct.unpack_from("<8xI12xQ", numbers)
            return [struct.pack("<QQ", 0, self._pages.add_pages(flags, nbytes))]
        if (handle, method) == (_MEMORY, 3):  # request_unmap64
            self._pages.remove_pages(*struct.unpack_from("<QQ", numbers))
            return []
        return None

    def _contents(self, path: str) -> bytes:
        if (contents := self._find(posixpath.basename(path))) is None:
            self.refused.append(f"the file {path}")
            raise FileNotFoundError(errno.ENOENT, path)
        return contents

    def _on_paths(self, method: int, texts: list[str]) -> list[bytes] | None:
        match method:
            case 0 | 19:  # fopen, fopen_with_env
                *_, path, mode = texts
                if mode not in ("r", "rb"):
                    raise PermissionError(errno.EACCES, path)
                number = next(self._numbers)
                self._open[number] = io.BytesIO(self._contents(path))
                return [words(number)]
            case 22:  # fileExists
                return [bytes([self._find(posixpath.basename(texts[0])) is not None])]
            case 31:  # stat
                return [_STAT.pack(stat.S_IFREG | 0o444, 1, len(self._contents(texts[0])))]
        return None

    def _on_files(self, method: int, numbers: bytes, lengths: Sequence[int]) -> list[bytes] | None:
        if method not in (3, 4, 8, 9, 10, 12):
            return None
        number, *more = struct.unpack(f"<{len(numbers) // 4}i", numbers)
        file = self._open[number]
        size = len(file.getvalue())
        match method:
            case 3:  # fclose
                del self._open[number]
            case 4:  # fread
                data = file.read(lengths[1])
                return [words(len(data), len(data) < lengths[1]), data]
            case 8:  # ftell
                return [words(file.tell())]
            case 9:  # fseek
                file.seek(more[0], (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END)[more[1]])
            case 10:  # flen
                return [struct.pack("<Q", size)]
            case 12:  # feof
                return [words(file.tell() >= size)]
        return []
