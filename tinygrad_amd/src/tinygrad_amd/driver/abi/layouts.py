"""Bit fields, for registers and packets; and a short way to declare a C struct."""

from __future__ import annotations

import ctypes
from typing import Any

_TYPES = {
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "i64": ctypes.c_int64,
    "f32": ctypes.c_float,
    "char": ctypes.c_char,
}


def c_struct(name: str, fields: str, **others: Any) -> Any:
    """`fields` reads like C: "u64 a b; u32 c[4]". `others` are more types, by name."""
    members = []
    for group in fields.split(";"):
        kind, *names = group.split()
        for member in names:
            member, _, length = member.rstrip("]").partition("[")
            element: Any = others.get(kind) or _TYPES[kind]
            members.append((member, element * int(length) if length else element))
    # With no __dict__, a misspelt member is an error.
    return type(name, (ctypes.Structure,), {"_fields_": members, "__slots__": ()})


class Fields:
    """Named ranges of bits, each given as (lowest bit, width)."""

    def __init__(self, name: str, **fields: tuple[int, int]) -> None:
        self.name, self.fields = name, fields
        self.known = self.mask(*fields)

    def mask(self, *names: str) -> int:
        bits = 0
        for low, width in map(self.fields.__getitem__, names):
            bits |= ((1 << width) - 1) << low
        return bits

    def pack(self, **values: int) -> int:
        bits = 0
        for name, value in values.items():
            low, width = self.fields[name]
            if value >> width:
                raise ValueError(f"{value:#x} does not fit {name} of {self.name}")
            bits |= value << low
        return bits

    def unpack(self, bits: int) -> dict[str, int]:
        return {name: bits >> low & (1 << width) - 1 for name, (low, width) in self.fields.items()}


class Register(Fields):
    def __init__(self, name: str, address: int, **fields: tuple[int, int]) -> None:
        """`address` counts 32-bit words."""
        super().__init__(name, **fields)
        self.address = address


class Packet(Fields):
    """A fixed header and some words. A field is (word, lowest bit, width), the header being 0."""

    def __init__(self, name: str, header: int, words: int, **fields: tuple[int, int, int]) -> None:
        super().__init__(name, **{x: (32 * w + low, n) for x, (w, low, n) in fields.items()})
        self.header, self.nbytes = header, 4 * words

    def __call__(self, **values: int) -> bytes:
        return (self.header | self.pack(**values)).to_bytes(self.nbytes, "little")
