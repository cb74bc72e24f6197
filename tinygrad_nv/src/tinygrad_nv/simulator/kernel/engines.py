"""A channel at work: it reads the ring and its pushbuffers, and carries out each method."""

from __future__ import annotations

import struct
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from tinygrad_nv.driver.kernel import numbers as nv
from tinygrad_nv.driver.kernel.generations import GENERATIONS
from tinygrad_nv.driver.kernel.methods import Compute, CopyEngine, Host
from tinygrad_nv.simulator.chips import Chip
from tinygrad_nv.simulator.kernel.launches import ComputeState, Launch, Sources, check
from tinygrad_nv.simulator.ptx import (
    AddressFault,
    AddressSpace,
    Hang,
    MisalignedAddress,
    SimulatorError,
)

_FIRST_ENGINE_METHOD, _COPY_SUBCHANNEL = 0x100, 4
_HOST_STATE = {Host.SEM_ADDR_LO, Host.SEM_ADDR_HI, Host.SEM_PAYLOAD_LO, Host.SEM_PAYLOAD_HI}
_COPY_STATE = {v for k, v in vars(CopyEngine).items() if k.startswith(("OFFSET_", "LINE_"))}
_COMPUTE_STATE = {v for k, v in vars(Compute).items() if k.startswith("SET_")}
_COMPUTE_STATE |= {Compute.SEND_PCAS_A, Compute.INVALIDATE_SKED_CACHES}


