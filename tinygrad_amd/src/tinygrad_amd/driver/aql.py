"""A compute queue in AQL, where the firmware launches kernels and spreads them over the dies.

All but launches is PM4, in indirect buffers. Every packet waits for the one before it.
"""

from __future__ import annotations

import ctypes
from typing import Any

from tinycore.backend import Signal
from tinygrad_amd.driver import commands
from tinygrad_amd.driver.abi import hsa, pm4
from tinygrad_amd.driver.abi.hsa import FenceScope, PacketType
from tinygrad_amd.driver.abi.pm4 import Choice
from tinygrad_amd.driver.compute import ComputeQueue
from tinygrad_amd.driver.program import AMDProgram
from tinygrad_amd.driver.topology import Node


def _header(kind: PacketType, scope: FenceScope) -> int:
    return hsa.HEADER.pack(
        TYPE=kind, BARRIER=1, SCACQUIRE_FENCE_SCOPE=scope, SCRELEASE_FENCE_SCOPE=scope
    )


_LAUNCH = _header(PacketType.KERNEL_DISPATCH, FenceScope.AGENT)
_INDIRECT = _header(PacketType.VENDOR_SPECIFIC, FenceScope.NONE)
_SYSTEM_FENCE = bytes(hsa.BarrierPacket(_header(PacketType.BARRIER_AND, FenceScope.SYSTEM)))
_COMPLETION = hsa.DispatchPacket.completion_signal.offset


def describe_queue(state: Any, node: Node, ring: int, nbytes: int, apertures: Any) -> None:
    """Fill in the `amd_queue_t` that the firmware finds by way of the read pointer."""
    state.hsa_queue = hsa.HsaQueue(features=1, base_address=ring, size=nbytes // hsa.PACKET_BYTES)
    state.read_dispatch_id_field_base_byte_offset = hsa.Queue.read_dispatch_id.offset
    state.queue_properties = hsa.QUEUE_PROPERTIES_IS_PTR64
    state.group_segment_aperture_base_hi = apertures.lds_base >> 32
    state.private_segment_aperture_base_hi = apertures.scratch_base >> 32
    state.max_cu_id = node.compute_units - 1
    state.max_wave_id = node.properties["max_waves_per_simd"] * node.properties["simd_per_cu"] - 1


class Countdown(Signal):
    """A progress mark as an HSA signal, which the firmware counts down as kernels finish."""

    def __init__(self, place: Signal) -> None:
        assert place.memory is not None
        self.memory, self.address = place.memory, place.address
        self._signal = hsa.Signal.from_buffer(self.memory.view, self.address - self.memory.address)
        self._signal.kind, self._signal.value = hsa.SIGNAL_KIND_USER, 0

    def read(self) -> int:
        return -self._signal.value & 0xFFFFFFFF


class AQLQueue(ComputeQueue):
    _waiting = b""
    """PM4 that is not yet in a packet."""
    _last_launch = 0

    def _pm4(self, packets: bytes) -> None:
        self._waiting += packets

    def _once(self, packets: bytes) -> None:
        self._pm4(commands.on_die(0, self._dies, packets))

    def _close_pm4(self) -> None:
        if self._waiting:
            jump = (ctypes.c_uint32 * 4).from_buffer_copy(self._indirect(self._waiting))
            packet = hsa.IndirectPacket(_INDIRECT, hsa.FORMAT_PM4_IB, jump, hsa.INDIRECT_WORDS_LEFT)
            self._packets.append(bytes(packet))
            self._waiting = b""

    def _dispatch(self, loaded: AMDProgram, arguments: int) -> None:
        self._close_pm4()
        self._last_launch = len(self._packets)
        self._packets.append(bytes(loaded.dispatch_packet(_LAUNCH, arguments)))

    def barrier(self) -> None:
        if not self._has_invalidated:  # after that, the launches' own fences are enough
            self._pm4(commands.invalidate(self._chip.generation, True))
            self._has_invalidated = True

    def wait(self, signal: Signal, value: int) -> None:
        self._pm4(commands.wait_for(signal.address, value))

    def _release(self, signal: Signal, value: int) -> None:
        self._close_pm4()
        self._packets.append(_SYSTEM_FENCE)
        self._once(commands.store(signal.address, value))

    def timestamp(self, stamp: Signal) -> None:
        self._once(
            pm4.COPY_DATA(
                SRC_SEL=Choice.GPU_CLOCK_COUNT,
                DST_SEL=Choice.TC_L2,
                COUNT_SEL=1,
                WR_CONFIRM=1,
                DST_ADDR=stamp.address,
            )
        )

    def mark(self, signal: Signal, value: int) -> None:
        if value > 1:  # an indirect buffer between each two kernels would be slow
            launch = self._packets[self._last_launch][:_COMPLETION]
            self._packets[self._last_launch] = launch + signal.address.to_bytes(8, "little")
        else:
            self._once(commands.store(signal.address + hsa.Signal.value.offset, -value % (1 << 32)))

    def bind(self) -> bool:
        """AQL has no call, so a replay copies the packets into the ring."""
        self._close_pm4()
        step = self._ring.nbytes // 4 // hsa.PACKET_BYTES
        starts = range(0, len(self._packets), step)
        self._packets = [b"".join(self._packets[start : start + step]) for start in starts]
        return self._tracer is None

    def call(self, bound: ComputeQueue) -> None:
        self._close_pm4()
        super().call(bound)

    def submit(self) -> None:
        self._close_pm4()
        super().submit()
