"""libcuda's streams, events, modules and launches. Work runs as late as it may: when polled for."""

from __future__ import annotations

import ctypes
import functools
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import driver

from tinygrad_nv.simulator import ptx
from tinygrad_nv.simulator.chips import Chip
from tinygrad_nv.simulator.libcuda.contexts import Context, Contexts, Refusal, exported, require

Work = Callable[[], None]
_NEWEST_PTX = {12000: (8, 0), 12040: (8, 4), 12080: (8, 7), 13000: (9, 0)}
"""From the release history in the PTX manual."""


@dataclass(eq=False)
class Stream:
    context: Context
    queued: deque[Work] = field(default_factory=deque)
    hung: bool = False


@dataclass(eq=False)
class Record:
    """One recording of an event."""

    stream: Stream
    seconds: float | None = None
    polled: bool = False

    def finish(self) -> None:
        self.seconds = time.perf_counter()

    def run_up_to(self) -> bool:
        stream = self.stream
        while self.seconds is None and not stream.hung and stream.context.fault is None:
            try:
                stream.queued[0]()  # it stays queued if the user interrupts it
                stream.queued.popleft()
            except ptx.Hang:
                stream.hung = True
            except ptx.MisalignedAddress as error:
                stream.context.fault = Refusal("MISALIGNED_ADDRESS", str(error))
            except ptx.AddressFault as error:
                stream.context.fault = Refusal("ILLEGAL_ADDRESS", str(error))
            except ptx.SimulatorError as error:
                stream.context.fault = Refusal("LAUNCH_FAILED", str(error))
            except Refusal as refusal:  # its memory or its module was freed while it was queued
                stream.context.fault = Refusal("ILLEGAL_ADDRESS", refusal.reason)
        return self.seconds is not None

    def wait(self) -> None:
        if not self.run_up_to():
            raise ptx.Hang("it waits for an event that never comes")


@dataclass(eq=False)
class Event:
    context: Context
    timed: bool
    record: Record | None = None


@dataclass(eq=False)
class Function:
    context: Context
    module: Any
    kernel: ptx.Kernel
    shared_limit: int


