"""The system calls that the driver makes. The simulator stands in for these, and nothing else."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from typing import Any

from tinycore.backend import DeviceError

NODE = "/dev/kgsl-3d0"


class Linux:
    def open(self, path: str) -> int:
        return os.open(path, os.O_RDWR | os.O_CLOEXEC)

    def close(self, file: int) -> None:
        os.close(file)

    def ioctl(self, file: int, request: int, argument: Any) -> None:
        import fcntl  # not on Windows, where the compilers still work

        fcntl.ioctl(file, request, argument)

    def map(self, file: int, nbytes: int, offset: int) -> memoryview:
        """Unmapped when the last view of it is dropped."""
        # Python's own `mmap` would hold a copy of the descriptor for each allocation.
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_ssize_t
        length, access = ctypes.c_size_t(nbytes), mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(None, length, access, mmap.MAP_SHARED, file, ctypes.c_int64(offset))
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        memory = (ctypes.c_ubyte * nbytes).from_address(address)
        owner = os.getpid()

        def unmap() -> None:
            if os.getpid() == owner:  # a forked child does not inherit KGSL's mappings
                libc.munmap(ctypes.c_void_p(address), length)

        weakref.finalize(memory, unmap).atexit = False
        return memoryview(memory).cast("B")

    def fault_details(self) -> str:
        return "`dmesg | grep kgsl` shows the address or the packet"


def open_node(system: Linux) -> int:
    try:
        return system.open(NODE)
    except FileNotFoundError:
        raise DeviceError(
            f"there is no {NODE}, so no Adreno GPU under Qualcomm's kernel driver. In a container, "
            "pass that device in; under mainline Linux's msm driver, use DEV=CL or DEV=WEBGPU; "
            "with no hardware, DEV=SIM+QCOM::a630 is a simulator"
        ) from None
    except PermissionError:
        raise DeviceError(
            f"no permission to open {NODE}: join the group that `ls -l {NODE}` shows "
            "(sudo usermod -aG GROUP $USER), and log in again"
        ) from None
    except OSError as error:
        raise DeviceError(
            f"cannot open {NODE}: {error.strerror}; `dmesg | grep kgsl` may say why"
        ) from None
