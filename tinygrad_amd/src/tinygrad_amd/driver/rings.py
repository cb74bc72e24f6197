"""A hardware queue: a ring of packets, its two pointers and its doorbell."""

from __future__ import annotations

import time
from collections.abc import Iterable

from tinycore.backend import DeviceError, options
from tinygrad_amd.driver.abi import hsa, kfd
from tinygrad_amd.driver.abi.kfd import PAGE_BYTES, QueueType
from tinygrad_amd.driver.process import DEVICE, HOST, SYSTEM, Process
from tinygrad_amd.driver.topology import Node

UNITS = {QueueType.COMPUTE: 4, QueueType.SDMA: 1, QueueType.COMPUTE_AQL: hsa.PACKET_BYTES}
"""The bytes that one step of the pointers stands for."""
_NORMAL_PRIORITY = 7


class Ring:
    nbytes = 1 << 20

    def __init__(self, process: Process, node: Node, kind: QueueType) -> None:
        """The kernel wants each part in an allocation of its own, and of exactly its size."""
        self._process, self._kind, self._unit = process, kind, UNITS[kind]
        self.memory = process.allocate(node, self.nbytes, HOST)
        pointers = process.allocate(node, PAGE_BYTES, HOST)
        # Only AQL needs the whole of this struct, but every kind can keep its pointers there.
        self.state = hsa.Queue.from_buffer(pointers.view)
        self._settings = {
            "gpu_id": node.gpu_id,
            "queue_type": kind,
            "queue_percentage": 100,
            "queue_priority": _NORMAL_PRIORITY,
            "ring_base_address": self.memory.address,
            "ring_size": self.nbytes,
            "write_pointer_address": pointers.address + hsa.Queue.write_dispatch_id.offset,
            "read_pointer_address": pointers.address + hsa.Queue.read_dispatch_id.offset,
        }
        if kind is not QueueType.SDMA:
            stack, share, whole = node.save_area()
            self._settings |= {
                "eop_buffer_address": process.allocate(node, PAGE_BYTES, DEVICE).address,
                "eop_buffer_size": PAGE_BYTES,
                "ctx_save_restore_address": process.allocate(node, whole, SYSTEM).address,
                "ctx_save_restore_size": share,
                "ctl_stack_size": stack,
            }
        self._id: int | None = None

    def start(self) -> None:
        """Hand the empty ring to the hardware, which reads `state` now. It must be idle."""
        if self._id is not None:
            self._process.call(kfd.DESTROY_QUEUE, queue_id=self._id)
        self._id, self._written = None, 0
        self.state.write_dispatch_id = self.state.read_dispatch_id = 0
        if self._kind is QueueType.COMPUTE_AQL:
            empty = bytes(hsa.BarrierPacket(header=hsa.PacketType.INVALID))
            self.memory.view[:] = empty * (self.nbytes // len(empty))
        made = self._process.call(kfd.CREATE_QUEUE, **self._settings)
        self._id, self._doorbell = made.queue_id, self._process.doorbell(made.doorbell_offset)

    @property
    def unread_bytes(self) -> int:
        # PM4's read pointer wraps with the ring, and the others do not.
        return (self._written - self.state.read_dispatch_id * self._unit) % self.nbytes

    def __str__(self) -> str:
        at = self.memory.address + (self._written - self.unread_bytes) % self.nbytes
        return f"the {self._kind.name} ring is at {at:#x}, with {self.unread_bytes} bytes unread"

    def submit(self, packets: Iterable[bytes]) -> None:
        """Each of `packets` is one or a few whole packets."""
        batch = bytearray()
        for packet in packets:
            if len(batch) + len(packet) > self.nbytes // 4:
                self._write(batch)
                batch = bytearray()
            batch += packet
        self._write(batch)

    def _write(self, data: bytearray) -> None:
        start = self._written % self.nbytes
        room = self.nbytes - start
        if self._kind is QueueType.SDMA and len(data) > room:
            data = bytearray(room) + data  # its packets may not straddle the end
        self._wait_for_room(len(data))
        ring, first = self.memory.view, min(len(data), room)
        ring[start : start + first] = data[:first]
        ring[: len(data) - first] = data[first:]
        self._written += len(data)
        self.state.write_dispatch_id = position = self._written // self._unit
        # AQL rings with the last packet's index, the others with the write pointer.
        self._doorbell[0] = position - (self._kind is QueueType.COMPUTE_AQL)

    def _wait_for_room(self, nbytes: int) -> None:
        seen, since = -1, 0.0
        while (unread := self.unread_bytes) + nbytes >= self.nbytes:
            if unread != seen:
                seen, since = unread, time.monotonic()
            elif 0 < (limit := options().QUEUE_TIMEOUT) < time.monotonic() - since:
                raise DeviceError(f"nothing has moved for {limit} s (QUEUE_TIMEOUT): {self}")
            self._process.wait([], 1)
