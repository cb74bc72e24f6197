"""What a kernel can do wrong on the simulator."""

from __future__ import annotations

from tinycore.backend import DeviceError


class SimulatorError(DeviceError):
    """Machine code broke a rule of the hardware, or needs something that is not simulated."""


class MemoryFault(SimulatorError):
    """An access to an address that is not mapped, or not mapped for writing."""

    def __init__(self, address: int, write: bool) -> None:
        problem = "a write to an address that is not mapped for writing"
        super().__init__(f"{problem if write else 'a read of an unmapped address'}, {address:#x}")
        self.address, self.write = address, write
