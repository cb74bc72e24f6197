"""The device `CUDA+NV`: memory, modules and one stream of libcuda."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver

from tinycore.backend import Allocation, Command, Compiler, HCQDevice, Program, Region, Replay
from tinygrad_nv.compiler import Code
from tinygrad_nv.driver import advice
from tinygrad_nv.driver.cuda.graph import GraphReplay
from tinygrad_nv.driver.cuda.library import Context, Library
from tinygrad_nv.driver.cuda.queue import EventSignal, Function, StreamQueue

_SHARED_WITHOUT_ASKING = 48 << 10


class CUDADevice(HCQDevice):
    # Other copies are in one order with the kernels, so a stream of theirs would only add waits.
    copy_engine = "compute"
    background_engine = "background"
    signal_interval = 16

    def __init__(self, name: str, compiler: Compiler, library: Library, index: int) -> None:
        self.context = Context(library, index)
        with self.context as cuda:
            # A blocking stream would wait for whatever other libraries put on the default one.
            flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self.stream, self._second_stream = (cuda.cuStreamCreate(flags) for _ in range(2))
        gpu, version = library.devices()[index], library.version_name
        self.description = (
            f"{gpu.name}, {gpu.multiprocessors} SMs, {compiler.target.arch}, {version}"
        )
        self._peers: dict[CUDADevice, bool] = {}
        self._doomed: deque[tuple[int, Callable[[Any], None], Any]] = deque()
        # cuMemFree waits for the whole GPU, so much is kept.
        super().__init__(name, compiler, gpu.memory_bytes // 2)

    def allocate_memory(self, nbytes: int, host: bool) -> Allocation:
        if nbytes >> 63:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes")
        with self.context as cuda:
            if not host:
                return Allocation(int(cuda.cuMemAlloc(nbytes)), nbytes)
            address = int(cuda.cuMemHostAlloc(nbytes, driver.CU_MEMHOSTALLOC_PORTABLE))
        view = memoryview((ctypes.c_uint8 * nbytes).from_address(address)).cast("B")
        return Allocation(address, nbytes, view)

    def release_memory(self, allocation: Allocation) -> None:
        with self.context as cuda:
            (cuda.cuMemFree if allocation.host is None else cuda.cuMemFreeHost)(allocation.address)

    def new_queue(self, engine: str) -> StreamQueue:
        return StreamQueue(
            self.context, self.stream if engine == "compute" else self._second_stream
        )

    def new_signal(self) -> EventSignal:
        return EventSignal(self.context)

    def seconds_between(self, start: Any, end: Any) -> float:
        with self.context as cuda:
            return cuda.milliseconds_between(start.clock, end.clock) / 1e3

    def describe_hang(self) -> str:
        return advice.HANG

    def sleep(self, seconds: float) -> None:
        time.sleep(min(seconds, 1e-3))

    def map_peer(self, peer: CUDADevice, allocation: Allocation) -> bool:
        if peer not in self._peers:
            self._peers[peer] = self._reach(peer.context)
        return self._peers[peer]

    def _reach(self, other: Context) -> bool:
        if other.library is not self.context.library:
            return False
        if int(other.handle) == int(self.context.handle):  # one GPU, opened with two renderers
            return True
        with self.context as cuda:
            if not cuda.cuDeviceCanAccessPeer(self.context.device, other.device):
                return False
            (status,) = cuda.bindings.cuCtxEnablePeerAccess(other.handle, 0)
        return status.name in ("CUDA_SUCCESS", "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED")

    def load(self, program: Program) -> Function:
        self.timeline.check_process()
        self.destroy_dropped()
        code = Code.unpack(program.binary)
        with self.context as cuda:
            module = cuda.load_module(code.cubin or code.ptx.encode() + b"\0")
            loaded = Function(program, cuda.cuModuleGetFunction(module, code.entry.encode()))
            self.destroy_after(loaded, cuda.cuModuleUnload, module)
            if program.shared_bytes > _SHARED_WITHOUT_ASKING:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                cuda.cuFuncSetAttribute(loaded.handle, limit, program.shared_bytes)
        return loaded

    def destroy_after(self, owner: object, destroy: Callable[[Any], None], handle: Any) -> None:
        """Destroy `handle` once `owner` is dropped and the work queued by then is done.

        The finalizer only takes a note: it may run in a forked child, or inside another call.
        """

        def note() -> None:
            self._doomed.append((self.timeline.last, destroy, handle))

        weakref.finalize(owner, note).atexit = False

    def destroy_dropped(self) -> None:
        with self.timeline.lock:
            while self._doomed and self.timeline.reached(self._doomed[0][0]):
                _, destroy, handle = self._doomed.popleft()
                with self.context:
                    destroy(handle)

    def record(self, commands: Sequence[Command], fixed: Mapping[int, Region]) -> Replay:
        plain = super().record(commands, fixed)
        # One kernel starts sooner on its own.
        return GraphReplay(self, commands, fixed, plain) if len(commands) > 1 else plain
