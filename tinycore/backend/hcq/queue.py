"""What a driver encodes: six commands, and where a kernel's arguments lie."""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinycore.backend.contract import Program
from tinycore.backend.hcq.memory import Allocation, Signal
from tinycore.ir.dtype import DType, dtypes

_FORMATS = {
    dtype: struct.Struct(code)
    for dtype, code in zip(
        (dtypes.uint64, dtypes.int32, dtypes.int64, dtypes.float32, dtypes.float64),
        ("<Q", "<i", "<q", "<f", "<d"),
    )
}


class ArgumentLayout(NamedTuple):
    """The block of memory that each launch gets. What is not an argument is the driver's."""

    offsets: tuple[int, ...]
    """Of each buffer's 64-bit address, then of each scalar. Empty if `exec` passes them itself."""
    nbytes: int
    alignment: int = 64
    repeats: tuple[tuple[int, int, int], ...] = ()
    """Further places of addresses, as in a texture descriptor: the buffer's number, an offset, and
    what to add to the address. `exec` writes them, and a replay patches them.
    """

    @staticmethod
    def natural(program: Program, start: int = 0, alignment: int = 64) -> ArgumentLayout:
        """The arguments as the fields of a C struct, from byte `start` of the block."""
        offsets = []
        for size in [8] * program.buffer_count + [x.itemsize for x in program.scalar_types]:
            start += -start % size
            offsets.append(start)
            start += size
        return ArgumentLayout(tuple(offsets), start, alignment)


class HCQProgram:
    """What `HCQDevice.load` returns. A driver subclasses it to hold the code's address."""

    def __init__(self, program: Program, layout: ArgumentLayout | None = None) -> None:
        self.program = program
        self.layout = ArgumentLayout.natural(program) if layout is None else layout
        self.argument_types = (dtypes.uint64,) * program.buffer_count + program.scalar_types


class Arguments(NamedTuple):
    """The arguments of one launch."""

    block: Allocation
    """Laid out and filled as the program's `layout` says. The rest of it holds anything."""
    values: Sequence[int | float]
    """The buffers' addresses, then the scalars. A bound queue must read them from `block`."""


def write_argument(block: memoryview, offset: int, dtype: DType, value: int | float) -> None:
    try:
        _FORMATS[dtype].pack_into(block, offset, value)
    except OverflowError:  # a Python float beyond float32's range rounds to an infinity
        _FORMATS[dtype].pack_into(block, offset, math.copysign(math.inf, value))


class CommandQueue(ABC):
    """Commands for one engine, collected and then submitted together.

    Commands start in order, but only `barrier` and `signal` wait for earlier ones to finish. A
    `wait` is always submitted after the `signal` that satisfies it.
    """

    reserve: Callable[[int, int], Allocation]
    """Set by the base. `reserve(nbytes, alignment)` gives host-visible memory, aligned to at most
    4096, that lasts as long as these commands can run.
    """
    replayed: bool = False
    """Set by the base, before any command, on a queue that will be given to `bind`."""

    def exec(self, loaded: Any, arguments: Arguments) -> None:
        """Run an `HCQProgram` over its grid."""
        raise NotImplementedError(f"{type(self).__name__} cannot run kernels")

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        """Copy between two addresses of the device. `nbytes` is at least 1, and has no limit."""
        raise NotImplementedError(f"{type(self).__name__} cannot copy")

    @abstractmethod
    def barrier(self) -> None:
        """Finish earlier commands, and let later ones see what they, or anyone else, wrote."""

    @abstractmethod
    def wait(self, signal: Signal, value: int) -> None:
        """Hold later commands until `signal` is at least `value`, which is below 2**31."""

    @abstractmethod
    def signal(self, signal: Signal, value: int) -> None:
        """Finish earlier commands, let everyone see their writes, then set `signal`."""

    @abstractmethod
    def timestamp(self, stamp: Signal) -> None:
        """Finish earlier commands, then write the device's clock."""

    @abstractmethod
    def submit(self) -> None:
        """Hand the commands to the hardware. Called once."""

    def mark(self, signal: Signal, value: int) -> None:  # noqa: B027
        """Optional: set `signal` with no waiting, so an error can name one kernel of a replay."""

    def bind(self) -> bool:
        """Optional: move the commands to `reserve`d memory for `call`, and return True.

        They are only `exec`, `barrier` and `mark`. Otherwise each replay encodes them again.
        """
        return False

    def call(self, bound: Any) -> None:
        """Run the commands of a queue whose `bind` returned True."""
        raise NotImplementedError(f"{type(self).__name__} has `bind`, but no `call`")

    def launch(self, loaded: HCQProgram, values: Sequence[int | float]) -> Arguments:
        """Write the arguments, and `exec`."""
        offsets, nbytes, alignment, _ = loaded.layout
        block = self.reserve(nbytes, alignment) if nbytes else Allocation(0, 0, memoryview(b""))
        for offset, dtype, value in zip(offsets, loaded.argument_types, values):
            write_argument(block.view, offset, dtype, value)
        arguments = Arguments(block, values)
        self.exec(loaded, arguments)
        return arguments