class Engines:
    """Launches that no wait separates run last to first."""

    def __init__(
        self, chip: Chip, space: AddressSpace, sources: Sources, ring: int, entries: int
    ) -> None:
        self._chip, self._space, self._sources = chip, space, sources
        self._generation = GENERATIONS[chip.generation]
        self._ring, self._entries, self._get = ring, entries, 0
        self.classes: set[int] = set()
        """Of the objects that were allocated on the channel."""
        self.failure: SimulatorError | None = None
        self._bound: dict[int, int] = {}
        self._values: dict[tuple[str, int], int] = {}
        self._methods: deque[tuple[int, int, int]] = deque()
        self._running: list[Callable[[], object]] = []
        self._state = ComputeState()

    def run(self, put: int, notifier: Any) -> None:
        """Go on up to the entry `put`, or until a semaphore holds the channel."""
        try:
            check(put < self._entries, f"GPPut is {put}, beyond the ring")
            while self.failure is None and (self._methods or self._get != put):
                if not self._methods:
                    self._fetch()
                elif self._execute(*self._methods[0]):
                    self._methods.popleft()
                else:
                    return
        except Hang as error:
            self.failure = error
        except SimulatorError as error:
            unmapped = isinstance(error, AddressFault) and not isinstance(error, MisalignedAddress)
            self.failure, notifier.status = error, 0xFFFF
            notifier.info32 = (
                nv.ROBUST_CHANNEL_FIFO_ERROR_MMU_ERR_FLT
                if unmapped
                else nv.ROBUST_CHANNEL_GR_EXCEPTION
            )

    def _fetch(self) -> None:
        low, high = struct.unpack("<II", self._space.view(self._ring + 8 * self._get, 8).tobytes())
        known = Host.GP_ENTRY1_GET_HI.mask | Host.GP_ENTRY1_LENGTH.mask
        count = Host.GP_ENTRY1_LENGTH.of(high)
        check(count and not low & 3 and not high & ~known, f"the ring entry {high:#x}, {low:#x}")
        address = Host.GP_ENTRY1_GET_HI.of(high) << 32 | low
        words, position = self._space.view(address, 4 * count).view("<u4").tolist(), 0
        while position < count:
            header, position = words[position], position + 1
            increments = Host.DMA_SEC_OP.of(header) == Host.DMA_SEC_OP_INC_METHOD
            size, first = Host.DMA_METHOD_COUNT.of(header), Host.DMA_METHOD_ADDRESS.of(header)
            check(increments and position + size <= count, f"the method header {header:#x}")
            subchannel = Host.DMA_METHOD_SUBCHANNEL.of(header)
            for step in range(size):
                self._methods.append((subchannel, 4 * (first + step), words[position + step]))
            position += size
        self._get = (self._get + 1) % self._entries

    def _idle(self) -> None:
        while self._running:
            self._running[-1]()
            self._running.pop()

    def _read(self, engine: str, upper: int, lower: int | None = None) -> int:
        names = [(engine, x) for x in (upper, lower) if x is not None]
        check(all(x in self._values for x in names), f"the {engine} method {upper:#x} is not set")
        return sum(self._values[x] << 32 * i for i, x in enumerate(reversed(names)))

    def _execute(self, subchannel: int, method: int, value: int) -> bool:
        """Whether it is done."""
        copies = subchannel == _COPY_SUBCHANNEL
        if method == Host.SET_OBJECT:
            fitting = self._generation.copy if copies else self._generation.compute
            usable = value == fitting and value in self.classes and subchannel <= _COPY_SUBCHANNEL
            check(usable, f"the class {value:#x} cannot be on subchannel {subchannel}")
            self._bound[subchannel] = value
        elif method == Host.SEM_EXECUTE:
            return self._semaphore(value)
        elif method < _FIRST_ENGINE_METHOD:
            check(method in _HOST_STATE, f"the host method {method:#x} is unknown")
            self._values["host", method] = value
        else:
            check(subchannel in self._bound, f"subchannel {subchannel} has no object")
            (self._copy if copies else self._compute)(method, value)
        return True

    def _semaphore(self, value: int) -> bool:
        flags = Host.SEM_EXECUTE_RELEASE_WFI.mask | Host.SEM_EXECUTE_RELEASE_TIMESTAMP.mask
        flags |= Host.SEM_EXECUTE_ACQUIRE_SWITCH_TSG.mask | Host.SEM_EXECUTE_OPERATION.mask
        check(value & ~flags == Host.SEM_EXECUTE_PAYLOAD_SIZE.mask, f"SEM_EXECUTE {value:#x}")
        address = self._read("host", Host.SEM_ADDR_HI, Host.SEM_ADDR_LO)
        payload = self._read("host", Host.SEM_PAYLOAD_HI, Host.SEM_PAYLOAD_LO)
        nbytes = 16 if Host.SEM_EXECUTE_RELEASE_TIMESTAMP.of(value) else 8
        check(address % nbytes == 0 and address < 1 << 40, f"a semaphore at {address:#x}")
        words = self._space.view(address, nbytes).view("<u8")
        operation = Host.SEM_EXECUTE_OPERATION.of(value)
        if operation == Host.SEM_EXECUTE_OPERATION_ACQ_STRICT_GEQ:
            return int(words[0]) >= payload
        check(operation == Host.SEM_EXECUTE_OPERATION_RELEASE, f"SEM_EXECUTE {value:#x}")
        if Host.SEM_EXECUTE_RELEASE_WFI.of(value):
            self._idle()
        words[:] = (payload, time.perf_counter_ns())[: len(words)]
        return True

    def _copy(self, method: int, value: int) -> None:
        self._idle()  # a change of engine waits for the other
        if method in _COPY_STATE:
            self._values["copy", method] = value
            return
        check(method == CopyEngine.LAUNCH_DMA, f"the copy method {method:#x} is unknown")
        plain = CopyEngine.LAUNCH_DMA_DATA_TRANSFER_TYPE_NON_PIPELINED
        plain |= CopyEngine.LAUNCH_DMA_FLUSH_ENABLE.mask
        plain |= CopyEngine.LAUNCH_DMA_SRC_MEMORY_LAYOUT.mask
        plain |= CopyEngine.LAUNCH_DMA_DST_MEMORY_LAYOUT.mask
        check(value == plain, f"LAUNCH_DMA {value:#x} is not one line, in order and flushed")
        source = self._read("copy", CopyEngine.OFFSET_IN_UPPER, CopyEngine.OFFSET_IN_LOWER)
        target = self._read("copy", CopyEngine.OFFSET_OUT_UPPER, CopyEngine.OFFSET_OUT_LOWER)
        nbytes = self._read("copy", CopyEngine.LINE_LENGTH_IN)
        check(0 < nbytes <= abs(source - target), "a copy that is empty, or overlaps itself")
        self._space.view(target, nbytes)[:] = self._space.view(source, nbytes)

    def _compute(self, method: int, value: int) -> None:
        if self._generation.compute == nv.TURING_COMPUTE_A:
            both = Compute.SEND_SIGNALING_PCAS_B_INVALIDATE, Compute.SEND_SIGNALING_PCAS_B_SCHEDULE
            start = Compute.SEND_SIGNALING_PCAS_B, sum(x.mask for x in both)
        else:
            action = Compute.SEND_SIGNALING_PCAS2_B_PCAS_ACTION_INVALIDATE_COPY_SCHEDULE
            start = Compute.SEND_SIGNALING_PCAS2_B, action
        if method in _COMPUTE_STATE:
            self._values["compute", method] = value
        elif method == Compute.WAIT_FOR_IDLE:
            self._idle()
        elif method == Compute.INVALIDATE_SHADER_CACHES:
            self._idle()
            if Compute.INVALIDATE_SHADER_CACHES_INSTRUCTION.of(value):
                self._state.code.clear()
        else:
            check((method, value) == start, f"the compute method {method:#x} is unknown")
            self._launch()

    def _launch(self) -> None:
        def pair(upper: int) -> int:
            is_set = ("compute", upper) in self._values
            return self._read("compute", upper, upper + 4) if is_set else 0

        state = self._state
        state.shared_window = pair(Compute.SET_SHADER_SHARED_MEMORY_WINDOW_A)
        state.local_window = pair(Compute.SET_SHADER_LOCAL_MEMORY_WINDOW_A)
        state.local_memory = pair(Compute.SET_SHADER_LOCAL_MEMORY_A)
        state.local_bytes_per_cluster = pair(Compute.SET_SHADER_LOCAL_MEMORY_NON_THROTTLED_A)
        launch = Launch(self._chip, self._space, self._read("compute", Compute.SEND_PCAS_A) << 8)
        self._running.append(launch.prepare(state, self._sources))
