"""Maps a GGUF file of version 2 or 3, and reads its metadata and its list of tensors."""

from __future__ import annotations

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tinycore_models.gguf.formats import FORMATS, OTHER_FORMATS, Bytes, Format

_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    """Outermost axis first, the reverse of the file's order."""
    format: Format
    blocks: Bytes
    """Rows, by blocks, by the bytes of one."""


class _Header:
    """Reads values in turn. Reading past the end is a `struct.error` or an `OverflowError`."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory, self.position = memory, 4

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{count}{code}", self.memory, self.position)
        self.position += count * struct.calcsize(f"<{code}")
        return found

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        start = self.position + _LENGTH.size
        self.position = start + _LENGTH.unpack_from(self.memory, self.position)[0]
        if self.position > len(self.memory):
            raise struct.error
        return self.memory[start : self.position].decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind == _ARRAY:
            return [self.values(self.number("I"), self.number("Q")) for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"is damaged: its metadata has a value of the unknown type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))


def _entry(memory: mmap.mmap, name: str, shape: tuple[int, ...], code: int, start: int) -> Entry:
    if (kind := FORMATS.get(code)) is None:
        raise ValueError(
            f"has {name} in the quantization {OTHER_FORMATS.get(code, f'number {code}')}; "
            f"supported are {', '.join(x.name for x in FORMATS.values())}"
        )
    if not shape or 0 in shape or shape[-1] % kind.weights:
        raise ValueError(f"is damaged: {name} cannot have the shape {shape} in {kind.name}")
    size = math.prod(shape) // kind.weights * kind.size
    if start + size > len(memory):
        raise ValueError(
            f"is truncated: it has {len(memory)} bytes, and {name} ends at {start + size}"
        )
    blocks = np.frombuffer(memory, np.uint8, size, start)
    return Entry(shape, kind, blocks.reshape(-1, shape[-1] // kind.weights, kind.size))


def _parse(memory: mmap.mmap) -> tuple[dict[str, Any], dict[str, Entry]]:
    header = _Header(memory)
    try:
        if (version := header.number("I")) not in (2, 3):
            what = "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
            raise ValueError(f"{what}; supported is little-endian GGUF of version 2 or 3")
        tensors, keys = header.numbers("Q", 2)
        metadata = {header.string(): header.values(header.number("I"), 1)[0] for _ in range(keys)}
        listed = [
            (
                header.string(),
                header.numbers("Q", header.number("I"))[::-1],
                header.number("I"),
                header.number("Q"),
            )
            for _ in range(tensors)
        ]
    except (struct.error, OverflowError, RecursionError):
        raise ValueError(
            f"is truncated or damaged: its header runs past its {len(memory)} bytes"
        ) from None
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 8 or alignment % 8:
        raise ValueError(f"is damaged: its alignment of {alignment!r} is no multiple of 8")
    data = header.position + -header.position % alignment
    entries = {}
    for name, shape, code, offset in listed:
        if offset % alignment:
            raise ValueError(f"is damaged: {name} is not aligned")
        entries[name] = _entry(memory, name, shape, code, data + offset)
    return metadata, entries


def read(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata and the tensors, each of which is known to lie within the file."""
    with path.open("rb") as file:
        start = file.read(32)
        if not start:
            raise ValueError(f"{path} is empty")
        if start.startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer; fetch the data with `git lfs pull`")
        if not b"GGUF".startswith(start[:4]):
            raise ValueError(
                f"{path} is a file, but not GGUF; name the folder that holds the model"
            )
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        return _parse(memory)
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None
