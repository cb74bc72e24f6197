"""The register tiles and dot products of each vector instruction set.

A tile needs `rows * vectors` registers for its sums, `vectors` for one row of the right operand,
and one or two for an element of the left.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from tinycore.backend import Dot, Tile, dtypes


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
