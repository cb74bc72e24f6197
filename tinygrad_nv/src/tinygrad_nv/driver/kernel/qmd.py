"""The QMD, which describes one launch to the compute engine, in its four layouts."""

from __future__ import annotations

from dataclasses import dataclass

from tinygrad_nv.driver.kernel.bits import Bits

QMD_BYTES = 384
QMD_ALIGNMENT = 256

# A name has its newest spelling. After it: the lowest bit and the width in versions 2.2, 3.0, 4.0
# and 5.0, then the distance to the same field of the next constant bank, if it has one.
_ROWS: dict[str, tuple[tuple[int, ...] | None, ...]] = {
    "QMD_MINOR_VERSION": ((576, 4), (576, 4), (576, 4), (464, 4)),
    "QMD_MAJOR_VERSION": ((580, 4), (580, 4), (580, 4), (468, 4)),
    "QMD_TYPE": (None, None, (23, 3), (151, 3)),
    "QMD_GROUP_ID": ((128, 6), (128, 6), (16, 6), (144, 6)),
    "SM_GLOBAL_CACHING_ENABLE": ((134, 1), (134, 1), None, None),
    "API_VISIBLE_CALL_LIMIT": ((378, 1), (378, 1), (568, 1), (456, 1)),
    "INVALIDATE_TEXTURE_DATA_CACHE": ((188, 1), (188, 1), (604, 1), (474, 1)),
    "INVALIDATE_SHADER_DATA_CACHE": ((189, 1), (189, 1), (605, 1), (475, 1)),
    "INVALIDATE_SHADER_CONSTANT_CACHE": ((191, 1), (191, 1), (607, 1), (477, 1)),
    "CWD_MEMBAR_TYPE": ((368, 2), (368, 2), (1136, 2), (624, 2)),
    "GRID_WIDTH": ((384, 32), (384, 32), (1024, 32), (1248, 32)),
    "GRID_HEIGHT": ((416, 16), (416, 16), (1056, 16), (1280, 16)),
    "GRID_DEPTH": ((448, 16), (448, 16), (1088, 16), (1312, 16)),
    "CTA_THREAD_DIMENSION0": ((592, 16), (592, 16), (1152, 16), (1088, 16)),
    "CTA_THREAD_DIMENSION1": ((608, 16), (608, 16), (1168, 16), (1104, 16)),
    "CTA_THREAD_DIMENSION2": ((624, 16), (624, 16), (1184, 16), (1120, 8)),
    "REGISTER_COUNT": ((648, 9), (648, 9), (1200, 9), (1128, 9)),
    "BARRIER_COUNT": ((955, 5), (763, 5), (1211, 5), (1137, 5)),
    "SHARED_MEMORY_SIZE": ((544, 18), (544, 18), (584, 18), (1152, 11)),
    "MIN_SM_CONFIG_SHARED_MEM_SIZE": ((562, 7), (562, 6), (608, 6), (1163, 6)),
    "MAX_SM_CONFIG_SHARED_MEM_SIZE": ((569, 7), (569, 6), (614, 6), (1169, 6)),
    "TARGET_SM_CONFIG_SHARED_MEM_SIZE": ((657, 7), (657, 6), (620, 6), (1175, 6)),
    "SHADER_LOCAL_MEMORY_LOW_SIZE": ((928, 24), (736, 24), (512, 24), (1184, 16)),
    "PROGRAM_ADDRESS": ((1536, 49), (1536, 49), (1216, 57), (1024, 53)),
    "CONSTANT_BUFFER_VALID": ((640, 1, 1), (640, 1, 1), (416, 1, 4), (1856, 1, 4)),
    "CONSTANT_BUFFER_INVALIDATE": ((1074, 1, 64), (1074, 1, 64), (419, 1, 4), (1859, 1, 4)),
    "CONSTANT_BUFFER_ADDR": ((1024, 49, 64), (1024, 49, 64), (1536, 51, 64), (1344, 51, 64)),
    "CONSTANT_BUFFER_SIZE": ((1075, 13, 64), (1075, 13, 64), (1587, 13, 64), (1395, 13, 64)),
}
# How many low bits of a value are left out, in the same four versions.
_SHIFTS = {
    "SHARED_MEMORY_SIZE": (0, 0, 0, 7),
    "SHADER_LOCAL_MEMORY_LOW_SIZE": (0, 0, 0, 4),
    "PROGRAM_ADDRESS": (0, 0, 0, 4),
    "CONSTANT_BUFFER_ADDR": (0, 0, 6, 6),
    "CONSTANT_BUFFER_SIZE": (4, 4, 4, 4),
}
QMD_TYPE_GRID_CTA = 2
CWD_MEMBAR_TYPE_L1_SYSMEMBAR = 1
API_VISIBLE_CALL_LIMIT_NO_CHECK = 1


@dataclass(frozen=True)
class Field:
    low: int
    width: int
    stride: int = 0
    shift: int = 0

    def bits(self, bank: int = 0) -> Bits:
        low = self.low + bank * self.stride
        return Bits(low + self.width - 1, low)

    def encode(self, value: int, bank: int = 0) -> int:
        """`value` in its place in the QMD, which is taken as one little-endian number."""
        if value % (1 << self.shift):
            raise ValueError(f"{value:#x} is not a multiple of {1 << self.shift}")
        return self.bits(bank)(value >> self.shift)

    def decode(self, qmd: int, bank: int = 0) -> int:
        return self.bits(bank).of(qmd) << self.shift


def _layout(column: int) -> dict[str, Field]:
    fields = {}
    for name, row in _ROWS.items():
        if (cell := row[column]) is not None:
            low, width, stride = (*cell, 0)[:3]
            fields[name] = Field(low, width, stride, _SHIFTS.get(name, (0,) * 4)[column])
    return fields


LAYOUTS = {version: _layout(i) for i, version in enumerate([(2, 2), (3, 0), (4, 0), (5, 0)])}
