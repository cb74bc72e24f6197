"""A kernel as Radeon GPU Profiler wants it: an ELF object of a compute pipeline, in PAL's ABI.

The contents are those that Mesa's `ac_rgp_elf_object_pack.c` writes.
"""

from __future__ import annotations

import hashlib
import math
import struct

import msgpack  # type: ignore[import-untyped]

from tinygrad_amd.compiler.chips import Chip
from tinygrad_amd.compiler.resources import resources_of
from tinygrad_amd.driver.program import AMDProgram

_HEADER, _SECTION = struct.Struct("<4s4B8xHHI16xQIH4xHHH"), struct.Struct("<IIQ8xQQIIQQ")
_SYMBOL, _NOTE = struct.Struct("<IBxH8xQ"), struct.Struct("<III8s")
_OSABI_PAL, _ET_REL, _EM_AMDGPU, _NT_AMDGPU_METADATA = 65, 1, 224, 32
_PROGBITS, _SYMTAB, _STRTAB, _SHT_NOTE, _ALLOC_AND_EXECUTE, _GLOBAL_FUNCTION = 1, 2, 3, 7, 6, 0x12
_FLAGS_AT = 48
_ENTRY = "_amdgpu_cs_main"
_SCALAR_REGISTERS = 106


def code_hash(loaded: AMDProgram) -> int:
    return int.from_bytes(hashlib.sha256(loaded.program.binary).digest()[:8], "little")


def _metadata(loaded: AMDProgram, chip: Chip) -> bytes:
    used = resources_of(loaded.descriptor, chip, math.prod(loaded.workgroup))
    stage = {
        ".entry_point": _ENTRY,
        ".sgpr_count": _SCALAR_REGISTERS,
        ".vgpr_count": used.vector_registers,
        ".scratch_memory_size": used.scratch_bytes,
        ".wavefront_size": loaded.descriptor.wave,
        ".lds_size": used.lds_bytes,
    }
    shader = {".api_shader_hash": [code_hash(loaded), 0], ".hardware_mapping": [".cs"]}
    pipeline = {
        ".spill_threshold": 0xFFFF,
        ".user_data_limit": 32,
        ".shaders": {".compute": shader},
        ".hardware_stages": {".cs": stage},
        ".internal_pipeline_hash": [code_hash(loaded)] * 2,
        ".api": "Vulkan",
    }
    return msgpack.packb({"amdpal.version": [2, 1], "amdpal.pipelines": [pipeline]})


def pipeline_object(loaded: AMDProgram, chip: Chip) -> bytes:
    """Its code starts at `loaded.entry`."""
    start, descriptor = loaded.code.entry_offset, loaded.code.descriptor_offset
    code = loaded.code.image[start : descriptor if descriptor > start else None]
    names = f"\0.strtab\0.text\0.symtab\0.note\0{_ENTRY}\0".encode()
    symbol = _SYMBOL.pack(names.index(_ENTRY.encode()), _GLOBAL_FUNCTION, 2, len(code))
    metadata = _metadata(loaded, chip)
    note = _NOTE.pack(7, len(metadata), _NT_AMDGPU_METADATA, b"AMDGPU") + metadata
    sections = [  # name, type, flags, contents, link, info, alignment, size of an entry
        (b".strtab", _STRTAB, 0, names, 0, 0, 1, 0),
        (b".text", _PROGBITS, _ALLOC_AND_EXECUTE, code, 0, 0, 256, 0),
        (b".symtab", _SYMTAB, 0, bytes(_SYMBOL.size) + symbol, 1, 1, 8, _SYMBOL.size),
        (b".note", _SHT_NOTE, 0, note + bytes(-len(note) % 4), 0, 0, 4, 0),
    ]
    file, table = bytearray(_HEADER.size), bytes(_SECTION.size)
    for name, kind, flags, contents, *rest in sections:
        file += bytes(-len(file) % rest[2])
        table += _SECTION.pack(names.index(name), kind, flags, len(file), len(contents), *rest)
        file += contents
    file += bytes(-len(file) % 8)
    machine = loaded.program.binary[_FLAGS_AT]  # the low byte of e_flags names the chip
    identity = b"\x7fELF", 2, 1, 1, _OSABI_PAL, _ET_REL, _EM_AMDGPU, 1
    sizes = _HEADER.size, _SECTION.size, len(sections) + 1, 1
    _HEADER.pack_into(file, 0, *identity, len(file), machine, *sizes)
    return bytes(file + table)
