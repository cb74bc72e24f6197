"""The DSP as a Device. Each launch, and each replay of a whole list, is one call that waits."""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tinycore.backend import (
    Command,
    Compiler,
    Copy,
    Device,
    DeviceError,
    Program,
    Region,
    Replay,
    Slot,
)
from tinygrad_qcom.dsp.compiler.scalars import ENTRY, scratch_room
from tinygrad_qcom.dsp.driver import runner
from tinygrad_qcom.dsp.driver.fastrpc import words
from tinygrad_qcom.dsp.driver.heap import Block, Heap
from tinygrad_qcom.dsp.driver.process import Process

_SCALARS = {"int32": "i4x", "int64": "q", "float32": "f4x", "float64": "d"}
_COPY = struct.Struct("<II3Q")


@dataclass(eq=False)
class Loaded:
    name: str
    address: int
    layout: struct.Struct
    """Of its command."""


def _address(region: Region) -> int:
    return int(region.handle.address + region.offset)


class DSPDevice(Device):
    def __init__(self, compiler: Compiler, process: Process) -> None:
        self.compiler, self._process = compiler, process
        process.start()
        self._runner = process.open_library(runner.URI, {runner.FILE_NAME: runner.runner_library()})
        self._heap, self._lock, self._owner = Heap(process), threading.Lock(), os.getpid()
        # Finalizers may run in the middle of any method, so they only leave things here.
        self._freed: deque[Block] = deque()
        self._unloaded: deque[int] = deque()
        self._names = itertools.count()
        self._scratch_bytes, self._scratch = 0, self._heap.allocate(0)

    @contextlib.contextmanager
    def _working(self, what: str) -> Iterator[None]:
        if os.getpid() != self._owner:
            raise DeviceError("a forked child cannot use its parent's DSP; start it with `spawn`")
        with self._lock:
            try:
                while self._freed:
                    self._heap.free(self._freed.popleft())
                while self._unloaded:
                    library = words(self._unloaded.popleft())
                    self._process.invoke(self._runner, runner.UNLOAD.method, [library])
                yield
            except OSError as error:
                raise DeviceError(f"the DSP failed to {what}: {error.strerror}") from error

    def allocate(self, nbytes: int) -> Block:
        with self._working("allocate"):
            return self._heap.allocate(nbytes)

    def free(self, handle: Block, nbytes: int) -> None:
        self._freed.append(handle)

    def copy_in(self, destination: Region, source: memoryview) -> None:
        if source.nbytes:
            with self._working("copy"):
                destination.handle.view(destination.offset, source.nbytes)[:] = source.cast("B")

    def copy_out(self, destination: memoryview, source: Region) -> None:
        if destination.nbytes:
            with self._working("copy"):
                destination.cast("B")[:] = source.handle.view(source.offset, destination.nbytes)

    def copy(self, destination: Region, source: Region, nbytes: int) -> None:
        self.copy_in(destination, source.handle.view(source.offset, nbytes))

    def load(self, program: Program) -> Loaded:
        with self._working(f"load {program.name}"):
            if (needed := scratch_room(program.scratch_bytes)) > self._scratch_bytes:
                old, self._scratch = self._scratch, self._heap.allocate(needed)
                self._scratch_bytes = needed
                self._heap.free(old)
            inputs = [b"kernel%d.so\0" % next(self._names), program.binary, f"{ENTRY}\0".encode()]
            (answer,) = self._process.invoke(self._runner, runner.LOAD.method, inputs, [8])
        library, address = struct.unpack("<II", answer)
        if not address:
            raise DeviceError(f"the DSP's loader refused {program.name}, or has no memory for it")
        scalars = "".join(_SCALARS[dtype.name] for dtype in program.scalar_types)
        loaded = Loaded(
            program.name, address, struct.Struct(f"<II{program.buffer_count}Q{scalars}Q")
        )
        weakref.finalize(loaded, self._unloaded.append, library)
        return loaded

    def _command(
        self, loaded: Loaded, buffers: Sequence[Region], scalars: Sequence[int | float]
    ) -> bytes:
        layout, scratch = loaded.layout, self._scratch.address
        return layout.pack(loaded.address, layout.size, *map(_address, buffers), *scalars, scratch)

    def launch(
        self, loaded: Loaded, buffers: Sequence[Region], scalars: Sequence[int | float]
    ) -> None:
        with self._working(f"run {loaded.name}"):
            command = self._command(loaded, buffers, scalars)
            self._process.invoke(self._runner, runner.RUN.method, [command])

    def record(self, commands: Sequence[Command], fixed: Mapping[int, Region]) -> Replay:
        def replay(buffers: Sequence[Region], scalars: Sequence[int | float]) -> None:
            def region(slot: Slot) -> Region:
                handle, offset = (
                    fixed[slot.number] if slot.number in fixed else buffers[slot.number]
                )
                return Region(handle, offset + slot.offset)

            def encoded(command: Command) -> bytes:
                if isinstance(command, Copy):
                    ends = (_address(region(x)) for x in (command.destination, command.source))
                    return _COPY.pack(0, _COPY.size, *ends, command.nbytes)
                values = [scalars[number] for number in command.scalars]
                return self._command(command.loaded, [*map(region, command.buffers)], values)

            with self._working(f"replay {len(commands)} commands"):
                whole = b"".join(map(encoded, commands))
                self._process.invoke(self._runner, runner.RUN.method, [whole])

        return replay
