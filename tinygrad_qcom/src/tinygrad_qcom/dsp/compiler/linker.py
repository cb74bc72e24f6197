"""Links one Hexagon object into a shared object, as the DSP's loader takes them.

It has a segment of code and one of data, and no sections, like those that Qualcomm ships. Code must
reach its imports through pointers in its data, so there is no procedure linkage table.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

# Names and numbers are those of the System V ABI, and of its supplement for Hexagon.
HEADER = struct.Struct("<16sHHIIIIIHHHHHH")
SEGMENT = struct.Struct("<8I")
SYMBOL = struct.Struct("<IIIBBH")
RELOCATION = struct.Struct("<IIi")
IDENTITY = b"\x7fELF\1\1\1".ljust(16, b"\0")
ET_EXEC, ET_DYN, EM_HEXAGON = 2, 3, 164
PT_LOAD, PT_DYNAMIC = 1, 2
PF_X, PF_W, PF_R = 1, 2, 4
DT_PLTGOT, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_RELAENT = range(3, 10)
DT_STRSZ, DT_SYMENT, DT_HEXAGON_VER, HEXAGON_ABI = 10, 11, 0x70000001, 3
R_HEX_GLOB_DAT = 33
PAGE_BYTES = 4096
_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS, _SHF_WRITE, _SHF_ALLOC = 2, 4, 8, 1, 2
_GLOBAL_FUNCTION = 0x12
_R_HEX_32 = 6
# Those relative to the program counter: how far the distance is shifted, and the bits that take it.
_DISTANCES = {
    1: (2, 0x01FF3FFE),  # R_HEX_B22_PCREL, a call
    2: (2, 0x00DF20FE),  # R_HEX_B15_PCREL, a conditional call
    16: (6, 0x0FFF3FFF),  # R_HEX_B32_PCREL_X, the upper bits, in a constant extender
    65: (0, 0x00001F80),  # R_HEX_6_PCREL_X, the lower ones, in `add(pc, #u6)`
}


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: bytes
    value: int
    size: int
    section: int


def _deposited(value: int, mask: int) -> int:
    places = [place for place in range(32) if mask >> place & 1]
    return sum((value >> bit & 1) << place for bit, place in enumerate(places))


class _Object:
    """The output of LLVM, which is trusted."""

    def __init__(self, data: bytes) -> None:
        *_, table, self.flags, _, _, _, size, count, _ = HEADER.unpack_from(data)
        rows = struct.iter_unpack("<10I", data[table : table + size * count])
        self.sections = [_Section(*row) for row in rows]
        self.contents = [
            bytes(x.size) if x.type == _SHT_NOBITS else data[x.offset : x.offset + x.size]
            for x in self.sections
        ]
        at = next(at for at, x in enumerate(self.sections) if x.type == _SHT_SYMTAB)
        names = self.contents[self.sections[at].link]
        self.symbols = [
            _Symbol(names[name : names.index(0, name)], value, size, section)
            for name, value, size, _, _, section in SYMBOL.iter_unpack(self.contents[at])
        ]
        self.starts: dict[int, int] = {}

    def place(self, image: bytearray, writable: bool) -> None:
        for number, section in enumerate(self.sections):
            if section.flags & _SHF_ALLOC and bool(section.flags & _SHF_WRITE) == writable:
                image += bytes(-len(image) % max(section.alignment, 1))
                self.starts[number] = len(image)
                image += self.contents[number]

    def address(self, symbol: _Symbol) -> int:
        return self.starts[symbol.section] + symbol.value

    def relocate(self, image: bytearray) -> dict[bytes, int]:
        """Returns where the pointer to each import is."""
        imports = {}
        for section, rows in zip(self.sections, self.contents):
            if section.type != _SHT_RELA or section.info not in self.starts:
                continue
            for offset, info, addend in RELOCATION.iter_unpack(rows):
                at, kind = self.starts[section.info] + offset, info & 0xFF
                symbol = self.symbols[info >> 8]
                if not symbol.section and kind == _R_HEX_32 and symbol.name not in imports:
                    imports[symbol.name] = at
                elif not symbol.section:
                    raise ValueError(f"the code calls {symbol.name.decode()}, and lacks it")
                elif kind not in _DISTANCES:
                    raise ValueError(f"the code needs Hexagon's relocation {kind}")
                else:
                    shift, mask = _DISTANCES[kind]
                    (word,) = struct.unpack_from("<I", image, at)
                    distance = self.address(symbol) + addend - at >> shift
                    struct.pack_into("<I", image, at, word | _deposited(distance, mask))
        return imports


def link(data: bytes, export: str) -> bytes:
    """The shared object of the ELF object `data`, with one function for the loader to find."""
    file = _Object(data)
    exported = next(x for x in file.symbols if x.name == export.encode())
    imported = [x.name for x in file.symbols if x.name and not x.section]
    names = b"\0".join([b"", exported.name, *imported, b""])
    count = 2 + len(imported)
    # With one bucket, every name is looked for along one chain, which holds just the export.
    hashes = struct.pack(f"<{3 + count}I", 1, count, 1, *[0] * count)
    symbols_at = HEADER.size + 3 * SEGMENT.size
    hashes_at = symbols_at + count * SYMBOL.size
    relocations_at = hashes_at + len(hashes)
    names_at = relocations_at + len(imported) * RELOCATION.size
    image = bytearray(names_at) + names
    file.place(image, writable=False)
    code_bytes = len(image)
    image += bytes(-len(image) % PAGE_BYTES)
    data_at = len(image)
    image += struct.pack("<4I", data_at + 16, 0, 0, 0)  # the words that a loader has in a GOT
    tags = {DT_HASH: hashes_at, DT_SYMTAB: symbols_at, DT_SYMENT: SYMBOL.size, DT_STRTAB: names_at}
    tags |= {DT_STRSZ: len(names), DT_PLTGOT: data_at, DT_HEXAGON_VER: HEXAGON_ABI}
    if imported:
        tags |= {DT_RELA: relocations_at, DT_RELASZ: names_at - relocations_at}
        tags |= {DT_RELAENT: RELOCATION.size}
    dynamic = b"".join(struct.pack("<II", *pair) for pair in [*tags.items(), (0, 0)])
    image += dynamic
    file.place(image, writable=True)
    pointers = file.relocate(image)

    tables = [
        HEADER.pack(
            IDENTITY, ET_DYN, EM_HEXAGON, 1, 0, HEADER.size, 0, file.flags,
            HEADER.size, SEGMENT.size, 3, 40, 0, 0,
        ),
        segment(PT_LOAD, 0, code_bytes, PF_R | PF_X),
        segment(PT_LOAD, data_at, len(image) - data_at, PF_R | PF_W),
        segment(PT_DYNAMIC, data_at + 16, len(dynamic), PF_R | PF_W),
        bytes(SYMBOL.size),
        SYMBOL.pack(1, file.address(exported), exported.size, _GLOBAL_FUNCTION, 0, 1),
    ]  # fmt: skip
    for name in imported:
        tables.append(SYMBOL.pack(names.index(b"\0%s\0" % name) + 1, 0, 0, _GLOBAL_FUNCTION, 0, 0))
    tables.append(hashes)
    for number, name in enumerate(imported, 2):
        tables.append(RELOCATION.pack(pointers[name], number << 8 | R_HEX_GLOB_DAT, 0))
    image[:names_at] = b"".join(tables)
    return bytes(image)


def segment(kind: int, start: int, size: int, permissions: int, base: int = 0) -> bytes:
    """A program header for bytes that lie in memory, from `base` on, as they do in the file."""
    alignment = PAGE_BYTES if kind == PT_LOAD else 4
    return SEGMENT.pack(kind, start, base + start, base + start, size, size, permissions, alignment)
