"""The ioctls of /dev/kfd that are in use, from `linux/kfd_ioctl.h`."""

from __future__ import annotations

import ctypes
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple

from tinygrad_amd.driver.abi.layouts import c_struct

PAGE_BYTES = 4096
SIGNAL_EVENT_LIMIT = 4096
DOORBELL_PAGE_BYTES = 8192
WAIT_RESULT_COMPLETE, WAIT_RESULT_TIMEOUT = 0, 1
CACHE_POLICY_COHERENT, CACHE_POLICY_NONCOHERENT = 0, 1
RUNTIME_ENABLE_MODE_ENABLE_MASK = 1
HW_EXCEPTION_GPU_HANG, HW_EXCEPTION_ECC = 0, 1


class MemoryFlags(IntFlag):
    VRAM = 1 << 0
    GTT = 1 << 1
    UNCACHED = 1 << 25
    COHERENT = 1 << 26
    NO_SUBSTITUTE = 1 << 28
    PUBLIC = 1 << 29
    EXECUTABLE = 1 << 30
    WRITABLE = 1 << 31


class QueueType(IntEnum):
    COMPUTE = 0
    SDMA = 1
    COMPUTE_AQL = 2


class EventType(IntEnum):
    SIGNAL = 0
    HW_EXCEPTION = 3
    MEMORY = 8


class Ioctl(NamedTuple):
    name: str
    request: int
    arguments: Any


IOCTLS: dict[int, Ioctl] = {}
_WRITE, _READ, _BOTH = 1, 2, 3


def _ioctl(name: str, number: int, direction: int, fields: str) -> Ioctl:
    arguments = c_struct(f"kfd_ioctl_{name.lower()}_args", fields)
    request = direction << 30 | ctypes.sizeof(arguments) << 16 | ord("K") << 8 | number
    return IOCTLS.setdefault(request, Ioctl(name, request, arguments))


_MAPPING = "u64 handle device_ids_array_ptr; u32 n_devices n_success"

GET_VERSION = _ioctl("GET_VERSION", 0x01, _READ, "u32 major_version minor_version")
# Linux 6.12 added members at the end. The kernel takes them as zero for this shorter form.
CREATE_QUEUE = _ioctl(
    "CREATE_QUEUE",
    0x02,
    _BOTH,
    "u64 ring_base_address write_pointer_address read_pointer_address doorbell_offset;"
    "u32 ring_size gpu_id queue_type queue_percentage queue_priority queue_id;"
    "u64 eop_buffer_address eop_buffer_size ctx_save_restore_address;"
    "u32 ctx_save_restore_size ctl_stack_size",
)
DESTROY_QUEUE = _ioctl("DESTROY_QUEUE", 0x03, _BOTH, "u32 queue_id _pad")
SET_MEMORY_POLICY = _ioctl(
    "SET_MEMORY_POLICY",
    0x04,
    _WRITE,
    "u64 alternate_aperture_base alternate_aperture_size;"
    "u32 gpu_id default_policy alternate_policy _pad",
)
CREATE_EVENT = _ioctl(
    "CREATE_EVENT",
    0x08,
    _BOTH,
    "u64 event_page_offset;"
    "u32 event_trigger_data event_type auto_reset node_id event_id event_slot_index",
)
WAIT_EVENTS = _ioctl(
    "WAIT_EVENTS", 0x0C, _BOTH, "u64 events_ptr; u32 num_events wait_for_all timeout wait_result"
)
GET_PROCESS_APERTURES_NEW = _ioctl(
    "GET_PROCESS_APERTURES_NEW",
    0x14,
    _BOTH,
    "u64 kfd_process_device_apertures_ptr; u32 num_of_nodes _pad",
)
ACQUIRE_VM = _ioctl("ACQUIRE_VM", 0x15, _WRITE, "u32 drm_fd gpu_id")
ALLOC_MEMORY_OF_GPU = _ioctl(
    "ALLOC_MEMORY_OF_GPU", 0x16, _BOTH, "u64 va_addr size handle mmap_offset; u32 gpu_id flags"
)
FREE_MEMORY_OF_GPU = _ioctl("FREE_MEMORY_OF_GPU", 0x17, _WRITE, "u64 handle")
MAP_MEMORY_TO_GPU = _ioctl("MAP_MEMORY_TO_GPU", 0x18, _BOTH, _MAPPING)
UNMAP_MEMORY_FROM_GPU = _ioctl("UNMAP_MEMORY_FROM_GPU", 0x19, _BOTH, _MAPPING)
RUNTIME_ENABLE = _ioctl(
    "RUNTIME_ENABLE", 0x25, _BOTH, "u64 r_debug; u32 mode_mask capabilities_mask"
)

Apertures = c_struct(
    "kfd_process_device_apertures",
    "u64 lds_base lds_limit scratch_base scratch_limit gpuvm_base gpuvm_limit; u32 gpu_id _pad",
)
Failure = c_struct("kfd_memory_exception_failure", "u32 NotPresent ReadOnly NoExecute imprecise")
MemoryException = c_struct(
    "kfd_hsa_memory_exception_data",
    "failure failure; u64 va; u32 gpu_id ErrorType",
    failure=Failure,
)
HardwareException = c_struct(
    "kfd_hsa_hw_exception_data", "u32 reset_type reset_cause memory_lost gpu_id"
)
EventData = c_struct(
    "kfd_event_data",
    "memory memory_exception_data; u64 kfd_event_data_ext; u32 event_id _pad",
    memory=MemoryException,
)
"""Its first member is a union, which a HardwareException shares."""
