"""The register tiles and dot products of each vector instruction set.

A tile needs `rows * vectors` registers for its sums, `vectors` for one row of the right operand,
and one or two for an element of the left.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from tinycore.backend import Dot, DType, Target, Tile, dtypes


class VectorUnit(NamedTuple):
    register_bytes: int
    shapes: tuple[tuple[int, int], ...]
    """(rows, vectors in a row) of each tile."""

    def tiles(self) -> tuple[Tile, ...]:
        return tuple(
            Tile(dtype, rows, vectors * self.register_bytes // dtype.itemsize)
            for dtype in (dtypes.float32, dtypes.float64, dtypes.int32)
            for rows, vectors in self.shapes
        )


VECTOR_UNITS = {
    "sse4": VectorUnit(16, ((5, 2), (8, 1))),  # 16 registers, and no fused multiply-add
    "avx2": VectorUnit(32, ((6, 2), (4, 2), (8, 1))),  # 16 registers
    "avx512": VectorUnit(64, ((6, 4), (4, 4), (12, 2), (8, 2), (12, 1))),  # 32 registers
    "neon": VectorUnit(16, ((5, 4), (4, 4), (8, 2))),  # 32 registers
}


_BYTES = (dtypes.int8, dtypes.uint8)


def dot_products(features: Container[str], arm: bool) -> tuple[Dot, ...]:
    """On x86, LLVM makes `vpdpwssd` of the integer form where there is VNNI, else `pmaddwd`."""
    found = []
    if not arm:
        found.append(Dot((*_BYTES, dtypes.int16), dtypes.int32, group=2, products=8))
    elif "+dotprod" in features:
        found.append(Dot(_BYTES, dtypes.int32, group=4, products=8))
    if ("+bf16" if arm else "+avx512bf16") in features:
        found.append(Dot((dtypes.bfloat16,), dtypes.float32, group=2, products=8 if arm else 32))
    return tuple(found)


class WordDot(NamedTuple):
    """An instruction that adds the products within each pair of 32-bit words to a total."""

    kinds: tuple[DType, DType]
    feature: str
    intrinsic: str
    lanes: int
    accumulates: bool = True


_MIXED, _SHORTS = (dtypes.uint8, dtypes.int8), (dtypes.int16, dtypes.int16)
_X86_WORD_DOTS = (
    WordDot(_MIXED, "+avx512vnni", "x86.avx512.vpdpbusd.512", 16),
    WordDot(_MIXED, "+avx512vnni", "x86.avx512.vpdpbusd.256", 8),
    WordDot(_MIXED, "+avx512vnni", "x86.avx512.vpdpbusd.128", 4),
    WordDot(_MIXED, "+avxvnni", "x86.avx512.vpdpbusd.256", 8),
    WordDot(_MIXED, "+avxvnni", "x86.avx512.vpdpbusd.128", 4),
    WordDot(_SHORTS, "+avx512vnni", "x86.avx512.vpdpwssd.512", 16),
    WordDot(_SHORTS, "+avx512bw", "x86.avx512.pmaddw.d.512", 16, accumulates=False),
    WordDot(_SHORTS, "+avx2", "x86.avx2.pmadd.wd", 8, accumulates=False),
    WordDot(_SHORTS, "", "x86.sse2.pmadd.wd", 4, accumulates=False),
)
_ARM_WORD_DOTS = (
    WordDot((dtypes.int8, dtypes.int8), "+dotprod", "aarch64.neon.sdot.v4i32.v16i8", 4),
    WordDot((dtypes.uint8, dtypes.uint8), "+dotprod", "aarch64.neon.udot.v4i32.v16i8", 4),
    WordDot(_MIXED, "+i8mm", "aarch64.neon.usdot.v4i32.v16i8", 4),
)


def word_dots(target: Target) -> list[WordDot]:
    """The fastest first. `vpmaddubsw` is not among them, because it saturates."""
    table = _ARM_WORD_DOTS if target.features[0].startswith("aarch64") else _X86_WORD_DOTS
    return [dot for dot in table if not dot.feature or dot.feature in target.features]
