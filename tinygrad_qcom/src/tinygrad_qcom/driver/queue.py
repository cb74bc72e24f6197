"""The commands of a queue, as packets in an indirect buffer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tinycore.backend import Allocation, Arguments, CommandQueue, Signal
from tinygrad_qcom.driver.abi.pm4 import LONGEST_BUFFER, Opcode, event, halves, packet
from tinygrad_qcom.driver.abi.registers import REGISTERS, pack
from tinygrad_qcom.driver.program import AdrenoProgram

if TYPE_CHECKING:
    from tinygrad_qcom.driver.device import AdrenoDevice

_IDLE = packet(Opcode.WAIT_FOR_IDLE)
_INVALIDATE = event("CACHE_INVALIDATE")
_CLOCK = pack("CP_REG_TO_MEM_0", REG=REGISTERS["CP_ALWAYS_ON_COUNTER"].offset, CNT=2, **{"64B": 1})


def _flush_then_write(address: int, value: int) -> bytes:
    return event("CACHE_FLUSH_TS", *halves(address), value)


class AdrenoQueue(CommandQueue):
    def __init__(self, device: AdrenoDevice) -> None:
        self._device = device
        self._packets: list[bytes] = []
        self._computes = False
        self._calls = b""

    def exec(self, loaded: AdrenoProgram, arguments: Arguments) -> None:
        self._packets.append(loaded.launch_packets(*arguments))
        self._computes = True

    def barrier(self) -> None:
        """Events wait for earlier kernels by themselves, but later ones do not wait for them."""
        self._packets += [_flush_then_write(self._device.unread.address, 0), _INVALIDATE, _IDLE]

    def wait(self, signal: Signal, value: int) -> None:
        self._packets.append(packet(Opcode.WAIT_MEM_GTE, 0, *halves(signal.address), value))

    def signal(self, signal: Signal, value: int) -> None:
        written = packet(Opcode.WAIT_MEM_WRITES)
        self._packets += [_IDLE, written, _flush_then_write(signal.address, value)]

    def mark(self, signal: Signal, value: int) -> None:
        self._packets.append(packet(Opcode.MEM_WRITE, *halves(signal.address), value))

    def timestamp(self, stamp: Signal) -> None:
        self._packets += [_IDLE, packet(Opcode.REG_TO_MEM, _CLOCK, *halves(stamp.address))]

    def _placed(self, commands: bytes) -> Allocation:
        memory = self.reserve(len(commands), 32)
        memory.view[:] = commands
        return memory

    def bind(self) -> bool:
        """A buffer has a limited length, so a long list becomes several."""
        pieces = [bytearray()]
        for commands in self._packets:
            if len(pieces[-1]) + len(commands) > 4 * LONGEST_BUFFER:
                pieces.append(bytearray())
            pieces[-1] += commands
        placed = [self._placed(bytes(piece)) for piece in pieces]
        self._calls = b"".join(
            packet(Opcode.INDIRECT_BUFFER, *halves(x.address), x.nbytes // 4) for x in placed
        )
        return True

    def call(self, bound: AdrenoQueue) -> None:
        self._packets.append(bound._calls)
        self._computes = True

    def submit(self) -> None:
        state = self._device.common_state if self._computes else b""
        if len(state) + sum(map(len, self._packets)) > 4 * LONGEST_BUFFER:
            self.bind()
            self._packets = [self._calls]
        self._device.context.submit(self._placed(b"".join([state, *self._packets])))
