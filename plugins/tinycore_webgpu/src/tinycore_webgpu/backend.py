"""The device `WEBGPU[:INDEX][:WGSL[:baseline]]`."""

from __future__ import annotations

import glob
import sys

import wgpu  # type: ignore[import-untyped]

from tinycore.backend import Backend, Device, DeviceError, DeviceSpec, hookimpl
from tinycore_webgpu.compiler import WGSLCompiler
from tinycore_webgpu.driver.adapters import adapters, describe, is_cpu, limits_of, open_adapter
from tinycore_webgpu.driver.device import WebGPUDevice
from tinycore_webgpu.limits import LLVMPIPE_LOOP_STEPS, Limits

# A GPU ranks between tinygrad_cpu's 10 and the back ends that can use more of it.
_ON_A_GPU, _ON_THE_CPU = 15, 1
_LINUX_GPUS = ("/dev/dri/render*", "/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kgsl*", "/dev/mali*")


def _may_have_a_gpu() -> bool:
    """Spares a machine that has none the half second that loading the drivers takes."""
    return sys.platform != "linux" or any(map(glob.glob, _LINUX_GPUS))


def _adapter(spec: DeviceSpec) -> wgpu.GPUAdapter:
    found = adapters()
    if spec.index >= len(found):
        listed = "; ".join(f"{i}: {describe(adapter)}" for i, adapter in enumerate(found))
        raise DeviceError(f"{spec}: there is no adapter {spec.index}. There are: {listed}")
    return found[spec.index]


class WebGPUBackend(Backend):
    name = "WEBGPU"
    contract_version = 1

    @property
    def priority(self) -> int:  # type: ignore[override]
        try:
            return _ON_A_GPU if _may_have_a_gpu() and not is_cpu(adapters()[0]) else _ON_THE_CPU
        except DeviceError:  # `probe` says why
            return _ON_THE_CPU

    def probe(self) -> list[str]:
        return list(map(describe, adapters()))

    def compiler(self, spec: DeviceSpec) -> WGSLCompiler:
        if spec.renderer not in ("", "WGSL"):
            raise DeviceError(f"{spec}: WEBGPU's only renderer is WGSL")
        if spec.arch not in ("", "baseline"):
            raise DeviceError(f"{spec}: WEBGPU's only architecture is baseline")
        if spec.interface in ("NULL", "PYTHON"):
            return WGSLCompiler(Limits(loop_steps=LLVMPIPE_LOOP_STEPS))  # for every adapter
        if spec.interface:
            raise DeviceError(f"{spec}: WEBGPU has no interface {spec.interface}")
        return WGSLCompiler(limits_of(_adapter(spec), baseline=bool(spec.arch)))

    def open(self, spec: DeviceSpec) -> Device:
        compiler = self.compiler(spec)
        return WebGPUDevice(open_adapter(_adapter(spec), compiler.limits), compiler)


@hookimpl
def tinycore_backends() -> list[Backend]:
    return [WebGPUBackend()]
