"""Reads from a cubin what a launch needs: code, constant banks, and the resources it takes.

The format has no specification. The tests compare each fact with what ptxas and nvdisasm print.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tinycore.backend import DeviceError

_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS, _SHT_REL = 2, 4, 8, 9
_R_CUDA_64 = 2
_SIZED = 4
"""The format of an attribute that has a length and then data. The others hold their value."""
_PARAM_CBANK, _MIN_STACK_SIZE, _REGCOUNT, _NUM_BARRIERS = 0x0A, 0x12, 0x2F, 0x4C
_ALIGNMENT = 256
_PREFETCHED_BYTES = 2048
"""Instructions are fetched ahead, so memory must go on past the last one."""


class _Section(NamedTuple):
    name: str
    type: int
    flags: int
    info: int
    size: int
    data: bytes


@dataclass(frozen=True)
class Cubin:
    image: bytes
    """The code, from byte 0, and then constants and global variables."""
    code_bytes: int
    banks: dict[int, tuple[int, int]]
    """The offset in `image` and the size of each constant bank but 0."""
    pointers: tuple[tuple[int, int], ...]
    """Places in `image` that hold an address, and the offset in `image` that it points to."""
    registers: int
    barriers: int
    stack_bytes: int
    shared_bytes: int
    """Static, with what the architecture reserves. Dynamic shared memory follows it."""
    parameter_offset: int
    """In bank 0."""

    def placed(self, address: int) -> bytes:
        """`image`, for `address`."""
        image = bytearray(self.image)
        for place, target in self.pointers:
            struct.pack_into("<Q", image, place, address + target)
        return bytes(image)


def _text(table: bytes, start: int) -> str:
    return table[start : table.index(b"\0", start)].decode()


def _sections(data: bytes) -> list[_Section]:
    magic, table, count, names = struct.unpack_from("<4s36xQ12xHH", data)
    if magic != b"\x7fELF":
        raise ValueError("it is no ELF file")
    rows = [struct.unpack_from("<IIQ8xQQ4xI", data, table + 64 * i) for i in range(count)]
    strings = data[rows[names][3] :]
    return [
        _Section(
            _text(strings, name),
            kind,
            flags,
            info,
            size,
            bytes(size) if kind == _SHT_NOBITS else data[start : start + size],
        )
        for name, kind, flags, start, size, info in rows
    ]


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        form, attribute, size = struct.unpack_from("<BBH", data)
        end = 4 + size * (form == _SIZED)
        yield attribute, data[4:end] if form == _SIZED else data[2:4]
        data = data[end:]


def _pointers(
    sections: list[_Section], symbols: list[tuple[int, ...]], starts: dict[int, int], image: bytes
) -> Iterator[tuple[int, int]]:
    for section in sections:
        if section.type in (_SHT_REL, _SHT_RELA) and section.info in starts:
            form = "<QIIq" if section.type == _SHT_RELA else "<QII"
            for offset, kind, symbol, *addend in struct.iter_unpack(form, section.data):
                _, home, value = symbols[symbol]
                if kind != _R_CUDA_64 or home not in starts:
                    raise ValueError(f"{section.name} needs a linker (relocation {kind})")
                place = starts[section.info] + offset
                addend = addend or [*struct.unpack_from("<q", image, place)]
                yield place, starts[home] + value + addend[0]


def _read(data: bytes, entry: str) -> Cubin:
    sections = _sections(data)
    named = {section.name: section for section in sections}
    code = named[f".text.{entry}"]
    image, starts, banks = code.data + bytes(_PREFETCHED_BYTES), {sections.index(code): 0}, {}
    for number, section in enumerate(sections):
        bank = re.fullmatch(rf"\.nv\.constant([1-7])(\.{re.escape(entry)})?", section.name)
        if bank or section.name in (".nv.global", ".nv.global.init"):
            image += bytes(-len(image) % _ALIGNMENT)
            starts[number] = len(image)
            image += section.data + bytes(-section.size % _ALIGNMENT)
            if bank and section.size:
                banks[int(bank[1])] = starts[number], len(image) - starts[number]
    table = next(section for section in sections if section.type == _SHT_SYMTAB)
    symbols = list(struct.iter_unpack("<I2xHQ8x", table.data))
    symbol = [_text(named[".strtab"].data, row[0]) for row in symbols].index(entry)
    of_function = {
        attribute: int.from_bytes(value[4:], "little")
        for attribute, value in _attributes(named[".nv.info"].data)
        if value[:4] == struct.pack("<I", symbol)
    }
    own = dict(_attributes(named[f".nv.info.{entry}"].data))
    shared = named.get(f".nv.shared.{entry}")
    return Cubin(
        image=image,
        code_bytes=code.size,
        banks=banks,
        pointers=tuple(_pointers(sections, symbols, starts, image)),
        registers=of_function[_REGCOUNT],
        # Before CUDA 13, ptxas kept the count in the flags of the code's section.
        barriers=own[_NUM_BARRIERS][0] if _NUM_BARRIERS in own else code.flags >> 20 & 0x1F,
        stack_bytes=of_function.get(_MIN_STACK_SIZE, 0),
        shared_bytes=shared.size if shared else 0,
        parameter_offset=struct.unpack("<4xH2x", own[_PARAM_CBANK])[0],
    )


def read_cubin(data: bytes, entry: str) -> Cubin:
    try:
        return _read(data, entry)
    except (ValueError, LookupError, StopIteration, struct.error) as error:
        raise DeviceError(
            f"the interface KERNEL cannot load the cubin of {entry}: {error!r}; use DEV=NV"
        ) from error
