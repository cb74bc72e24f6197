"""Adreno 6xx has no tensor cores. Its table holds the tiles that a work item sums in registers.

Mesa runs waves of 128, which hide latency best, only if a work item needs at most an eighth of a
core's `Chip.registers`. Beyond 48 registers of four words, or 32 in a full workgroup on the later
chips, it spills. A tile of 8 by 4 and its operands stay well below both.
"""

from __future__ import annotations

from tinycore.backend import Tile, dtypes

REGISTER_TILES = (
    Tile(dtypes.float32, 8, 4),
    Tile(dtypes.float32, 4, 4),
    Tile(dtypes.int32, 4, 4),
    Tile(dtypes.uint32, 4, 4),
)
"""From the largest down. Halves are summed in float32, and narrow integers in 32 bits."""

IMAGE_TILES = (Tile(dtypes.float32, 4, 4), Tile(dtypes.float32, 2, 4), Tile(dtypes.float32, 1, 4))
"""Pixels by channels, for operands that come from textures."""
