"""Memory for what kernels spill: a slot for each wave that can be running."""

from __future__ import annotations

from typing import Any

from tinycore.backend import DeviceError, HCQDevice
from tinygrad_amd.driver.abi import registers
from tinygrad_amd.driver.topology import Node


def granule_bytes(generation: int) -> int:
    """The unit of COMPUTE_TMPRING_SIZE's WAVESIZE."""
    return 1024 if generation == 9 else 256


class Scratch:
    """Its memory lasts while a program or a queue refers to it."""

    def __init__(self, device: HCQDevice, node: Node, lane_bytes: int) -> None:
        self._generation, granule = node.chip.generation, granule_bytes(node.chip.generation)
        register = registers.REGISTERS[self._generation]["COMPUTE_TMPRING_SIZE"]
        most = ((1 << register.fields["WAVESIZE"][1]) - 1) * granule // 64
        if lane_bytes > most:
            raise DeviceError(
                f"a kernel needs {lane_bytes:,} bytes of private memory for each work item, and "
                f"{node.arch} allows {most:,}"
            )
        self.lane_bytes = min(max(1 << (lane_bytes - 1).bit_length(), 256), most)
        engines, wave_bytes = node.shader_engines, 64 * self.lane_bytes
        waves = node.compute_units * node.properties["max_slots_scratch_cu"] // engines
        # Fewer slots only hold waves back, as long as the largest workgroup fits an engine.
        waves = max(min(waves, node.memory_bytes // 8 // wave_bytes // engines), 32)
        self.memory = device.allocate_for(self, waves * engines * wave_bytes, host=False)
        self._die_bytes = waves * engines * wave_bytes // node.dies
        # CDNA counts the waves of a die, RDNA those of a shader engine.
        waves *= engines // node.dies if self._generation == 9 else 1
        self.ring_size = register.pack(WAVES=waves, WAVESIZE=wave_bytes // granule)

    def _descriptor(self) -> list[int]:
        high, low = divmod(self.memory.address, 1 << 32)
        select = {f"DST_SEL_{axis}": registers.SQ_SEL_X + i for i, axis in enumerate("XYZW")}
        if self._generation == 9:
            second = registers.BUFFER_WORD1_CDNA.pack(BASE_ADDRESS_HI=high, SWIZZLE_ENABLE=1)
            fourth = registers.BUFFER_WORD3_CDNA.pack(
                **select,
                NUM_FORMAT=registers.BUF_NUM_FORMAT_UINT,
                DATA_FORMAT=registers.BUF_DATA_FORMAT_32,
                ELEMENT_SIZE=1,  # 4 bytes
                INDEX_STRIDE=3,  # 64 lanes
                ADD_TID_ENABLE=1,
            )
        else:
            second = registers.BUFFER_WORD1.pack(BASE_ADDRESS_HI=high, SWIZZLE_ENABLE=1)
            fourth = registers.BUFFER_WORD3.pack(
                **select, FORMAT=registers.BUF_FORMAT_32_UINT, ADD_TID_ENABLE=1, OOB_SELECT=2
            )
        return [low, second, min(self._die_bytes, 0xFFFFFFFF), fourth]

    def describe_in(self, queue: Any) -> None:
        """Tell the firmware of an AQL queue, through its `amd_queue_t`."""
        queue.compute_tmpring_size = self.ring_size
        queue.scratch_resource_descriptor[:] = self._descriptor()
        queue.scratch_backing_memory_location = self.memory.address
        queue.scratch_backing_memory_byte_size = self._die_bytes
        queue.scratch_wave64_lane_byte_size = self.lane_bytes
