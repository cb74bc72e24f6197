"""The register tiles of each vector instruction set.

A tile needs `rows * vectors` registers for its sums, `vectors` for one row of the right operand,
and one or two for an element of the left.
"""

from __future__ import annotations

from typing import NamedTuple

from tinycore.backend import Tile, dtypes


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
