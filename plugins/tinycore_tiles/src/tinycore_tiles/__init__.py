"""A small tile language for writing tinycore kernels that run on any target."""

from tinycore_tiles.engine import TileError
from tinycore_tiles.program import Program, kernel
from tinycore_tiles.tiles import Global, Registers, Shared

__all__ = ["Global", "Program", "Registers", "Shared", "TileError", "kernel"]
