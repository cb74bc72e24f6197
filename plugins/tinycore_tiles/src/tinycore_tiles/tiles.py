"""The three places where a tile can be: a tensor, shared memory, and registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tinycore import DType, dtypes
from tinycore.kernels import KernelTensor, Ops, UOp, alu, const
from tinycore_tiles.engine import Held, Map, Operand, Read, TileError

if TYPE_CHECKING:
    from tinycore_tiles.program import Program

Index = int | UOp
Number = int | float


class Global:
    """A tensor as a stack of matrices. Outside its shape it reads 0 and drops what is stored."""

    def __init__(self, tensor: KernelTensor, leading: tuple[Index, ...] = ()) -> None:
        self._tensor, self._leading = tensor, leading
        self.shape, self.dtype = tensor.shape[len(leading) :], tensor.dtype

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Global:
        """Fix the first axes."""
        indexes = index if isinstance(index, tuple) else (index,)
        if len(indexes) > len(self.shape) - 2:
            raise TileError(f"{len(indexes)} indexes leave no matrix of the shape {self.shape}")
        return Global(self._tensor, self._leading + indexes)

    def _at(self, row: Index, column: Index) -> tuple[Index, ...]:
        if len(self.shape) != 2:
            raise TileError(f"a tile moves to or from a matrix, not the shape {self.shape}")
        return (*self._leading, row, column)

    def _reader(self, row: Index, column: Index) -> Read:
        self._at(row, column)
        return lambda i, j: self._tensor[self._at(i + row, j + column)]


class Tile:
    def __init__(self, program: Program, held: Held, transposed: bool = False) -> None:
        self._program, self._held, self._transposed = program, held, transposed
        self.shape, self.dtype = Operand(held, transposed).shape, held.dtype

    def __repr__(self) -> str:
        return f"{self.shape[0]}×{self.shape[1]} {self.dtype.name}"

    @property
    def T(self) -> Tile:
        """The transpose, for `mma` and `map`."""
        return Tile(self._program, self._held, not self._transposed)

    def _operand(self) -> Operand:
        self._program._note_use(self._held)
        return Operand(self._held, self._transposed)

    def _mapped(self, function: Map, *others: Tile) -> Registers:
        tiles = (self, *others)
        rows, columns = self.shape[0], max(tile.shape[1] for tile in tiles)
        if any(tile.shape not in ((rows, columns), (rows, 1)) for tile in tiles):
            raise TileError(f"these tiles differ in shape: {', '.join(map(repr, tiles))}")
        held = self._program._engine.map(rows, columns, function, [x._operand() for x in tiles])
        return self._program._registers(held)

    def map(self, function: Callable[..., UOp], *others: Tile) -> Registers:
        """`function` of the elements of these tiles, as UOps. A vector is repeated along rows."""
        return self._mapped(lambda i, j, *elements: function(*elements), *others)


class Shared(Tile):
    """A tile that the whole workgroup can read. Barriers are put in for you."""

    def load(self, source: Global, row: Index = 0, column: Index = 0) -> Shared:
        """Copy in the part of `source` that starts at an element. Returns this tile."""
        self._program._engine.fill(self._held, source._reader(row, column))
        self._program._unfilled.discard(self._held)
        return self


def _arithmetic(op: Ops, swap: bool = False) -> Callable[[Registers, Tile | Number], Registers]:
    def method(self: Registers, other: Tile | Number) -> Registers:
        if op is Ops.DIV and not dtypes.is_float(self.dtype):
            raise TileError(f"only floats can be divided, not {self!r}")
        if not isinstance(other, Tile):
            return self.map(lambda x: alu(op, other, x) if swap else alu(op, x, other))
        if other.dtype is not self.dtype:
            raise TileError(f"these tiles differ in dtype: {self!r}, {other!r}; `cast` one")
        return self.map(lambda x, y: alu(op, x, y), other)

    return method


class Registers(Tile):
    """A tile that is spread over the work items. One of a single column is a vector."""

    __add__ = __radd__ = _arithmetic(Ops.ADD)
    __mul__ = __rmul__ = _arithmetic(Ops.MUL)
    __sub__, __rsub__ = _arithmetic(Ops.SUB), _arithmetic(Ops.SUB, swap=True)
    __truediv__, __rtruediv__ = _arithmetic(Ops.DIV), _arithmetic(Ops.DIV, swap=True)
    maximum, minimum = _arithmetic(Ops.MAX), _arithmetic(Ops.MIN)

    def exp(self) -> Registers:
        return self.map(lambda x: alu(Ops.EXP, x))

    def cast(self, dtype: DType) -> Registers:
        return self.map(lambda x: x.cast(dtype))

    def keep(self, where: Callable[[UOp, UOp], UOp], otherwise: Number) -> Registers:
        """The elements for which `where(row, column)` holds, counted within this tile."""
        return self._mapped(lambda i, j, x: where(i, j).where(x, const(otherwise, x.dtype)))

    def _reduced(self, op: Ops) -> Registers:
        return self._program._registers(self._program._engine.reduce_rows(self._operand().held, op))

    def row_sum(self) -> Registers:
        return self._reduced(Ops.ADD)

    def row_max(self) -> Registers:
        return self._reduced(Ops.MAX)

    def row_min(self) -> Registers:
        return self._reduced(Ops.MIN)

    def set(self, other: Registers) -> Registers:
        """Take on the values of `other`. So a tile changes from one iteration to the next."""
        if not isinstance(other, Registers) or other.shape != self.shape:
            raise TileError(f"registers of {self!r} cannot be set to {other!r}")
        self._program._engine.assign(self._operand().held, other._operand().held)
        return self

    def load(self, source: Global, row: Index = 0, column: Index = 0) -> Registers:
        """Copy in the part of `source` that starts at an element. Returns this tile."""
        held = self._program._engine.map(*self.shape, source._reader(row, column), [])
        return self.set(self._program._registers(held))

    def store(self, destination: Global, row: Index = 0, column: Index = 0) -> None:
        """Copy out, to the part of `destination` that starts at an element."""
        tensor = destination._tensor
        if tensor is not self._program._result:
            raise TileError("a kernel stores only into its first tensor")
        self._program._stores = True
        self._program._engine.store(
            self._operand().held,
            lambda i, j, x: tensor.store(destination._at(i + row, j + column), x),
        )

    def mma(self, left: Tile, right: Tile) -> Registers:
        """Add `left @ right` to this tile. Returns it."""
        if left.shape[1] != right.shape[0] or (left.shape[0], right.shape[1]) != self.shape:
            raise TileError(f"the product of {left!r} and {right!r} cannot be added to {self!r}")
        if left.dtype is not right.dtype:
            raise TileError(f"the factors differ in dtype: {left!r}, {right!r}; `cast` one")
        if self.shape[1] % self._program.unit.columns:
            raise TileError(
                f"a product has a multiple of {self._program.unit.columns} columns here"
            )
        self._program._engine.mma(self._operand().held, left._operand(), right._operand())
        return self
