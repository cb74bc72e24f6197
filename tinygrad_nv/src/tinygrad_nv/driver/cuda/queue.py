"""The queue's six commands on a CUDA stream, with events for signals."""

from __future__ import annotations

import ctypes
import math
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from tinycore.backend import ArgumentLayout, Arguments, CommandQueue, HCQProgram, Program, Signal
from tinygrad_nv.driver.cuda.library import Context

_CODES = {"int32": "i", "int64": "q", "float32": "f", "float64": "d"}


class Parameters:
    """The values of a kernel's arguments, and the array of pointers to them that libcuda takes."""

    def __init__(self, program: Program) -> None:
        self._codes = ["Q"] * program.buffer_count + [_CODES[x.name] for x in program.scalar_types]
        self._format = struct.Struct("@" + "".join(self._codes))
        self._values = ctypes.create_string_buffer(self._format.size)
        start, offsets = ctypes.addressof(self._values), ArgumentLayout.natural(program).offsets
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + x for x in offsets))
        self.address = ctypes.addressof(self._pointers)

    def write(self, values: Sequence[int | float]) -> None:
        try:
            self._format.pack_into(self._values, 0, *values)
        except OverflowError:  # a float beyond float32's range, which ctypes rounds to an infinity
            pairs = zip(self._codes, values)
            self.write([ctypes.c_float(x).value if code == "f" else x for code, x in pairs])


class Function(HCQProgram):
    def __init__(self, program: Program, handle: Any) -> None:
        super().__init__(program, ArgumentLayout((), 0))
        self.handle, self.parameters = handle, Parameters(program)
        self.grid = (*program.grid, 1, 1, 1)[:3]
        self.block = (math.prod(program.workgroup), 1, 1)


class EventSignal(Signal):
    """An event for each value that has been signalled and not yet seen."""

    def __init__(self, context: Context) -> None:
        self._context, self._value = context, 0
        self.pending: deque[tuple[int, Any]] = deque()
        self._spare: list[Any] = []
        self.clock: Any = None
        """The event of a signal that is used as a timestamp."""

    def record(self, value: int, stream: Any) -> None:
        cuda, untimed = self._context.library, int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        event = self._spare.pop() if self._spare else cuda.cuEventCreate(untimed)
        cuda.cuEventRecord(event, stream)
        self.pending.append((value, event))

    def read(self) -> int:
        if self.pending:
            with self._context as cuda:
                while self.pending and cuda.has_passed(self.pending[0][1]):
                    self._value, event = self.pending[0]
                    self.pending.popleft()
                    self._spare.append(event)
        return self._value


class StreamQueue(CommandQueue):
    """Each command becomes a call, and `submit` makes them."""

    def __init__(self, context: Context, stream: Any) -> None:
        self._context, self._cuda, self._stream = context, context.library, stream
        self._calls: list[tuple[Any, ...]] = []

    def exec(self, loaded: Function, arguments: Arguments) -> None:
        self._calls.append((self._launch, loaded, arguments.values))

    def _launch(self, loaded: Function, values: Sequence[int | float]) -> None:
        loaded.parameters.write(values)
        shape = *loaded.grid, *loaded.block, loaded.program.shared_bytes
        self._cuda.cuLaunchKernel(loaded.handle, *shape, self._stream, loaded.parameters.address, 0)

    def launch_graph(self, executable: Any) -> None:
        self._calls.append((self._cuda.cuGraphLaunch, executable, self._stream))

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        # Addresses are unified, so libcuda knows which are the host's and which a peer's.
        self._calls.append((self._cuda.cuMemcpyAsync, destination, source, nbytes, self._stream))

    def barrier(self) -> None:
        """A stream runs one command after another."""

    def wait(self, signal: Any, value: int) -> None:
        if events := [event for reached, event in signal.pending if reached >= value]:
            self._calls.append((self._cuda.cuStreamWaitEvent, self._stream, events[0], 0))

    def signal(self, signal: Any, value: int) -> None:
        self._calls.append((signal.record, value, self._stream))

    def timestamp(self, stamp: Any) -> None:
        if stamp.clock is None:
            with self._context as cuda:
                stamp.clock = cuda.cuEventCreate(0)
        self._calls.append((self._cuda.cuEventRecord, stamp.clock, self._stream))

    def submit(self) -> None:
        with self._context:
            for function, *arguments in self._calls:
                function(*arguments)
