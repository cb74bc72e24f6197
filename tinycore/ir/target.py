"""What the compiler may assume about a machine."""

from __future__ import annotations

from dataclasses import dataclass

from tinycore.ir.dtype import DType, dtypes
from tinycore.ir.ops import ELEMENTWISE, TRANSCENDENTAL, Ops
from tinycore.ir.tensor_core import TensorCore

REQUIRED_OPS = ELEMENTWISE - TRANSCENDENTAL - {Ops.FLOORDIV, Ops.MOD, Ops.MULADD}
"""The elementwise ops that every renderer handles. The core can decompose all others."""


@dataclass(frozen=True)
class Tile:
    """A block of a contraction's result that is accumulated in registers."""

    dtype: DType
    rows: int
    columns: int


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `group` neighbouring products of `factors` into each lane."""

    factors: tuple[DType, ...]
    total: DType
    group: int
    products: int
    """The renderer is given a multiple of this many at a time."""


@dataclass(frozen=True)
class ImageLimits:
    """The 2D RGBA images of float16 and float32 that a target can make of its buffers."""

    max_width: int
    max_height: int
    pitch_bytes: int = 1
    """The bytes from one row to the next are a multiple of this."""
    tiles: tuple[Tile, ...] = (Tile(dtypes.float32, 4, 4),)
    """Pixels by channels. The first that leaves the machine enough work items is used."""
    max_read: int = 128
    """The most images that a kernel may read. It reads any more as plain buffers."""


@dataclass(frozen=True)
class Target:
    """A frozen description of a machine. All of it is part of the compile cache's key."""

    arch: str
    ops: frozenset[Ops] = REQUIRED_OPS
    """The elementwise ops that the renderer handles."""
    dtypes: frozenset[DType] = frozenset(
        {dtypes.bool, *dtypes.ints, dtypes.float32, dtypes.float64}
    )
    """The types that it has arithmetic for: at least bool, int32, uint32 and float32.

    The core computes the others in those, except that float64 can then only be moved and cast.
    """
    storage_dtypes: frozenset[DType] = frozenset()
    """Narrow floats that it can only load, store, select, bitcast, and cast to and from float32."""
    float32_ops: frozenset[Ops] = frozenset()
    """Transcendental ops that the renderer handles in float32 only."""
    flushes_subnormals: bool = False
    """Whether arithmetic may take a subnormal float32 for zero, as an operand or a result."""
    division_ulps: float = 0
    """The largest error of DIV and SQRT, in units of the last place. 0 is correctly rounded."""
    index_bits: int = 64
    """The cheapest width of a scalar position. 64 bits are used wherever 32 might not be enough."""
    vector_bytes: int = 0
    """The width of a vector register; 0 if there is none."""
    parallelism: int = 1
    """How many workgroups run at once."""
    max_grid: tuple[int, ...] | None = None
    """The largest launch grid, axis by axis. None allows any number of axes of any size."""
    max_workgroup: int = 1
    """The most work items in a workgroup."""
    subgroup: int = 1
    """How many neighbouring work items can EXCHANGE values: the size of a warp or wave."""
    shared_bytes: int = 0
    """The memory that a workgroup shares."""
    access_bytes: int = 0
    """The widest load or store of one work item, which must be aligned to its size."""
    max_buffers: int | None = None
    """The most buffers that a kernel may take: 5 or more."""
    async_copies: bool = False
    """Whether it has FETCH, of 4, 8 or 16 aligned bytes. A mask that is off gives zeros.

    A BARRIER with an arg closes a batch of them, and first waits for all but that many batches.
    """
    matrix_loads: bool = False
    """Whether it has LOAD_MATRIX, which reads 1, 2 or 4 matrices of 8 rows of 16 bytes.

    Lanes 8j to 8j+7 of 32 give the positions of the rows of matrix j. From each matrix, lane i gets
    the four bytes from 4(i % 4) on in row i // 4. A transposed matrix has 16-bit elements.
    """
    tensor_cores: tuple[TensorCore, ...] = ()
    """Of those that suit a contraction, the first is used."""
    images: ImageLimits | None = None
    """Under `IMAGE=1`, convolutions and matmuls then read their operands with READ_IMAGE."""
    cache_bytes: tuple[int, ...] = ()
    """The data caches of one core, from the nearest out."""
    row_bytes: int = 0
    """The longest row that fused kernels pass on in scratch memory, or 16 times that where there
    are hundreds of rows. 0 turns row fusion off.
    """
    tiles: tuple[Tile, ...] = ()
    dots: tuple[Dot, ...] = ()
    features: tuple[str, ...] = ()
    """Anything else that changes the code, in the compiler's own words."""

    def key(self) -> str:
        """A text that differs whenever two targets do, and is the same in every process."""
        fields = vars(self).values()
        return repr([sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in fields])
