"""What the two kinds of compute queue share: a list of packets, and kernels that are traced."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from tinycore.backend import Arguments, CommandQueue, Signal
from tinygrad_amd.driver import commands
from tinygrad_amd.driver.program import AMDProgram
from tinygrad_amd.driver.rings import Ring
from tinygrad_amd.driver.topology import Node

if TYPE_CHECKING:
    from tinygrad_amd.sqtt.tracer import Tracer


class ComputeQueue(CommandQueue):
    """The first barrier of a submission drops every cache, since anyone may have written since
    the last one. Later barriers only stand between kernels, which share the L2.
    """

    def __init__(self, ring: Ring, node: Node, tracer: Tracer | None) -> None:
        self._ring, self._tracer = ring, tracer
        self._chip, self._dies = node.chip, node.dies
        self._packets: list[bytes] = []
        self._has_invalidated = False
        self._traced: list[AMDProgram] = []

    @abstractmethod
    def _pm4(self, packets: bytes) -> None: ...

    @abstractmethod
    def _dispatch(self, loaded: AMDProgram, arguments: int) -> None: ...

    @abstractmethod
    def _release(self, signal: Signal, value: int) -> None: ...

    def _indirect(self, packets: bytes) -> bytes:
        """Put PM4 in memory, and return the packet that jumps to it."""
        memory = self.reserve(len(packets), 256)
        memory.view[:] = packets
        return commands.jump(memory.address, len(packets))

    def exec(self, loaded: AMDProgram, arguments: Arguments) -> None:
        loaded.clear_hidden_arguments(arguments.block.view)
        if self._tracer is not None:
            if not self._traced:
                self._pm4(self._tracer.start())
            self._pm4(self._tracer.announce(loaded, len(self._traced)))
            self._traced.append(loaded)
        self._dispatch(loaded, arguments.block.address)

    def signal(self, signal: Signal, value: int) -> None:
        if self._tracer is not None and self._traced:
            self._pm4(self._tracer.stop(self._traced))
        self._release(signal, value)

    def call(self, bound: ComputeQueue) -> None:
        self._packets += bound._packets

    def submit(self) -> None:
        self._ring.submit(self._packets)
