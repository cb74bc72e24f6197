"""What a compiled program's binary holds."""

from __future__ import annotations

import re
from typing import NamedTuple

from tinycore.backend import DeviceError

_HEADER = b"tinygrad_nv code 1\n"


class Code(NamedTuple):
    ptx: str
    cubin: bytes = b""
    """Empty where the driver is to compile the PTX."""

    @property
    def entry(self) -> str:
        """The name of the kernel."""
        return re.findall(r"\.entry ([\w$]+)", self.ptx)[0]

    def pack(self) -> bytes:
        return _HEADER + self.ptx.encode() + b"\0" + self.cubin

    @staticmethod
    def unpack(binary: bytes) -> Code:
        if not binary.startswith(_HEADER):
            raise DeviceError("the program was not compiled by this version of tinygrad_nv")
        ptx, _, cubin = binary[len(_HEADER) :].partition(b"\0")
        return Code(ptx.decode(), cubin)
