"""Executes PTX strictly, with NumPy, many warps at once."""

from tinygrad_nv.simulator.ptx.errors import (
    AddressFault,
    Hang,
    MisalignedAddress,
    Race,
    SimulatorError,
)
from tinygrad_nv.simulator.ptx.memory import AddressSpace
from tinygrad_nv.simulator.ptx.module import Kernel, Module
from tinygrad_nv.simulator.ptx.threads import Counts

__all__ = [
    "AddressFault",
    "AddressSpace",
    "Counts",
    "Hang",
    "Kernel",
    "MisalignedAddress",
    "Module",
    "Race",
    "SimulatorError",
]
