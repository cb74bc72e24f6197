"""The device `CPU[:INDEX][:LLVM[:ARCH]]`."""

from __future__ import annotations

from tinycore.backend import Backend, Device, DeviceError, DeviceSpec, hookimpl, host_cpu
from tinygrad_cpu.compiler.compiler import CPUCompiler
from tinygrad_cpu.compiler.machines import host_machine, machine_for, thread_count
from tinygrad_cpu.driver.device import CPUDevice


class CPUBackend(Backend):
    name = "CPU"
    contract_version = 1
    priority = 10

    def probe(self) -> list[str]:
        return [f"{host_cpu()[1]}, {host_machine().arch}, {thread_count()} threads"]

    def compiler(self, spec: DeviceSpec) -> CPUCompiler:
        if spec.renderer not in ("", "LLVM"):
            raise DeviceError(f"{spec}: the CPU's only renderer is LLVM")
        if spec.interface not in ("", "NULL", "PYTHON"):
            raise DeviceError(f"{spec}: the CPU has no interface {spec.interface}")
        return CPUCompiler(machine_for(spec.arch, runs_here=not spec.interface))

    def open(self, spec: DeviceSpec) -> Device:
        return CPUDevice(self.compiler(spec))


@hookimpl
def tinycore_backends() -> list[Backend]:
    return [CPUBackend()]
