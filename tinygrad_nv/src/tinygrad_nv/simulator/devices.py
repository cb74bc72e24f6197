"""The two devices on the simulator. Each adds only a way from a cubin back to its PTX."""

from __future__ import annotations

import functools

from tinycore.backend import Device, DeviceError, DeviceSpec, Program
from tinygrad_nv.compiler import Code
from tinygrad_nv.driver.cuda.device import CUDADevice
from tinygrad_nv.driver.cuda.library import Library
from tinygrad_nv.driver.cuda.queue import Function
from tinygrad_nv.driver.kernel.client import Client
from tinygrad_nv.driver.kernel.device import KernelDevice
from tinygrad_nv.driver.kernel.program import KernelProgram
from tinygrad_nv.interfaces import open_cuda, open_kernel
from tinygrad_nv.simulator.chips import chip_for
from tinygrad_nv.simulator.kernel.files import KernelDriver
from tinygrad_nv.simulator.libcuda import Libcuda
from tinygrad_nv.simulator.ptx import Module, SimulatorError


class SimulatedCUDADevice(CUDADevice):
    def load(self, program: Program) -> Function:
        code = Code.unpack(program.binary)
        if code.cubin:
            self.context.library.bindings.sources[code.cubin] = code.ptx
        return super().load(program)


class SimulatedKernelDevice(KernelDevice):
    """The GPU works only while the host waits for it."""

    @property
    def driver(self) -> KernelDriver:
        assert isinstance(self.gpu.client.system, KernelDriver)
        return self.gpu.client.system

    def load(self, program: Program) -> KernelProgram:
        code = Code.unpack(program.binary)
        try:
            kernel = Module(code.ptx).kernels[code.entry]
        except SimulatorError as error:
            raise DeviceError(f"the simulator cannot run {program.name}: {error}") from error
        loaded = super().load(program)
        self.driver.manager.sources.add(loaded.address, loaded.cubin, kernel)
        return loaded

    def check_fault(self) -> None:
        reason = self.driver.advance(self.gpu.minor)
        try:
            super().check_fault()
        except DeviceError as error:
            raise DeviceError(f"{reason}; {error}") from reason


@functools.cache
def _library(arch: str) -> Library:
    return Library(Libcuda(chip_for(arch)))


@functools.cache
def _client(arch: str) -> Client:
    return Client(KernelDriver(chip_for(arch)))


def open_simulated(spec: DeviceSpec) -> Device:
    """Each architecture and interface is a machine of its own, with several GPUs."""
    if spec.interface == "SIM_KERNEL":
        return open_kernel(spec, _client(spec.arch), SimulatedKernelDevice)
    return open_cuda(spec, _library(spec.arch), SimulatedCUDADevice)
