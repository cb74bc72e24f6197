"""All that the driver asks of Linux. The simulator has a subclass."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from tinycore.backend import DeviceError
from tinygrad_qcom.dsp.driver.fastrpc import CDSPRPC_DEVICE, CDSPRPC_SECURE_DEVICE

_FOLDERS = ("/usr/lib/rfsa/adsp", "/usr/lib/dsp", "/vendor/lib/rfsa/adsp", "/vendor/dsp")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


class Linux:
    def open(self, path: str) -> int:
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def close(self, node: int) -> None:
        os.close(node)

    def ioctl(self, node: int, request: int, address: int) -> int:
        """Returns 0 or the DSP's own error code, which `fcntl.ioctl` would lose."""
        result = _libc().ioctl(node, ctypes.c_ulong(request), ctypes.c_void_p(address))
        if result == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(result) & 0xFFFFFFFF

    def folders(self) -> list[Path]:
        """Where Qualcomm's own library looks for the DSP's files."""
        named = [os.environ.get(x, "") for x in ("DSP_LIBRARY_PATH", "ADSP_LIBRARY_PATH")]
        roots = [Path(x) for x in (*";".join(named).split(";"), *_FOLDERS) if x]
        return [folder for root in roots for folder in (root, root / "cdsp")]

    def firmware(self, name: str) -> bytes | None:
        """The first file of this name in those folders."""
        for folder in self.folders():
            try:
                return (folder / name).read_bytes()
            except OSError:
                continue
        return None


def open_node(linux: Linux) -> int:
    refused = ""
    for path in (CDSPRPC_DEVICE, CDSPRPC_SECURE_DEVICE):
        try:
            return linux.open(path)
        except FileNotFoundError:
            continue
        except PermissionError:
            refused = refused or (
                f"no permission to open {path}; join the group that owns it (`ls -l {path}`, "
                "then `sudo usermod -aG GROUP $USER`) and log in again"
            )
        except OSError as error:
            refused = refused or (
                f"cannot open {path}: {error.strerror}; see `dmesg | grep -i fastrpc`"
            )
    raise DeviceError(
        refused
        or f"there is no {CDSPRPC_DEVICE}; on a Snapdragon, run `sudo modprobe fastrpc` and check "
        "that the cdsp in /sys/class/remoteproc is running. Elsewhere, use DEV=SIM+DSP"
    )
