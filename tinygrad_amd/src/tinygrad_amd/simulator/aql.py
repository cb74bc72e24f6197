"""The firmware of an AQL queue."""

from __future__ import annotations

import ctypes

from tinygrad_amd.compiler.code_object import KernelDescriptor
from tinygrad_amd.driver.abi import hsa
from tinygrad_amd.driver.abi.hsa import FenceScope, PacketType
from tinygrad_amd.driver.commands import words_of
from tinygrad_amd.simulator.gpu import GPU, NEAR_CACHES, Steps, require
from tinygrad_amd.simulator.isa import Dispatch, SimulatorError
from tinygrad_amd.simulator.pm4 import CommandProcessor


class PacketProcessor:
    """It reads the queue's `amd_queue_t` once, so later changes to it have no effect."""

    def __init__(self, gpu: GPU, ring: int, ring_bytes: int, read_pointer: int) -> None:
        self._gpu = gpu
        self._dies = [CommandProcessor(gpu, die, is_aql=True) for die in range(gpu.dies)]
        self._address = read_pointer - gpu.load(read_pointer + 8)
        self._queue = queue = hsa.Queue.from_buffer_copy(
            gpu.memory.read(self._address, ctypes.sizeof(hsa.Queue))
        )
        described = queue.hsa_queue.base_address, queue.hsa_queue.size * hsa.PACKET_BYTES
        require(described == (ring, ring_bytes), "amd_queue_t does not describe its ring")
        require(queue.queue_properties == hsa.QUEUE_PROPERTIES_IS_PTR64, "wrong queue_properties")
        require(queue.group_segment_aperture_base_hi and queue.max_cu_id, "amd_queue_t is empty")

    def run(self, data: bytes, address: int) -> Steps:
        gpu, bits = self._gpu, int.from_bytes(data[:2], "little")
        require(not bits & ~hsa.HEADER.known, f"{bits:#x} is not the header of an AQL packet")
        header = hsa.HEADER.unpack(bits)
        gpu.is_running &= not header["BARRIER"]
        if header["SCACQUIRE_FENCE_SCOPE"] and not gpu.is_running:
            gpu.stale -= NEAR_CACHES
        if header["TYPE"] == PacketType.KERNEL_DISPATCH:
            self._dispatch(data, address)
        elif header["TYPE"] == PacketType.BARRIER_AND:
            require(not any(data[2:56]), "a barrier packet's dependencies are not simulated")
        elif header["TYPE"] == PacketType.VENDOR_SPECIFIC:
            packet = hsa.IndirectPacket.from_buffer_copy(data)
            form = packet.ven_hdr, packet.dw_cnt_remain, any(packet.reserved)
            require(form == (1, 10, False), "a vendor's AQL packet is unknown")
            for die in self._dies:
                yield from die.call(bytes(packet.ib_jump_cmd))
        else:
            raise SimulatorError(f"the AQL packet type {header['TYPE']} is unknown")
        if header["SCRELEASE_FENCE_SCOPE"] == FenceScope.SYSTEM and not gpu.is_running:
            gpu.is_dirty = False
        if signal := int.from_bytes(data[56:], "little"):
            is_signal = signal % 64 == 0 and gpu.load(signal, 8) == hsa.SIGNAL_KIND_USER
            require(is_signal and not gpu.load(signal + 16, 8), f"no HSA signal is at {signal:#x}")
            gpu.store(signal + 8, gpu.load(signal + 8, 8) - 1, 8)
        if header["TYPE"] == PacketType.KERNEL_DISPATCH and gpu.dies > 1:
            require(header["SCRELEASE_FENCE_SCOPE"], "the other dies would not see these writes")

    def _dispatch(self, data: bytes, address: int) -> None:
        gpu, queue, packet = self._gpu, self._queue, hsa.DispatchPacket.from_buffer_copy(data)
        require(packet.setup == 3 and not packet.reserved0 | packet.reserved2, "a wrong setup")
        aligned = packet.kernel_object % 64 == 0 and packet.kernarg_address % 16 == 0
        require(aligned, "a kernel's descriptor or arguments are not aligned")
        descriptor = KernelDescriptor.parse(gpu.memory.read(packet.kernel_object, 64))
        gpu.memory.view(packet.kernarg_address, descriptor.kernarg_bytes)
        if packet.private_segment_size:
            base = queue.scratch_backing_memory_location
            have = gpu.scratch_bytes(base, queue.compute_tmpring_size, descriptor.wave)
            have = min(have, queue.scratch_wave64_lane_byte_size * 64 // descriptor.wave)
            require(have >= packet.private_segment_size, "the queue's scratch is too small")
            low, high = queue.scratch_resource_descriptor[:2]
            require((high & 0xFFFF) << 32 | low == base, "the scratch descriptor is elsewhere")
        given = {
            "PRIVATE_SEGMENT_BUFFER": queue.scratch_resource_descriptor,
            "DISPATCH_PTR": words_of(address),
            "QUEUE_PTR": words_of(self._address),
            "KERNARG_SEGMENT_PTR": words_of(packet.kernarg_address),
        }
        user_data = []
        for name, wanted in hsa.CODE_PROPERTIES.unpack(descriptor.properties).items():
            if wanted:
                name = name.removeprefix("ENABLE_SGPR_")
                require(name in given, f"the user SGPRs {name} are not simulated")
                user_data += list(given[name])
        sizes = [getattr(packet, f"workgroup_size_{axis}") for axis in "xyz"]
        items = [getattr(packet, f"grid_size_{axis}") for axis in "xyz"]
        whole = all(size and count and count % size == 0 for size, count in zip(sizes, items))
        require(whole, "a grid is not a whole number of workgroups")
        x, y, z = (count // size for size, count in zip(sizes, items))
        gpu.run(
            Dispatch(
                entry=packet.kernel_object + descriptor.entry_distance,
                grid=(x, y, z),
                workgroup=(sizes[0], sizes[1], sizes[2]),
                wave=descriptor.wave,
                rsrc1=descriptor.rsrc1,
                rsrc2=descriptor.rsrc2,
                rsrc3=descriptor.rsrc3,
                user_data=tuple(user_data),
                lds_bytes=packet.group_segment_size,
                scratch_bytes=packet.private_segment_size,
            )
        )
