"""The ioctls, structs and numbers of FastRPC, by the names of `qualcomm/fastrpc`'s headers."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterable, Sequence
from ctypes import c_int32, c_uint32, c_uint64
from typing import NamedTuple


class fastrpc_invoke_args(ctypes.Structure):
    _fields_ = (("ptr", c_uint64), ("length", c_uint64), ("fd", c_int32), ("attr", c_uint32))


class fastrpc_ioctl_invoke(ctypes.Structure):
    _fields_ = (("handle", c_uint32), ("sc", c_uint32), ("args", c_uint64))


class fastrpc_ioctl_alloc_dma_buf(ctypes.Structure):
    _fields_ = (("fd", c_int32), ("flags", c_uint32), ("size", c_uint64))


class fastrpc_ioctl_init_create(ctypes.Structure):
    _fields_ = (
        ("filelen", c_uint32),
        ("filefd", c_int32),
        ("attrs", c_uint32),
        ("siglen", c_uint32),
        ("file", c_uint64),
    )


class fastrpc_ioctl_req_mmap(ctypes.Structure):
    _fields_ = (
        ("fd", c_int32),
        ("flags", c_uint32),
        ("vaddrin", c_uint64),
        ("size", c_uint64),
        ("vaddrout", c_uint64),
    )


class fastrpc_ioctl_req_munmap(ctypes.Structure):
    _fields_ = (("vaddrout", c_uint64), ("size", c_uint64))


class fastrpc_ioctl_mem_map(ctypes.Structure):
    _fields_ = (
        ("version", c_int32),
        ("fd", c_int32),
        ("offset", c_int32),
        ("flags", c_uint32),
        ("vaddrin", c_uint64),
        ("length", c_uint64),
        ("vaddrout", c_uint64),
        ("attrs", c_int32),
        ("reserved", c_int32 * 4),
    )


class fastrpc_ioctl_mem_unmap(ctypes.Structure):
    _fields_ = (
        ("version", c_int32),
        ("fd", c_int32),
        ("vaddr", c_uint64),
        ("length", c_uint64),
        ("reserved", c_int32 * 5),
    )


class fastrpc_ioctl_capability(ctypes.Structure):
    _fields_ = (
        ("domain", c_uint32),
        ("attribute_id", c_uint32),
        ("capability", c_uint32),
        ("reserved", c_uint32 * 4),
    )


IOCTLS: dict[type[ctypes.Structure], tuple[str, int]] = {
    fastrpc_ioctl_alloc_dma_buf: ("FASTRPC_IOCTL_ALLOC_DMA_BUFF", 1),
    fastrpc_ioctl_invoke: ("FASTRPC_IOCTL_INVOKE", 3),
    fastrpc_ioctl_init_create: ("FASTRPC_IOCTL_INIT_CREATE", 5),
    fastrpc_ioctl_req_mmap: ("FASTRPC_IOCTL_MMAP", 6),
    fastrpc_ioctl_req_munmap: ("FASTRPC_IOCTL_MUNMAP", 7),
    fastrpc_ioctl_mem_map: ("FASTRPC_IOCTL_MEM_MAP", 10),
    fastrpc_ioctl_mem_unmap: ("FASTRPC_IOCTL_MEM_UNMAP", 11),
    fastrpc_ioctl_capability: ("FASTRPC_IOCTL_GET_DSP_INFO", 13),
}

CDSP_DOMAIN_ID = 3
UNSIGNED_PD_SUPPORT, ARCH_VER = 1, 6
FASTRPC_MAP_STATIC = 0
FASTRPC_THREAD_PARAMS = 1
FASTRPC_MODE_UNSIGNED_MODULE = 8
ADSP_MMAP_ADD_PAGES = 0x1000
AEE_EBADPARM, AEE_EUNSUPPORTED = 14, 20
CDSPRPC_DEVICE, CDSPRPC_SECURE_DEVICE = "/dev/fastrpc-cdsp", "/dev/fastrpc-cdsp-secure"
REMOTECTL_HANDLE, LISTENER_HANDLE = 0, 3


def request_of(kind: type[ctypes.Structure]) -> int:
    """`_IOWR('R', number, kind)`."""
    return 3 << 30 | ctypes.sizeof(kind) << 16 | ord("R") << 8 | IOCTLS[kind][1]


class Scalars(NamedTuple):
    """What a call has: a method of its handle, and so many buffers each way."""

    method: int
    inputs: int
    outputs: int

    @property
    def word(self) -> int:
        return self.method << 24 | self.inputs << 16 | self.outputs << 8

    @staticmethod
    def of(word: int) -> Scalars:
        return Scalars(word >> 24 & 0x1F, word >> 16 & 0xFF, word >> 8 & 0xFF)


def words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *(value & 0xFFFFFFFF for value in values))


def text_of(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode(errors="replace")


def pack_buffers(buffers: Iterable[bytes]) -> bytes:
    """As a call from the DSP has them: each a length, and then any bytes at a multiple of 8."""
    packed = b""
    for buffer in buffers:
        packed += words(len(buffer))
        packed += bytes(-len(packed) % 8) + buffer if buffer else b""
    return packed


def unpack_buffers(
    packed: bytes, count: int, lengths: int = 0
) -> tuple[list[bytes], Sequence[int]]:
    """`count` buffers, and the `lengths` of the outputs that follow them."""
    buffers, at = [], 0
    for _ in range(count):
        (length,), at = struct.unpack_from("<I", packed, at), at + 4
        at += -at % 8 if length else 0
        buffers.append(packed[at : at + length])
        at += length
    return buffers, struct.unpack_from(f"<{lengths}I", packed, at)
