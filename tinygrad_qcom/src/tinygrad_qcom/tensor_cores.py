"""Adreno 6xx has no tensor cores. Its table holds the tiles that a work item sums in registers.

In a workgroup of 256, a work item has 192 words on the a630 and 128 on the a650 and later, for its
sums, the next block's operands and the rest of the kernel. No tile has been timed on hardware.
"""

from __future__ import annotations

from tinycore.backend import Tile, dtypes

REGISTER_TILES = (
    Tile(dtypes.float32, 8, 4),
    Tile(dtypes.int32, 4, 4),
    Tile(dtypes.uint32, 4, 4),
)
"""For operands in buffers. Halves are summed in float32, and narrow integers in 32 bits."""

IMAGE_TILES = (Tile(dtypes.float32, 4, 4), Tile(dtypes.float32, 2, 4), Tile(dtypes.float32, 1, 4))
"""Pixels by channels, for operands that come from textures."""
