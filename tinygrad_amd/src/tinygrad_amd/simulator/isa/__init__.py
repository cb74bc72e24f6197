"""Runs the machine code of a dispatch, with all its lanes at once in NumPy."""

from tinygrad_amd.simulator.isa.errors import MemoryFault, SimulatorError
from tinygrad_amd.simulator.isa.executor import SIMULATED, Dispatch, Executor
from tinygrad_amd.simulator.isa.memory import AddressSpace

__all__ = ["AddressSpace", "Dispatch", "Executor", "MemoryFault", "SIMULATED", "SimulatorError"]
