"""The device `CL[:INDEX][::ARCH]`, where ARCH is `gpu` or `cpu`: the kind of code to generate."""

from __future__ import annotations

import pyopencl as cl

from tinycore.backend import Backend, Device, DeviceError, DeviceSpec, hookimpl
from tinycore_opencl.compiler import ARCHITECTURES, PORTABLE, OpenCLCompiler, target_for
from tinycore_opencl.device import OpenCLDevice
from tinycore_opencl.platforms import find_devices, is_really_a_cpu


def _device_of(spec: DeviceSpec) -> cl.Device:
    devices = find_devices()
    if spec.index >= len(devices):
        names = "; ".join(f"CL:{number} is {x.name}" for number, x in enumerate(devices))
        raise DeviceError(f"{spec}: there is no such OpenCL device. {names}")
    return devices[spec.index]


class OpenCLBackend(Backend):
    """Any device of any installed OpenCL driver."""

    name = "CL"
    contract_version = 1

    @property
    def priority(self) -> int:  # type: ignore[override]
        """A GPU ranks between the CPU's 10 and the vendors' back ends; a CPU below them all."""
        return 2 if is_really_a_cpu(find_devices()[0]) else 20

    def probe(self) -> list[str]:
        return [
            f"{device.name.strip()}, {device.platform.name}{', a CPU' * is_really_a_cpu(device)}"
            for device in find_devices()
        ]

    def compiler(self, spec: DeviceSpec) -> OpenCLCompiler:
        if spec.renderer or spec.interface not in ("", "NULL", "PYTHON"):
            raise DeviceError(f"{spec}: CL has no interfaces or renderers")
        if spec.arch not in ("", *ARCHITECTURES):
            raise DeviceError(f"{spec}: the architectures are {' and '.join(ARCHITECTURES)}")
        if spec.interface and spec.arch:
            return OpenCLCompiler(PORTABLE[spec.arch])
        return OpenCLCompiler(target_for(_device_of(spec), spec.arch))

    def open(self, spec: DeviceSpec) -> Device:
        return OpenCLDevice(_device_of(spec), self.compiler(spec))


@hookimpl
def tinycore_backends() -> list[Backend]:
    """The back ends that this package offers."""
    return [OpenCLBackend()]
