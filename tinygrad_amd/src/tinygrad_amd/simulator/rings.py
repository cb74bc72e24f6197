"""The hardware's end of a ring: it takes packets up to the doorbell, and moves the read pointer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tinygrad_amd.driver.abi import hsa
from tinygrad_amd.driver.abi.kfd import QueueType
from tinygrad_amd.driver.rings import UNITS
from tinygrad_amd.simulator import pm4
from tinygrad_amd.simulator.aql import PacketProcessor
from tinygrad_amd.simulator.gpu import GPU, Steps, require
from tinygrad_amd.simulator.sdma import CopyEngine

_NEVER_RUNG = (1 << 64) - 1


class RingReader:
    def __init__(
        self, gpu: GPU, settings: Any, doorbell: memoryview, interrupt: Callable[[int], None]
    ) -> None:
        """`settings` are the arguments of CREATE_QUEUE."""
        self._gpu, self._settings, self._doorbell = gpu, settings, doorbell
        self._kind = QueueType(settings.queue_type)
        self._ring = gpu.memory.view(settings.ring_base_address, settings.ring_size)
        self._read = 0
        self._packet_bytes: Callable[[int], int]
        self._run: Callable[[bytes], Steps]
        if self._kind is QueueType.SDMA:
            engine = CopyEngine(gpu, interrupt)
            self._packet_bytes, self._run = engine.packet_bytes, engine.run
        elif self._kind is QueueType.COMPUTE:
            require(gpu.generation > 9, "PM4 queues are simulated only for RDNA")
            self._packet_bytes, self._run = pm4.packet_bytes, pm4.CommandProcessor(gpu).run
        else:
            base, size = settings.ring_base_address, settings.ring_size
            firmware = PacketProcessor(gpu, base, size, settings.read_pointer_address)
            self._packet_bytes = lambda header: hsa.PACKET_BYTES
            self._run = lambda data: firmware.run(data, base + self._read % size)
        doorbell[0] = _NEVER_RUNG
        self._steps = self._consume()

    def _rung(self) -> int:
        """The bytes that have ever been handed over."""
        if (rung := self._doorbell[0]) == _NEVER_RUNG:
            return 0
        rung += self._kind is QueueType.COMPUTE_AQL
        pointer = self._gpu.load(self._settings.write_pointer_address, 8)
        require(rung <= pointer, "a doorbell is ahead of its write pointer")
        return rung * UNITS[self._kind]

    def _take(self, nbytes: int) -> bytes:
        start = self._read % self._ring.size
        data = self._ring[start : start + nbytes].tobytes()
        whole = len(data) == nbytes
        require(whole or self._kind is QueueType.COMPUTE, "a packet straddles the ring's end")
        return data if whole else data + self._ring[: nbytes - len(data)].tobytes()

    def _consume(self) -> Steps:
        while True:
            end = self._rung()
            require(0 <= end - self._read < self._ring.size, "a ring has been overrun")
            if end == self._read:
                yield
            while self._read < end:
                nbytes = self._packet_bytes(int.from_bytes(self._take(4), "little"))
                require(self._read + nbytes <= end, "a doorbell rang in the middle of a packet")
                yield from self._run(self._take(nbytes))
                if self._kind is QueueType.COMPUTE_AQL:
                    self._ring[self._read % self._ring.size] = hsa.PacketType.INVALID
                self._read += nbytes
                wraps = self._kind is QueueType.COMPUTE
                pointer = (self._read % self._ring.size if wraps else self._read) // UNITS[
                    self._kind
                ]
                self._gpu.store(self._settings.read_pointer_address, pointer, 8)

    @property
    def is_idle(self) -> bool:
        return self._read == self._rung()

    def advance(self) -> bool:
        """Run until there is nothing to do but wait. Returns whether a packet was finished."""
        before = self._read
        next(self._steps)
        return self._read != before
