"""The device `[SIM+]DSP[::ARCH]`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tinycore.backend import Backend, Compiler, Device, DeviceError, DeviceSpec, hookimpl
from tinygrad_qcom.dsp.driver.fastrpc import ARCH_VER
from tinygrad_qcom.dsp.driver.linux import Linux, open_node

if TYPE_CHECKING:
    from tinygrad_qcom.dsp.driver.process import Process

CHIPS = ("v65", "v66", "v68", "v69", "v73", "v75", "v79", "v81")
"""Each runs the code of the first."""

# This module is imported to list devices on every machine, so the rest waits until one is opened.


def _chip_of(process: Process) -> str:
    version = process.capability(ARCH_VER) & 0xFF
    if (chip := f"v{version:x}") not in CHIPS:
        found = f"is a Hexagon {chip}" if version else "does not tell its version"
        raise DeviceError(
            f"this DSP {found}, and the known ones are {', '.join(CHIPS)}. Older ones cannot "
            f"be used; if it is one of these or newer, say so with DEV=DSP::{CHIPS[0]}"
        )
    return chip


class DSPBackend(Backend):
    name = "DSP"
    contract_version = 1
    priority = -1  # its floats are slower than the CPU's, so it is used only when named

    def __init__(self, linux: Linux | None = None) -> None:
        self._linux = linux or Linux()

    def probe(self) -> list[str]:
        node = open_node(self._linux)
        try:
            from tinygrad_qcom.dsp.driver.process import Process

            return [f"Hexagon {_chip_of(Process(self._linux, node))}"]
        finally:
            self._linux.close(node)

    def compiler(self, spec: DeviceSpec) -> Compiler:
        if spec.renderer not in ("", "LLVM"):
            raise DeviceError(f"{spec}: the DSP's only renderer is LLVM")
        if spec.arch not in ("", *CHIPS):
            raise DeviceError(f"{spec}: the known Hexagons are {', '.join(CHIPS)}")
        from tinygrad_qcom.dsp.compiler.compiler import DSPCompiler

        return DSPCompiler()

    def open(self, spec: DeviceSpec) -> Device:
        if spec.interface not in ("", "SIM"):
            raise DeviceError(f"{spec}: the DSP's interfaces are SIM and NULL, or none")
        if spec.index and not spec.interface:
            raise DeviceError(f"there is no {spec}: only the first compute DSP is used")
        compiler, linux = self.compiler(spec), self._linux
        if spec.interface:
            from tinygrad_qcom.dsp.simulator.linux import SimulatedLinux

            linux = SimulatedLinux(spec.arch or "v66")
        node = open_node(linux)
        try:
            from tinygrad_qcom.dsp.driver.device import DSPDevice
            from tinygrad_qcom.dsp.driver.process import Process

            process = Process(linux, node)
            if not spec.arch:
                _chip_of(process)
            return DSPDevice(compiler, process)
        except BaseException:
            linux.close(node)
            raise


@hookimpl
def tinycore_backends() -> list[Backend]:
    return [DSPBackend()]
