"""The device `[SIM+]QCOM[:IR3|CL[:CHIP]]`."""

from __future__ import annotations

from tinycore.backend import Backend, Compiler, Device, DeviceError, DeviceSpec, hookimpl
from tinygrad_qcom.compiler.chips import DEFAULT_CHIP, chip_named
from tinygrad_qcom.driver.linux import Linux, open_node

# This module is imported to look for GPUs on every machine, so the rest waits until one is found.


class QCOMBackend(Backend):
    name = "QCOM"
    contract_version = 1
    priority = 50

    def __init__(self, system: Linux | None = None) -> None:
        self._system = system or Linux()

    def probe(self) -> list[str]:
        """A GPU that could not be used is not offered, so that another device is the default."""
        file = open_node(self._system)
        try:
            from tinygrad_qcom.compiler.ir3 import require_mesa
            from tinygrad_qcom.driver.context import chip_of

            chip = chip_of(self._system, file)
            require_mesa()
        finally:
            self._system.close(file)
        return [f"Adreno {chip.number}"]

    def compiler(self, spec: DeviceSpec) -> Compiler:
        from tinygrad_qcom.compiler.compiler import compiler_for

        return compiler_for(spec.arch, spec.renderer)

    def open(self, spec: DeviceSpec) -> Device:
        from tinygrad_qcom.compiler.compiler import compiler_for
        from tinygrad_qcom.driver.context import Context
        from tinygrad_qcom.driver.device import AdrenoDevice

        if spec.interface not in ("", "KGSL", "SIM"):
            raise DeviceError(f"{spec}: QCOM's interfaces are KGSL (the default), SIM and NULL")
        if spec.index:
            raise DeviceError(f"there is no {spec}: a Snapdragon has one GPU")
        if spec.renderer == "CL":
            from tinygrad_qcom.driver.opencl import open_opencl

            return open_opencl(spec)
        system = self._system
        if spec.interface == "SIM":
            from tinygrad_qcom.simulator.linux import SimulatedLinux

            system = SimulatedLinux(chip_named(spec.arch or DEFAULT_CHIP))
        context = Context(system)
        if spec.arch not in ("", context.chip.name):
            raise DeviceError(f"{spec} names another chip than the GPU's, {context.chip.name}")
        return AdrenoDevice(str(spec), compiler_for(context.chip.name, spec.renderer), context)


@hookimpl
def tinycore_backends() -> list[Backend]:
    return [QCOMBackend()]
