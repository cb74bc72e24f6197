"""The device `[IFACE+]NV[:INDEX][:RENDERER[:ARCH]]`.

Every process that looks for its best device imports this, so the rest is imported when it is used.
"""

from __future__ import annotations

import ctypes

from tinycore.backend import Backend, Compiler, Device, DeviceError, DeviceSpec, hookimpl
from tinygrad_nv.driver import LIBCUDA, advice

_INTERFACES = ("CUDA", "KERNEL", "SIM", "SIM_KERNEL")


def _require_libcuda() -> None:
    try:
        ctypes.CDLL(LIBCUDA)
    except OSError as error:
        raise DeviceError(
            f"NV needs {LIBCUDA} ({error}); {advice.INSTALL_DRIVER}. DEV=SIM+NV needs no GPU"
        ) from error


class NVBackend(Backend):
    name = "NV"
    contract_version = 1
    priority = 50

    def probe(self) -> list[str]:
        _require_libcuda()
        from tinygrad_nv import interfaces

        return interfaces.describe(interfaces.real_library())

    def compiler(self, spec: DeviceSpec) -> Compiler:
        from tinygrad_nv.compiler import NVCompiler

        return NVCompiler(spec.arch, spec.renderer)

    def open(self, spec: DeviceSpec) -> Device:
        if spec.interface not in ("", *_INTERFACES):
            raise DeviceError(f"NV has no interface {spec.interface}: {', '.join(_INTERFACES)}")
        if spec.interface.startswith("SIM"):
            from tinygrad_nv.simulator.devices import open_simulated

            return open_simulated(spec)
        from tinygrad_nv import interfaces

        if spec.interface == "KERNEL":
            return interfaces.open_kernel(spec, interfaces.real_client())
        _require_libcuda()
        return interfaces.open_cuda(spec, interfaces.real_library())


@hookimpl
def tinycore_backends() -> list[Backend]:
    return [NVBackend()]
