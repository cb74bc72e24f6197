"""AQL packets, and the queue and signal that the firmware reads, from HSA's headers."""

from __future__ import annotations

from enum import IntEnum

from tinygrad_amd.driver.abi.layouts import Fields, c_struct

PACKET_BYTES = 64
QUEUE_PROPERTIES_IS_PTR64 = 2
SIGNAL_KIND_USER = 1


class PacketType(IntEnum):
    VENDOR_SPECIFIC = 0
    INVALID = 1
    KERNEL_DISPATCH = 2
    BARRIER_AND = 3


class FenceScope(IntEnum):
    NONE = 0
    AGENT = 1
    SYSTEM = 2


HEADER = Fields(
    "HSA_PACKET_HEADER",
    TYPE=(0, 8),
    BARRIER=(8, 1),
    SCACQUIRE_FENCE_SCOPE=(9, 2),
    SCRELEASE_FENCE_SCOPE=(11, 2),
)
CODE_PROPERTIES = Fields(
    "AMD_KERNEL_CODE_PROPERTIES",
    ENABLE_SGPR_PRIVATE_SEGMENT_BUFFER=(0, 1),
    ENABLE_SGPR_DISPATCH_PTR=(1, 1),
    ENABLE_SGPR_QUEUE_PTR=(2, 1),
    ENABLE_SGPR_KERNARG_SEGMENT_PTR=(3, 1),
    ENABLE_SGPR_DISPATCH_ID=(4, 1),
    ENABLE_SGPR_FLAT_SCRATCH_INIT=(5, 1),
    ENABLE_SGPR_PRIVATE_SEGMENT_SIZE=(6, 1),
)
"""The user SGPRs that a kernel asks for, in the order in which it gets them."""

DispatchPacket = c_struct(
    "hsa_kernel_dispatch_packet_t",
    "u16 header setup workgroup_size_x workgroup_size_y workgroup_size_z reserved0;"
    "u32 grid_size_x grid_size_y grid_size_z private_segment_size group_segment_size;"
    "u64 kernel_object kernarg_address reserved2 completion_signal",
)
BarrierPacket = c_struct(
    "hsa_barrier_and_packet_t",
    "u16 header reserved0; u32 reserved1; u64 dep_signal[5] reserved2 completion_signal",
)
# Runs PM4 from an AQL queue. No header has it: ROCr declares it in AqlQueue::ExecutePM4.
IndirectPacket = c_struct(
    "amd_aql_pm4_ib",
    "u16 header ven_hdr; u32 ib_jump_cmd[4] dw_cnt_remain reserved[8]; u64 completion_signal",
)
FORMAT_PM4_IB, INDIRECT_WORDS_LEFT = 1, 10

HsaQueue = c_struct(
    "hsa_queue_t",
    "u32 type features; u64 base_address doorbell_signal; u32 size reserved1; u64 id",
)
Queue = c_struct(
    "amd_queue_t",
    "queue hsa_queue; u32 _reserved[4]; u64 write_dispatch_id;"
    "u32 group_segment_aperture_base_hi private_segment_aperture_base_hi max_cu_id max_wave_id;"
    "u32 _legacy[12]; u64 read_dispatch_id;"
    "u32 read_dispatch_id_field_base_byte_offset compute_tmpring_size;"
    "u32 scratch_resource_descriptor[4];"
    "u64 scratch_backing_memory_location scratch_backing_memory_byte_size;"
    "u32 scratch_wave64_lane_byte_size queue_properties _rest[18]",
    queue=HsaQueue,
)
Signal = c_struct("amd_signal_t", "i64 kind value; u64 event_mailbox_ptr _rest[5]")
