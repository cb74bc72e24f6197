"""The queue's commands as methods in a pushbuffer."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence

from tinycore.backend import Arguments, CommandQueue, Signal
from tinygrad_nv.driver.kernel import numbers as nv
from tinygrad_nv.driver.kernel.client import LOCAL_WINDOW, SHARED_WINDOW
from tinygrad_nv.driver.kernel.generations import Generation
from tinygrad_nv.driver.kernel.methods import (
    COMPUTE_SUBCHANNEL,
    COPY_SUBCHANNEL,
    Compute,
    CopyEngine,
    Host,
)
from tinygrad_nv.driver.kernel.program import KernelProgram

Segment = tuple[int, int]
"""A pushbuffer's address and count of words."""
_LONGEST_LINE = 1 << 31
_INCREMENTING = Host.DMA_SEC_OP(Host.DMA_SEC_OP_INC_METHOD)
_WIDE = Host.SEM_EXECUTE_PAYLOAD_SIZE(Host.SEM_EXECUTE_PAYLOAD_SIZE_64BIT)
_ACQUIRE = Host.SEM_EXECUTE_OPERATION(Host.SEM_EXECUTE_OPERATION_ACQ_STRICT_GEQ) | _WIDE
_RELEASE = Host.SEM_EXECUTE_OPERATION(Host.SEM_EXECUTE_OPERATION_RELEASE) | _WIDE
_RELEASE |= Host.SEM_EXECUTE_RELEASE_WFI(1)
_COPY = (
    CopyEngine.LAUNCH_DMA_DATA_TRANSFER_TYPE(CopyEngine.LAUNCH_DMA_DATA_TRANSFER_TYPE_NON_PIPELINED)
    | CopyEngine.LAUNCH_DMA_FLUSH_ENABLE(1)
    | CopyEngine.LAUNCH_DMA_SRC_MEMORY_LAYOUT(CopyEngine.LAUNCH_DMA_SRC_MEMORY_LAYOUT_PITCH)
    | CopyEngine.LAUNCH_DMA_DST_MEMORY_LAYOUT(CopyEngine.LAUNCH_DMA_DST_MEMORY_LAYOUT_PITCH)
)


def _halves(value: int) -> tuple[int, int]:
    return divmod(value, 1 << 32)


def nanoseconds(stamp: Signal) -> int:
    """A semaphore's time lies in the 8 bytes after its value."""
    assert stamp.memory is not None
    return stamp.memory.view[stamp.address - stamp.memory.address :].cast("Q")[1]


class PushQueue(CommandQueue):
    def __init__(self, generation: Generation, push: Callable[[Sequence[Segment]], None]) -> None:
        self._generation, self._push = generation, push
        self._words = array("I")
        self.segments: list[Segment] = []
        self._launched = self._must_idle = False

    def _method(self, subchannel: int, method: int, *values: int) -> None:
        """`values` go to `method` and those that follow it."""
        header = Host.DMA_METHOD_COUNT(len(values)) | Host.DMA_METHOD_SUBCHANNEL(subchannel)
        self._words.extend((_INCREMENTING | header | method >> 2, *values))

    def _compute(self, method: int, *values: int) -> None:
        self._method(COMPUTE_SUBCHANNEL, method, *values)

    def set_up(self) -> None:
        """What a new channel needs first."""
        self._compute(Host.SET_OBJECT, self._generation.compute)
        self._compute(Compute.SET_SHADER_SHARED_MEMORY_WINDOW_A, *_halves(SHARED_WINDOW))
        self._compute(Compute.SET_SHADER_LOCAL_MEMORY_WINDOW_A, *_halves(LOCAL_WINDOW))
        self._method(COPY_SUBCHANNEL, Host.SET_OBJECT, self._generation.copy)

    def set_local_memory(self, address: int, bytes_per_cluster: int) -> None:
        self._compute(Compute.SET_SHADER_LOCAL_MEMORY_A, *_halves(address))
        sizes = *_halves(bytes_per_cluster), 0xFF  # for every multiprocessor
        self._compute(Compute.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A, *sizes)

    def forget_code(self) -> None:
        """New code may lie where old code did."""
        caches = Compute.INVALIDATE_SHADER_CACHES_INSTRUCTION(1)
        caches |= Compute.INVALIDATE_SHADER_CACHES_DATA(1)
        caches |= Compute.INVALIDATE_SHADER_CACHES_CONSTANT(1)
        self._compute(Compute.INVALIDATE_SHADER_CACHES, caches)

    def exec(self, loaded: KernelProgram, arguments: Arguments) -> None:
        loaded.fill(arguments.block)
        if not self._launched:  # the memory of QMDs is reused
            self._compute(Compute.INVALIDATE_SKED_CACHES, 0)
        elif self._must_idle:
            self._compute(Compute.WAIT_FOR_IDLE, 0)
        self._launched, self._must_idle = True, False
        self._compute(Compute.SEND_PCAS_A, arguments.block.address >> 8)
        if self._generation.compute == nv.TURING_COMPUTE_A:
            action = Compute.SEND_SIGNALING_PCAS_B_INVALIDATE(1)
            action |= Compute.SEND_SIGNALING_PCAS_B_SCHEDULE(1)
            self._compute(Compute.SEND_SIGNALING_PCAS_B, action)
        else:
            action = Compute.SEND_SIGNALING_PCAS2_B_PCAS_ACTION_INVALIDATE_COPY_SCHEDULE
            self._compute(Compute.SEND_SIGNALING_PCAS2_B, action)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        for start in range(0, nbytes, _LONGEST_LINE):
            addresses = *_halves(source + start), *_halves(destination + start)
            self._method(COPY_SUBCHANNEL, CopyEngine.OFFSET_IN_UPPER, *addresses)
            length = min(nbytes - start, _LONGEST_LINE)
            self._method(COPY_SUBCHANNEL, CopyEngine.LINE_LENGTH_IN, length)
            self._method(COPY_SUBCHANNEL, CopyEngine.LAUNCH_DMA, _COPY)

    def barrier(self) -> None:
        # Only two launches in one queue need it. Each submission ends in a signal, copies are not
        # pipelined, and the channel waits and flushes whenever it changes engines (dev_ram.ref).
        self._must_idle = True

    def _semaphore(self, signal: Signal, value: int, operation: int) -> None:
        high, low = _halves(signal.address)
        self._method(0, Host.SEM_ADDR_LO, low, high, value, 0, operation)

    def wait(self, signal: Signal, value: int) -> None:
        self._semaphore(signal, value, _ACQUIRE | Host.SEM_EXECUTE_ACQUIRE_SWITCH_TSG(1))

    def signal(self, signal: Signal, value: int) -> None:
        self._semaphore(signal, value, _RELEASE)

    def timestamp(self, stamp: Signal) -> None:
        self._semaphore(stamp, 0, _RELEASE | Host.SEM_EXECUTE_RELEASE_TIMESTAMP(1))

    def _end_segment(self) -> None:
        if self._words:
            memory = self.reserve(4 * len(self._words), 4)
            memory.view[:] = self._words.tobytes()
            self.segments.append((memory.address, len(self._words)))
            self._words = array("I")

    def bind(self) -> bool:
        self._end_segment()
        return True

    def call(self, bound: PushQueue) -> None:
        self._end_segment()
        self.segments += bound.segments

    def submit(self) -> None:
        self._end_segment()
        self._push(self.segments)
