"""A copy queue, on one of the GPU's SDMA engines."""

from __future__ import annotations

from tinycore.backend import CommandQueue, Signal
from tinygrad_amd.driver.abi import sdma
from tinygrad_amd.driver.rings import Ring

_WRITE_BACK = sdma.GCR(GL2_WB=1, GLK_WB=1)
_INVALIDATE = sdma.GCR(GL2_WB=1, GLK_WB=1, GL2_INV=1, GL1_INV=1, GLV_INV=1, GLK_INV=1)


class SDMAQueue(CommandQueue):
    def __init__(self, ring: Ring, generation: int) -> None:
        self._ring, self._is_rdna = ring, generation > 9
        self._packets: list[bytes] = []

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        for at in range(0, nbytes, sdma.MOST_BYTES):
            count = min(nbytes - at, sdma.MOST_BYTES) - 1
            self._packets.append(
                sdma.COPY_LINEAR(COUNT=count, SRC_ADDR=source + at, DST_ADDR=destination + at)
            )

    def barrier(self) -> None:
        if self._is_rdna:
            self._packets.append(_INVALIDATE)

    def wait(self, signal: Signal, value: int) -> None:
        self._packets.append(
            sdma.POLL_REGMEM(
                FUNC=sdma.GREATER_OR_EQUAL,
                MEM_POLL=1,
                ADDR=signal.address,
                VALUE=value,
                MASK=0xFFFFFFFF,
                INTERVAL=4,
                RETRY_COUNT=sdma.FOR_EVER,
            )
        )

    def _store(self, address: int, value: int) -> None:
        kind = sdma.MTYPE_UNCACHED if self._is_rdna else 0
        self._packets.append(sdma.FENCE(MTYPE=kind, ADDR=address, DATA=value))

    def signal(self, signal: Signal, value: int) -> None:
        if self._is_rdna:
            self._packets.append(_WRITE_BACK)
        self._store(signal.address, value)

    def timestamp(self, stamp: Signal) -> None:
        self._packets.append(sdma.TIMESTAMP_GET_GLOBAL(WRITE_ADDR=stamp.address))

    def interrupt(self, event: int, mailbox: int) -> None:
        """Wake a host that waits for `event`."""
        self._store(mailbox, event)
        self._packets.append(sdma.TRAP(INT_CONTEXT=event))

    def submit(self) -> None:
        self._ring.submit(self._packets)