class Streams(Contexts):
    def __init__(self, chip: Chip, version: int = 13000) -> None:
        super().__init__(chip, version)
        self.sources: dict[bytes, str] = {}
        """The PTX of each cubin that may be loaded, which is what runs in its place."""

    def own(self, kind: type, handle: Any) -> Any:
        thing = self.find(kind, handle)
        require(thing.context is self.current, "INVALID_HANDLE", "it is of another context")
        return thing

    @exported(1)
    def cuStreamCreate(self, flags: int) -> Any:
        require(flags in (0, 1), "INVALID_VALUE", "unknown flags")
        return self.new(driver.CUstream, Stream(self.current))

    @exported(1)
    def cuEventCreate(self, flags: int) -> Any:
        untimed = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        require(flags in (0, untimed), "INVALID_VALUE", "flags not simulated")
        return self.new(driver.CUevent, Event(self.current, flags != untimed))

    @exported()
    def cuEventRecord(self, handle: Any, stream: Any) -> None:
        record = Record(self.own(driver.CUstream, stream))
        self.own(driver.CUevent, handle).record = record
        record.stream.queued.append(record.finish)

    @exported()
    def cuEventQuery(self, handle: Any) -> None:
        event = self.own(driver.CUevent, handle)
        if (record := event.record) is not None and record.seconds is None:
            again, record.polled = record.polled, True
            passed = again and record.run_up_to()
            require(self.current and passed, "NOT_READY", "device not ready")

    @exported(1)
    def cuEventElapsedTime(self, first: Any, second: Any) -> float:
        start, end = events = [self.own(driver.CUevent, x) for x in (first, second)]
        require(all(x.timed and x.record for x in events), "INVALID_HANDLE", "it holds no time")
        require(all(x.record.seconds for x in events), "NOT_READY", "device not ready")
        return (end.record.seconds - start.record.seconds) * 1e3

    @exported()
    def cuStreamWaitEvent(self, stream: Any, event: Any, flags: int) -> None:
        record = self.find(driver.CUevent, event).record
        require(record and flags == 0, "INVALID_VALUE", "a wait for nothing")
        self.own(driver.CUstream, stream).queued.append(record.wait)

    def copying(self, context: Context, destination: int, source: int, nbytes: int) -> Work:
        def copy() -> None:
            self.reach(context, destination, nbytes)[:] = self.reach(context, source, nbytes)

        self.reach(context, destination, nbytes), self.reach(context, source, nbytes)
        require(abs(destination - source) >= nbytes, "INVALID_VALUE", "the two ranges overlap")
        return copy

    @exported()
    def cuMemcpyAsync(self, destination: Any, source: Any, nbytes: int, stream: Any) -> None:
        copy = self.copying(self.current, int(destination), int(source), nbytes)
        self.own(driver.CUstream, stream).queued.append(copy)

    @exported(1)
    def cuModuleLoadDataEx(
        self, image: bytes, count: int, options: list[Any], values: list[Any]
    ) -> Any:
        require(self.current and count == len(options) == len(values), "INVALID_VALUE", "options")
        compiled = image.startswith(b"\x7fELF")
        if compiled:
            require(image in self.sources, "INVALID_IMAGE", "the PTX of this cubin is not known")
        else:
            require(image.endswith(b"\0"), "INVALID_PTX", "the text has no end")
        try:
            module = ptx.Module(self.sources[image] if compiled else image[:-1].decode())
        except ptx.SimulatorError as error:
            given = {option.name: value for option, value in zip(options, values)}
            if room := given.get("CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES"):
                text = str(error).encode()[: room - 1] + b"\0"
                memoryview(given["CU_JIT_ERROR_LOG_BUFFER"])[: len(text)] = text
            raise Refusal("INVALID_PTX", "a PTX JIT compilation failed") from None
        newest = max(x for version, x in _NEWEST_PTX.items() if version <= self.version)
        readable = compiled or module.version <= newest
        require(readable, "UNSUPPORTED_PTX_VERSION", f"this driver reads PTX up to {newest}")
        runs = int(module.target[3:].rstrip("af")) <= self.chip.capability
        require(runs, "NO_BINARY_FOR_GPU", f"the code is for {module.target}")
        return self.new(driver.CUmodule, module)

    @exported(1)
    def cuModuleGetFunction(self, module: Any, name: bytes) -> Any:
        kernel = self.find(driver.CUmodule, module).kernels.get(name.decode())
        require(kernel, "NOT_FOUND", "named symbol not found")
        limit = (48 << 10) - kernel.static_shared_bytes
        return self.new(driver.CUfunction, Function(self.current, module, kernel, limit))

    @exported()
    def cuModuleUnload(self, module: Any) -> None:
        require(self.current, "INVALID_CONTEXT", "")
        self.destroy(driver.CUmodule, module)

    @exported()
    def cuFuncSetAttribute(self, handle: Any, attribute: Any, value: int) -> None:
        known = attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        require(known, "INVALID_VALUE", f"{attribute.name} is not simulated")
        function = self.own(driver.CUfunction, handle)
        fits = value + function.kernel.static_shared_bytes <= self.chip.shared_kib << 10
        require(fits, "INVALID_VALUE", f"{value} bytes of shared memory are too many")
        function.shared_limit = value

    def launching(self, handle: Any, sizes: list[int], shared_bytes: int, pointers: int) -> Work:
        """The arguments are copied now, from the array of pointers to them."""
        function = self.own(driver.CUfunction, handle)
        kernel, grid, block = function.kernel, tuple(sizes[:3]), tuple(sizes[3:])
        within = min(sizes) > 0 and math.prod(block) <= 1024 and max(grid[1:]) < 1 << 16
        require(within, "INVALID_VALUE", f"a grid of {grid} blocks of {block} threads")
        allowed = shared_bytes <= function.shared_limit
        require(allowed, "INVALID_VALUE", "more shared memory than the function has asked for")
        parameters = bytearray(kernel.parameter_bytes)
        addresses = (ctypes.c_uint64 * len(kernel.parameters)).from_address(pointers)
        for (offset, size), address in zip(kernel.parameters, addresses):
            parameters[offset : offset + size] = ctypes.string_at(address, size)
        arguments = function.context.space, grid, block, bytes(parameters), shared_bytes
        return functools.partial(self._launch, function, (*arguments, self.chip.max_steps))

    def _launch(self, function: Function, arguments: Any) -> None:
        self.find(driver.CUmodule, function.module)
        function.kernel.launch(*arguments)

    @exported()
    def cuLaunchKernel(self, function: Any, *rest: Any) -> None:
        *sizes, shared_bytes, stream, pointers, extra = rest
        require(len(sizes) == 6 and not extra, "INVALID_VALUE", "`extra` is not simulated")
        launch = self.launching(function, sizes, shared_bytes, pointers)
        self.own(driver.CUstream, stream).queued.append(launch)
