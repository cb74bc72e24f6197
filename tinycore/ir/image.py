"""Images: buffers that a kernel reads or writes as rows of texels, each of four floats.

In a kernel, an IMAGE is loaded from and stored to like a float32 buffer whose rows are `ROW` apart.
A load from outside it gives 0. `codegen/texels.py` turns those accesses into whole texels.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.graph import toposort
from tinycore.ir.ops import Ops
from tinycore.ir.shape import param, shape_of
from tinycore.ir.uop import UOp

LANES = 4
ROW = 1 << 40
"""So far that a position to the left or right of a row is never taken for one in another."""


class Image(NamedTuple):
    """A kernel's view of its buffer `slot`, as RGBA texels of float16 or float32."""

    slot: int
    width: int
    height: int
    pitch: int
    """The bytes from one row to the next."""
    dtype: DType
    written: bool = False
    """A kernel either reads an image or writes it, and reaches its buffer in no other way."""


def image_node(image: Image) -> UOp:
    memory = param(image.slot, image.dtype, [image.height * image.pitch // image.dtype.itemsize])
    shape = image.width, image.height, image.pitch, image.dtype.bits
    return UOp(Ops.IMAGE, dtypes.float32, (memory,), shape)


def _float_of(bits: int) -> DType:
    return dtypes.float16 if bits == 16 else dtypes.float32


def image_of(node: UOp, written: bool = False) -> Image:
    width, height, pitch, bits = node.arg
    return Image(node.src[0].arg[0], width, height, pitch, _float_of(bits), written)


def images_of(graph: UOp) -> tuple[Image, ...]:
    """Those of a kernel, by slot."""
    nodes = toposort(graph)
    written = {x.src[0] for x in nodes if x.op in (Ops.STORE, Ops.WRITE_IMAGE)}
    found = [image_of(x, x in written) for x in nodes if x.op is Ops.IMAGE]
    return tuple(sorted(found, key=lambda image: image.slot))


def is_image_access(node: UOp) -> bool:
    return node.op in (Ops.LOAD, Ops.STORE) and node.src[0].op is Ops.IMAGE


def whole_texels(size: int) -> int:
    """`size` rounded up to a multiple of the lanes."""
    return -(-size // LANES) * LANES


def sides_of(texels: UOp) -> tuple[list[int], list[int]]:
    """The sizes of the axes that a TEXELS node counts its rows by, and those along each row."""
    shape = shape_of(texels)
    down, across = ([int(shape[axis]) for axis in axes] for axes in texels.arg[:2])
    return down, [*across[:-1], whole_texels(across[-1])]


def image_holding(texels: UOp, slot: int = 0) -> Image:
    """The image of a TEXELS node."""
    down, across = sides_of(texels)
    bits, multiple = texels.arg[2:]
    pitch = -(-math.prod(across) * bits // 8 // multiple) * multiple
    return Image(slot, math.prod(across) // LANES, math.prod(down), pitch, _float_of(bits))
