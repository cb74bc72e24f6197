"""The part of `linux/msm_kgsl.h` that is in use, for 64-bit processes."""

from __future__ import annotations

import ctypes
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from enum import IntEnum
from typing import Any

STRUCTS: dict[str, Any] = {}


def _struct(name: str, **fields: Any) -> Any:
    STRUCTS[name] = type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})
    return STRUCTS[name]


DeviceInfo = _struct(
    "kgsl_devinfo",
    device_id=u32,
    chip_id=u32,
    mmu_enabled=u32,
    gmem_gpubaseaddr=u64,
    gpu_id=u32,
    gmem_sizebytes=u64,
)
Property = _struct("kgsl_device_getproperty", type=u32, value=u64, sizebytes=u64)
Constraint = _struct("kgsl_device_constraint", type=u32, context_id=u32, data=u64, size=u64)
PowerLevel = _struct("kgsl_device_constraint_pwrlevel", level=u32)
CreateContext = _struct("kgsl_drawctxt_create", flags=u32, drawctxt_id=u32)
Wait = _struct("kgsl_device_waittimestamp_ctxtid", context_id=u32, timestamp=u32, timeout=u32)
Allocate = _struct(
    "kgsl_gpuobj_alloc",
    size=u64,
    flags=u64,
    va_len=u64,
    mmapsize=u64,
    id=u32,
    metadata_len=u32,
    metadata=u64,
)
Free = _struct("kgsl_gpuobj_free", flags=u64, priv=u64, id=u32, type=u32, len=u32)
Info = _struct(
    "kgsl_gpuobj_info", gpuaddr=u64, flags=u64, size=u64, va_len=u64, va_addr=u64, id=u32
)
Import = _struct("kgsl_gpuobj_import", priv=u64, priv_len=u64, flags=u64, type=u32, id=u32)
DmaBuf = _struct("kgsl_gpuobj_import_dma_buf", fd=ctypes.c_int32)
UserAddress = _struct("kgsl_gpuobj_import_useraddr", virtaddr=u64)
SyncObject = _struct("kgsl_gpuobj_sync_obj", offset=u64, length=u64, id=u32, op=u32)
Sync = _struct("kgsl_gpuobj_sync", objs=u64, obj_len=u32, count=u32)
CommandObject = _struct("kgsl_command_object", offset=u64, gpuaddr=u64, size=u64, flags=u32, id=u32)
Command = _struct(
    "kgsl_gpu_command",
    flags=u64,
    cmdlist=u64,
    cmdsize=u32,
    numcmds=u32,
    objlist=u64,
    objsize=u32,
    numobjs=u32,
    synclist=u64,
    syncsize=u32,
    numsyncs=u32,
    context_id=u32,
    timestamp=u32,
)


def _request(number: int, struct: Any, answers: bool = True) -> int:
    return (3 if answers else 1) << 30 | ctypes.sizeof(struct) << 16 | 0x09 << 8 | number


class Ioctl(IntEnum):
    """Each is IOCTL_KGSL_ and its name."""

    DEVICE_GETPROPERTY = _request(0x02, Property)
    DEVICE_WAITTIMESTAMP_CTXTID = _request(0x07, Wait, answers=False)
    DRAWCTXT_CREATE = _request(0x13, CreateContext)
    SETPROPERTY = _request(0x32, Property, answers=False)
    GPUOBJ_ALLOC = _request(0x45, Allocate)
    GPUOBJ_FREE = _request(0x46, Free, answers=False)
    GPUOBJ_INFO = _request(0x47, Info)
    GPUOBJ_IMPORT = _request(0x48, Import)
    GPUOBJ_SYNC = _request(0x49, Sync, answers=False)
    GPU_COMMAND = _request(0x4A, Command)


KGSL_PROP_DEVICE_INFO = 0x1
KGSL_PROP_GPU_RESET_STAT = 0x9
KGSL_PROP_PWR_CONSTRAINT = 0x12
KGSL_CONSTRAINT_PWRLEVEL = 1
KGSL_CONSTRAINT_PWR_MAX = 1
KGSL_CTX_STAT_GUILTY_CONTEXT_RESET_EXT = 1
KGSL_CONTEXT_NO_GMEM_ALLOC = 0x2
KGSL_CONTEXT_PREAMBLE = 0x10
KGSL_CONTEXT_PER_CONTEXT_TS = 0x40
KGSL_CONTEXT_NO_FAULT_TOLERANCE = 0x200
KGSL_CONTEXT_PWR_CONSTRAINT = 0x800
KGSL_CONTEXT_TYPE_SHIFT = 20
KGSL_CONTEXT_TYPE_CL = 2
KGSL_CMDBATCH_PWR_CONSTRAINT = 0x800
KGSL_CMDLIST_IB = 1
KGSL_CACHEMODE_SHIFT = 26
KGSL_CACHEMODE_WRITECOMBINE = 0
KGSL_CACHEMODE_WRITEBACK = 3
KGSL_USER_MEM_TYPE_ADDR = 2
KGSL_USER_MEM_TYPE_DMABUF = 3
KGSL_GPUMEM_CACHE_CLEAN = 1
KGSL_GPUMEM_CACHE_INV = 2
KGSL_GPUMEM_CACHE_RANGE = 1 << 31
