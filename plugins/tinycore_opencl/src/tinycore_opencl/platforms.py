"""The OpenCL devices of this machine, the real accelerators first."""

from __future__ import annotations

import functools

import pyopencl as cl

from tinycore.backend import DeviceError

# Layers over Vulkan and Direct3D report these software rasterizers as GPUs.
_SOFTWARE = ("llvmpipe", "swiftshader", "basic render driver")
_ADVICE = "install your GPU's OpenCL driver, or PoCL for the CPU (Debian: pocl-opencl-icd)"


def is_really_a_cpu(device: cl.Device) -> bool:
    """Whether the host's processor would run the kernels."""
    is_software = any(word in device.name.lower() for word in _SOFTWARE)
    return is_software or bool(device.type & cl.device_type.CPU)


def _usable_devices(platform: cl.Platform) -> list[cl.Device]:
    try:
        return [
            device
            for device in platform.get_devices()
            if device.available and device.compiler_available and device.endian_little
        ]
    except cl.Error:  # one broken driver must not hide the others
        return []


@functools.cache
def find_devices() -> list[cl.Device]:
    """Every device that can compile and run kernels, by its index in `CL:INDEX`."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver was found ({error}); {_ADVICE}") from error
    devices = [device for platform in platforms for device in _usable_devices(platform)]
    if not devices:
        raise DeviceError(f"no OpenCL driver has a device; {_ADVICE}")
    return sorted(devices, key=is_really_a_cpu)
