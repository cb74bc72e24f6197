"""Reads a shared object as the DSP's loader does: by its segments, dynamic table and hash table."""

from __future__ import annotations

import struct
from collections.abc import Mapping

from tinygrad_qcom.dsp.compiler import linker


def _elf_hash(name: bytes) -> int:
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ (value & 0xF0000000) >> 24) & 0x0FFFFFFF
    return value


class Library:
    """Raises ValueError for a file that the loader would refuse."""

    def __init__(self, data: bytes, version: int) -> None:
        try:
            self._read(data, version)
        except (struct.error, KeyError) as error:
            raise ValueError(f"the shared object is damaged: {error!r}") from None

    def _read(self, data: bytes, version: int) -> None:
        identity, kind, machine, _, _, table, _, flags, _, size, count, *_ = (
            linker.HEADER.unpack_from(data)
        )
        if (identity, kind, machine) != (linker.IDENTITY, linker.ET_DYN, linker.EM_HEXAGON):
            raise ValueError("not a shared object for Hexagon")
        if flags & 0xFF > version:
            raise ValueError(f"the code is for a v{flags & 0xFF:x}")
        self.image, self._tags = bytearray(), {}
        for row in linker.SEGMENT.iter_unpack(data[table : table + size * count]):
            kind, offset, address, _, stored, needed, _, _ = row
            if offset + stored > len(data):
                raise ValueError("the shared object is cut short")
            if kind == linker.PT_LOAD:
                self.image += bytes(address - len(self.image))
                self.image += data[offset : offset + stored].ljust(needed, b"\0")
            elif kind == linker.PT_DYNAMIC:
                self._tags = dict(struct.iter_unpack("<II", data[offset : offset + stored]))
        if self._tags[linker.DT_HEXAGON_VER] != linker.HEXAGON_ABI:
            raise ValueError("the shared object is for another ABI")

    def _symbol(self, number: int) -> tuple[bytes, int, int]:
        at = self._tags[linker.DT_SYMTAB] + number * linker.SYMBOL.size
        name, value, _, _, _, section = linker.SYMBOL.unpack_from(self.image, at)
        start = self._tags[linker.DT_STRTAB] + name
        return bytes(self.image[start : self.image.index(0, start)]), value, section

    def bind(self, imports: Mapping[str, int]) -> None:
        start = self._tags.get(linker.DT_RELA, 0)
        rows = self.image[start : start + self._tags.get(linker.DT_RELASZ, 0)]
        for at, info, addend in linker.RELOCATION.iter_unpack(rows):
            name = self._symbol(info >> 8)[0].decode()
            if info & 0xFF != linker.R_HEX_GLOB_DAT or name not in imports:
                raise ValueError(f"cannot bind {name!r} with relocation {info & 0xFF}")
            struct.pack_into("<I", self.image, at, imports[name] + addend)

    def find(self, name: str) -> int | None:
        """The offset of a symbol that it defines."""
        table = self._tags[linker.DT_HASH]

        def word(number: int) -> int:
            return int(struct.unpack_from("<I", self.image, table + 4 * number)[0])

        number = word(2 + _elf_hash(name.encode()) % word(0))
        while number:
            found, value, section = self._symbol(number)
            if section and found == name.encode():
                return value
            number = word(2 + word(0) + number)
        return None
