"""The methods through which a dialect of C spells what plain C has no words for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tinycore.backend.c_expressions import CExpressions
from tinycore.codegen.linearize import LinearKernel
from tinycore.ir.dtype import DType
from tinycore.ir.loops import buffer_of
from tinycore.ir.ops import Ops, RangeKind
from tinycore.ir.uop import UOp


class CDialect(CExpressions):
    """The lines of one kernel, and all that a subclass of `CRenderer` may call or override."""

    prelude = "#include <math.h>\n#include <stdbool.h>"
    """The first lines of the source."""
    global_space = ""
    """The qualifier of a pointer to a buffer, such as `__global`."""
    shared_space = ""
    """The qualifier of a pointer to shared memory, such as `__local`."""
    aligned_vectors = False
    """Whether vectors in memory are aligned to their size, and so can be moved as one struct."""

    def __init__(self, kernel: LinearKernel) -> None:
        super().__init__()
        self.kernel = kernel
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._pieces: dict[UOp, Sequence[str]] = {}

    # For subclasses to call.

    def emit(self, statement: str) -> None:
        """Add a line to the function."""
        self._lines.append("  " * self._depth + statement)

    def assign(self, dtype: DType, expression: str | None = None) -> str:
        """Declare a new variable, with or without a value, and return its name."""
        name = f"v{next(self._numbers)}"
        self.emit(f"{self.type_name(dtype)} {name}{f' = {expression}' if expression else ''};")
        return name

    def pointer_type(self, buffer: UOp, element: str) -> str:
        """The type of a pointer to `element`s in the address space of `buffer`."""
        spaces = {Ops.PARAM: self.global_space, Ops.SHARED: self.shared_space}
        return f"{spaces.get(buffer_of(buffer).op, '')} {element} *".lstrip()

    # What a GPU's dialect supplies.

    def signature(self, parameters: Sequence[str]) -> str:
        """All of the function that comes before its body. It may `emit` first statements."""
        return f"void {self.kernel.name}({', '.join(parameters) or 'void'})"

    def launch_index(self, kind: RangeKind, axis: int) -> str:
        """The workgroup's place in the grid if `kind` is GLOBAL, else the work item's in it."""
        raise self._lacks("launch grid")

    def shared_array(self, name: str, element: str, count: int, offset: int) -> str:
        """The declaration of shared memory, aligned to 64 bytes. `offset` is `shared_layout`'s."""
        raise self._lacks("shared memory")

    def barrier(self, unfinished: int | None) -> None:
        """Emit a BARRIER, whose arg is `unfinished`."""
        raise self._lacks("barriers")

    def exchange(self, x: str, dtype: DType, flip: int) -> str:
        """The value of `x` in the work item whose number is this one's XOR `flip`."""
        raise self._lacks("subgroups")

    def fetch(self, destination: str, source: str, mask: str, nbytes: int) -> None:
        """Emit a FETCH between two pointers."""
        raise self._lacks("asynchronous copies")

    def load_matrix(self, node: UOp, pointer: str) -> Sequence[str]:
        """Emit a LOAD_MATRIX, and return a scalar for each lane."""
        raise self._lacks("matrix loads")

    def multiply_tiles(
        self, node: UOp, a: Sequence[str], b: Sequence[str], c: Sequence[str]
    ) -> Sequence[str]:
        """Emit an MMA. The fragments and the result have a scalar for each lane."""
        raise self._lacks("tensor cores")

    def image_parameter(self, name: str, written: bool) -> str:
        """The declaration of a buffer that the kernel takes as an image."""
        raise self._lacks("images")

    def read_image(self, image: str, x: str, y: str) -> Sequence[str]:
        """Emit a READ_IMAGE, and return its four floats."""
        raise self._lacks("images")

    def write_image(self, image: str, x: str, y: str, scalars: Sequence[str]) -> str:
        """The statement that writes four floats to a texel."""
        raise self._lacks("images")

    # What a dialect with vector arithmetic supplies, with `splat`.

    def piece_lanes(self, lanes: int) -> int:
        """The width of the variables that hold a vector of `lanes`. It must divide `lanes`."""
        return 1

    def lane(self, x: str, dtype: DType, number: int) -> str:
        """One lane of the vector `x`."""
        raise self._lacks("vectors")

    def pack(self, scalars: Sequence[str], dtype: DType) -> str:
        """The vector of `scalars`."""
        raise self._lacks("vectors")

    def read_vector(self, buffer: UOp, pointer: str, dtype: DType) -> str:
        """The vector at `pointer`, which points to its first element."""
        raise self._lacks("vectors")

    def write_vector(self, buffer: UOp, pointer: str, x: str, dtype: DType) -> str:
        """The statement that stores the vector `x` at `pointer`."""
        raise self._lacks("vectors")

    def _lacks(self, feature: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {feature}")

    def _open(self, header: str) -> None:
        self.emit(f"{header} {{")
        self._depth += 1

    def _close(self) -> None:
        self._depth -= 1
        self.emit("}")
