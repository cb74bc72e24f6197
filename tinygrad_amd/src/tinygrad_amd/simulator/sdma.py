"""A copy engine."""

from __future__ import annotations

from collections.abc import Callable

from tinygrad_amd.driver.abi import sdma
from tinygrad_amd.driver.abi.layouts import Packet
from tinygrad_amd.simulator.gpu import ALL_CACHES, GPU, Steps, decode, require
from tinygrad_amd.simulator.isa import SimulatorError

_NOP = Packet("NOP", 0, 1)
_PACKETS = (
    _NOP,
    sdma.COPY_LINEAR,
    sdma.FENCE,
    sdma.TRAP,
    sdma.POLL_REGMEM,
    sdma.TIMESTAMP_GET_GLOBAL,
)


class CopyEngine:
    def __init__(self, gpu: GPU, interrupt: Callable[[int], None]) -> None:
        self._gpu, self._interrupt = gpu, interrupt
        self._uses_l2 = gpu.generation > 9
        self._packets = {x.header: x for x in _PACKETS + (sdma.GCR,) * self._uses_l2}
        self._is_stale, self._is_dirty = self._uses_l2, False

    def _packet(self, header: int) -> Packet:
        if (packet := self._packets.get(header & 0xFFFF)) is None:
            raise SimulatorError(f"the SDMA packet {header:#x} is unknown")
        return packet

    def packet_bytes(self, header: int) -> int:
        return self._packet(header).nbytes

    def run(self, data: bytes) -> Steps:
        gpu, packet = self._gpu, self._packet(data[0] | data[1] << 8)
        fields = decode(packet, data)
        if packet is sdma.COPY_LINEAR:
            require(not gpu.is_dirty, "a copy began before a kernel's writes were released")
            require(not self._is_stale, "a copy began with an L2 that may be stale")
            source = gpu.memory.view(fields["SRC_ADDR"], fields["COUNT"] + 1)
            gpu.memory.view(fields["DST_ADDR"], source.size, write=True)[:] = source
            gpu.stale |= ALL_CACHES
            self._is_dirty = self._uses_l2
        elif packet is sdma.GCR:
            self._is_dirty &= not fields["GL2_WB"]
            self._is_stale &= not fields["GL2_INV"]
        elif packet is sdma.FENCE:
            require(not self._is_dirty, "a fence came before a copy was written back")
            require(fields["MTYPE"] == sdma.MTYPE_UNCACHED * self._uses_l2, "a fence's wrong MTYPE")
            gpu.store(fields["ADDR"], fields["DATA"])
            self._is_stale = self._uses_l2
        elif packet is sdma.POLL_REGMEM:
            form = fields["FUNC"], fields["MEM_POLL"], fields["RETRY_COUNT"]
            require(form == (sdma.GREATER_OR_EQUAL, 1, sdma.FOR_EVER), "an unknown kind of poll")
            while gpu.load(fields["ADDR"]) & fields["MASK"] < fields["VALUE"]:
                yield
            self._is_stale = self._uses_l2
        elif packet is sdma.TIMESTAMP_GET_GLOBAL:
            gpu.store_clock(fields["WRITE_ADDR"])
        elif packet is sdma.TRAP:
            self._interrupt(fields["INT_CONTEXT"])
